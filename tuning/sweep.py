"""Search for a recipe's best settings on the validation classes, and test the winner."""

from collections.abc import Iterator
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from ..data_prep.cluster import ray_scope
from ..data_prep.errors import Diverged, UserError
from ..data_prep.files import Place, write_file
from ..data_prep.progress import Report, note, silent
from ..data_prep.s3 import patiently
from ..data_prep.schema import Schema
from ..pipelines.identity import DEFAULTS, identity
from ..pipelines.job import Job
from ..pipelines.launch import check_cluster, launch
from ..pipelines.overrides import Overrides
from ..pipelines.placement import cluster_nodes, wait_for_room
from ..pipelines.recipe_files import load_recipe, to_yaml
from ..pipelines.recording import describe, labels
from ..pipelines.results import RESULT, Result
from ..pipelines.run import has_finished, need_ray_and_mlflow, run_job
from ..pipelines.run_folder import Record, claimed
from ..pipelines.tracking import TOP_FILES, Tracker, tracked
from ..pipelines.worker import Assignment
from .conductor import Conductor, Watch
from .ledger import Trial
from .plan import Plan, seat
from .pretrained import is_pretrained, shapes_pretraining, share_pretraining, shared_folder
from .summary import record_summary
from .tuner import run_trials

BEST = "best.yaml"
_FREE_TO_CHANGE = {"trials", "minutes", "seeds", "concurrent", "gpus", "space"}


class Winner(Result):
    """The best trial's result on the test classes, with the recipe's own seed."""

    trial: int
    settings: dict[str, Any]
    recipe: str
    """A file for `metashot run`."""
    seed_accuracies: list[float | None]
    """None for a seed that diverged, which the mean leaves out."""
    mean_accuracy: float
    seed_std: float | None = None


class SweepResult(Schema):
    run_id: str
    name: str
    folder: str
    seconds: float
    """Spent on the trials, without preparation, shared pre-training and the test."""
    importances: dict[str, float]
    best: Winner
    trials: list[Trial]
    """Best first."""


def sweep(
    recipe: str | Path,
    overrides: Overrides = (),
    report: Report = silent,
    watch: Watch = lambda trials: None,
) -> SweepResult:
    """Sweep a built-in recipe or a YAML file. A name that has run before is resumed.

    It finds its Ray cluster as `run` does. `report` and `watch` may be called from another thread.
    """
    with ray_scope():
        plan = Plan(load_recipe(recipe, overrides), report)
        with claimed(plan.name, _identity(plan), DEFAULTS, "sweep") as (folder, earlier):
            has_finished(folder, earlier, RESULT)  # It refuses another MLflow store.
            need_ray_and_mlflow()
            earlier.write(folder)
            with tracked(plan.name, folder, report, earlier.run_id, files=TOP_FILES) as parent:
                earlier.recorded_in(parent.run_id).write(folder)
                base = plan.base
                describe(parent, "sweep", base.recipe, base.subject, base.exam)
                parent.check_artifacts("recipe.yaml")
                hint = f"If this sweep stops, add name={plan.name} to the command to resume it."
                report(note(f"Resuming the sweep '{plan.name}'." if earlier.run_id else hint))
                with patiently(report):
                    return _sweep(
                        Conductor(plan, folder, parent.run_id, report, watch), parent, report
                    )


def _identity(plan: Plan) -> dict[str, Any]:
    rules = plan.space.sweep.model_dump(exclude=_FREE_TO_CHANGE)
    rules["space"] = {key: {d.kind: d.values} for key, d in plan.space.dimensions.items()}
    return identity(plan.base) | {f"sweep.{key}": value for key, value in rules.items()}


