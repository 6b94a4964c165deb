"""The main job: prepare, train, evaluate and record."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..data_prep.cluster import need_ray, ray_scope
from ..data_prep.errors import UserError
from ..data_prep.files import Place
from ..data_prep.progress import Report, note, silent
from ..data_prep.s3 import patiently
from .group import Group
from .identity import DEFAULTS, identity
from .job import Findings, Job
from .mlflow_store import connect, find_run, tracking_uri, without_secrets
from .overrides import Overrides
from .planning import Planner
from .recipe import Recipe
from .recipe_files import load_recipe
from .recording import Recording, recording
from .results import RESULT, Result
from .run_folder import Record, claimed


def run(recipe: str | Path = "demo", overrides: Overrides = (), report: Report = silent) -> Result:
    """Run a built-in recipe or a YAML file, and return its score on the test classes.

    A name that has run before is resumed. It uses the Ray cluster that this process is connected
    to, or the one at RAY_ADDRESS, or else a private one that ends with the call. A mistake in the
    settings or data raises `UserError`.
    """
    with ray_scope():
        loaded = load_recipe(recipe, overrides).without_sweep()
        return run_job(Planner(report).job(loaded), report)


def run_job(job: Job, report: Report) -> Result:
    with claimed(job.recipe.name, identity(job), DEFAULTS) as (folder, earlier):
        if has_finished(folder, earlier, RESULT):
            report(note(f"The run '{job.recipe.name}' has finished before. Its result follows."))
            return Result.model_validate_json((folder / RESULT).read_bytes())
        return _run(job, folder, earlier, report)


def has_finished(folder: Place, record: Record, result: str) -> bool:
    """Whether MLflow says so, and the file `result` is there. Another MLflow store is refused."""
    if not record.run_id:
        return False
    recorded = find_run(connect()[0], record.run_id)
    if not recorded and record.tracking_uri != without_secrets(tracking_uri()):
        raise UserError(
            f"{folder.name} is recorded at {record.tracking_uri}. "
            "Set MLFLOW_TRACKING_URI to that to resume it, or give another name."
        )
    return bool(recorded and recorded.info.status == "FINISHED" and (folder / result).is_file())


def _run(job: Job, folder: Place, earlier: Record, report: Report) -> Result:
    recipe, threads = job.recipe, job.recipe.train.threads or earlier.threads
    job.check_method()
    # Testing alone is not worth starting Ray for, but a cluster that was named is used.
    on_ray = recipe.pretrain.steps or recipe.train.steps or os.environ.get("RAY_ADDRESS")
    if on_ray:
        need_ray_and_mlflow()
        from .launch import check_cluster, launch  # Ray Train takes seconds to import.
        from .worker import Assignment

        layout = check_cluster(recipe.replacing("train", threads=threads), report)
        threads = layout.threads
    earlier.write(folder)  # First, so that the folder is known to be a run's.
    with recording("run", recipe, job.subject, job.exam, folder, report, earlier.run_id) as record:
        tracker = record.tracker
        current = earlier.recorded_in(tracker.run_id).model_copy(update={"threads": threads})
        current.write(folder)
        if earlier.run_id:
            report(note(f"Resuming the run '{recipe.name}'."))
        elif on_ray:
            report(note(f"If this run stops, add name={recipe.name} to the command to resume it."))
        tracker.check_artifacts("recipe.yaml")
        with patiently(report):
            if on_ray:
                findings = launch(Assignment.of(job, folder, current, "execute"), layout, tracker)
            else:
                findings = job.execute(folder, Group.alone(recipe.train.device), tracker.report)
            return _conclude(record, recipe, findings)


def need_ray_and_mlflow() -> None:
    with ThreadPoolExecutor(1) as meanwhile:
        meanwhile.submit(connect)  # Only to load it while Ray starts. A failure shows later.
        need_ray()


def _conclude(record: Recording, recipe: Recipe, findings: Findings) -> Result:
    training = {}
    for name, position in findings.stages.items():
        tasks = position.step * (recipe.train if name == "train" else recipe.pretrain).meta_batch
        training = {
            "tasks_per_second": tasks / position.seconds,
            "val_accuracy": position.best_accuracy,
        }
        record.tracker.metrics({f"{name}/best_step": position.best_step})
    model = str(record.tracker.folder / "model")
    seconds = findings.train_seconds
    return record.conclude(
        findings.marks, findings.stages, model=model, train_seconds=seconds, **training
    )
