"""Send a sweep to a cluster."""

from pathlib import Path

from ..pipelines.overrides import Overrides
from ..pipelines.recipe_files import load_recipe
from ..pipelines.submit import Jobs, JobState
from .space import Space


def submit_sweep(jobs: Jobs, recipe: str | Path, overrides: Overrides = ()) -> JobState:
    """Check the recipe and its space here, send them with the code, and return without waiting."""
    return jobs.submit("sweep", Space(load_recipe(recipe, overrides)).base)
