"""Turn a trial's settings into a job, and fit trials to the cluster."""

from typing import NamedTuple

from ..data_prep.errors import UserError
from ..data_prep.progress import Report
from ..pipelines.job import Job
from ..pipelines.placement import Layout, Node, choose_layout
from ..pipelines.planning import Planner
from ..pipelines.recipe import Recipe
from .ledger import Trial
from .space import Settings, Space

_MOST_AT_ONCE = 64


class Plan:
    """A sweep's space on its data. Making one prepares the data and checks each kind of trial."""

    def __init__(self, recipe: Recipe, report: Report) -> None:
        if not recipe.train.val_episodes:
            raise UserError("A sweep compares trials on validation. Set train.val_episodes.")
        self.name, self.space = recipe.name, Space(recipe)
        self._planner = Planner(report)
        self.base = self._planner.job(recipe)
        self.base.val_episodes()
        # Preparing later would wait for ever, for cores that the trials hold.
        for settings in self.space.examples():
            self.job(settings).check_method()

    def job(self, settings: Settings, name: str = "") -> Job:
        recipe = self.space.recipe(settings, name)
        # The saved recipe names the threads, because another number would round differently.
        return self._planner.job(recipe.replacing("train", threads=recipe.train.threads or 1))

    def name_of(self, trial: Trial) -> str:
        return f"{self.name[:160]}-trial-{trial.number}"

    def job_of(self, trial: Trial) -> Job:
        return self.job(trial.settings, self.name_of(trial))


class Seating(NamedTuple):
    layout: Layout
    """Of one trial."""
    resources: dict[str, float]
    """What a one-worker trial's actor takes."""
    concurrent: int


def seat(recipe: Recipe, nodes: list[Node], trials: int) -> Seating:
    """A trial has one worker unless the recipe says otherwise, since trials need no all-reduce."""
    train, sweep = recipe.train, recipe.sweep
    one = recipe.replacing("train", workers=train.workers or 1, threads=train.threads or 1)
    layout = choose_layout(one, nodes)
    if sweep.gpus < 1 and layout.workers > 1:
        raise UserError(
            "Only one-worker trials share a GPU. Leave out sweep.gpus or train.workers."
        )
    room = layout.room(nodes, sweep.gpus) // layout.workers
    resources = layout.resources | ({"GPU": sweep.gpus} if layout.gpu else {})
    # Trials that all start together leave Optuna nothing to learn from.
    usual = min(_MOST_AT_ONCE, max(2, trials // 2) if sweep.search == "optuna" else trials)
    return Seating(layout, resources, min(room, sweep.concurrent or usual))