def _sweep(conductor: Conductor, parent: Tracker, report: Report) -> SweepResult:
    plan, ledger = conductor.plan, conductor.ledger
    try:
        if conductor.has_work:
            recipe = plan.space.base
            seating = seat(recipe, cluster_nodes(recipe)[0], plan.space.trials)
            _pretrain(plan, parent, report)
            wait_for_room(
                recipe.replacing("train", workers=seating.layout.workers), seating.layout, report
            )
            run_trials(conductor, seating)
    finally:
        conductor.close()
    conductor.record_all()
    winner = _test_the_best(conductor, parent.folder, report)
    result = SweepResult(
        run_id=parent.run_id,
        name=plan.name,
        folder=str(parent.folder),
        seconds=ledger.seconds,
        importances=record_summary(parent, plan.space, ledger),
        best=winner,
        trials=ledger.ranking(),
    )
    # A sweep that was extended shows each time that it tested.
    if (test := (winner.trial, len(winner.seed_accuracies))) not in ledger.tests[-1:]:
        ledger.tests.append(test)
        ledger.write(parent.folder)
    tested = {"accuracy", "ci95", "mean_accuracy", "seed_std"}
    scores = winner.model_dump(include=tested, exclude_none=True)
    parent.metrics({f"test/{key}": value for key, value in scores.items()}, len(ledger.tests))
    parent.tags({"best_run": winner.run_id} | labels(winner, winner.scores))
    write_file(parent.folder / RESULT, result.model_dump_json(indent=1))
    return result


def _pretrain(plan: Plan, parent: Tracker, report: Report) -> None:
    """If all trials would pre-train alike, do it now, on all the workers."""
    job = plan.job({})
    layout = check_cluster(job.recipe, report)
    if not job.recipe.pretrain.steps or any(map(shapes_pretraining, plan.space.dimensions)):
        return
    record = Record(identity=identity(job), threads=layout.threads)
    given = Assignment.of(job, parent.folder / "pretraining", record, "pretrain")
    if not is_pretrained(shared := shared_folder(given)):
        record.write(given.folder)
        share_pretraining(given, shared, lambda part: launch(part, layout, parent))


def _test_the_best(conductor: Conductor, folder: Place, report: Report) -> Winner:
    """If the time cut the best trial short it is finished first, and may still fail."""
    while (best := conductor.ledger.ranking()[0]).scored:
        report(note(f"Trial {best.number} is the best on validation. It alone is tested."))
        job = conductor.plan.job_of(best)
        with claimed(job.recipe.name, identity(job), DEFAULTS) as (trial_folder, record):
            record.recorded_in(str(best.run_id)).write(trial_folder)
        result = _attempt(job, report)
        if isinstance(result, str):
            conductor.end(best, "failed", result)
            continue
        if best.status != "finished":
            conductor.finished_outside(best, result.val_accuracy)
        write_file(folder / BEST, to_yaml(job.recipe.model_copy(update={"name": ""})))
        accuracies = [result.accuracy, *_other_seeds(job, conductor.plan.space.sweep.seeds, report)]
        scored = [accuracy for accuracy in accuracies if accuracy is not None]
        return Winner(
            **dict(result) | {"val_accuracy": best.val_accuracy},
            trial=best.number,
            settings=best.settings,
            recipe=str(folder / BEST),
            seed_accuracies=accuracies,
            mean_accuracy=mean(scored),
            seed_std=stdev(scored) if len(scored) > 1 else None,
        )
    raise UserError(f"Every trial failed. Trial {best.number}: {best.error}")


def _other_seeds(job: Job, seeds: int, report: Report) -> Iterator[float | None]:
    recipe = job.recipe
    for seed in range(recipe.seed + 1, recipe.seed + seeds):
        again = recipe.model_copy(update={"seed": seed, "name": f"{recipe.name}-seed-{seed}"})
        result = _attempt(Job(again, job.store, job.split, job.extras), report)
        if isinstance(result, str):
            report(note(f"Seed {seed} failed: {result}"))
        yield None if isinstance(result, str) else result.accuracy


def _attempt(job: Job, report: Report) -> Result | str:
    """The run's result, or why its settings failed."""
    try:
        return run_job(job, report)
    except Diverged as error:
        return str(error)
