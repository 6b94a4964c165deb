"""Keep the ledger while Tune runs the trials: say what comes next, and take in their news."""

import time
from collections.abc import Callable
from dataclasses import replace

from ..data_prep.errors import Unavailable, UserError
from ..data_prep.files import Place, home
from ..data_prep.progress import Report, note
from ..pipelines.identity import DEFAULTS, identity
from ..pipelines.job import Job
from ..pipelines.placement import Layout
from ..pipelines.run_folder import claimed
from ..pipelines.tracking import PATIENCE_SECONDS
from ..pipelines.worker import Assignment
from .children import Children
from .ledger import Ledger, Status, Trial, Validation
from .plan import Plan
from .pretrained import shared_folder
from .search import propose
from .trial import News, Order

Watch = Callable[[list[Trial]], None]
"""Called with all trials, best first, whenever one has changed."""
_HOPELESS = 10


class Conductor:
    def __init__(
        self, plan: Plan, folder: Place, parent: str, report: Report, watch: Watch
    ) -> None:
        self.plan, self.ledger = plan, Ledger.read(folder)
        self._folder, self._report, self._watch = folder, report, watch
        self._jobs: dict[int, Job] = {}
        self._ticks: dict[int, float] = {}
        self._began = time.monotonic() - self.ledger.seconds
        self._children = Children(parent, plan.name_of, self._job, report)
        trials = self.ledger.trials
        # If nothing worked, the cause was hardly the settings, and it may be mended by now.
        retry = not any(trial.scored for trial in trials)
        for trial in trials:
            if not trial.ended or retry:
                trial.status, trial.error, trial.recorded = "interrupted", None, False

    def start_clock(self) -> None:
        self._began = time.monotonic() - self.ledger.seconds

    @property
    def out_of_time(self) -> bool:
        """Never before there is a score, so that a sweep always has a winner."""
        minutes = self.plan.space.sweep.minutes
        spent = bool(minutes and time.monotonic() - self._began > 60 * minutes)
        return spent and any(trial.scored for trial in self.ledger.trials)

    @property
    def hopeless(self) -> bool:
        trials = self.ledger.trials
        return sum(t.ended for t in trials) >= _HOPELESS and not any(t.scored for t in trials)

    @property
    def has_work(self) -> bool:
        trials = self.ledger.trials
        waiting = any(trial.status == "interrupted" for trial in trials)
        return (waiting or len(trials) < self.plan.space.trials) and not self.out_of_time

    def next_order(self, layout: Layout) -> tuple[Trial, Order] | None:
        """An interrupted trial or a new one, or None if the sweep is to start no more."""
        while self.has_work and (trial := self._next_trial()):
            trial.status, trial.recorded = "running", False
            self._ticks[trial.number] = time.monotonic()
            self._save()
            try:
                job = self._job(trial)
            except UserError as error:  # Values that are each allowed may not go together.
                self.end(trial, "failed", str(error))
                continue
            order = self._order(trial, job, layout)
            self._children.update(trial)
            return trial, order
        return None

    def _next_trial(self) -> Trial | None:
        trials = self.ledger.trials
        if self.hopeless:
            return None
        if waiting := [trial for trial in trials if trial.status == "interrupted"]:
            return waiting[0]
        if (settings := propose(self.plan.space, trials)) is None:
            return None
        trials.append(Trial(number=len(trials), settings=settings))
        return trials[-1]

    def _order(self, trial: Trial, job: Job, layout: Layout) -> Order:
        """Each trial has the folder of a run, so the winner is tested by resuming it."""
        with claimed(job.recipe.name, identity(job), DEFAULTS) as (folder, record):
            record = record.model_copy(update={"threads": layout.threads})
            record.write(folder)
        assignment = Assignment.of(job, folder, record, "validate")
        passed = {each.tasks for each in trial.validations}
        rungs = [tasks for tasks in self.plan.space.rungs if tasks not in passed]
        order = Order(assignment, layout, rungs, None, str(home()), self.plan.space.sweep.gpus)
        if job.recipe.pretrain.steps:
            return replace(order, pretrained=shared_folder(assignment))
        return order

    def _job(self, trial: Trial) -> Job:
        if trial.number not in self._jobs:
            self._jobs[trial.number] = self.plan.job_of(trial)
        return self._jobs[trial.number]

    def hear(self, trial: Trial, news: News, rung: tuple[int, float] | None, stops: bool) -> None:
        """`rung` is its tasks and the trial's accuracy there. `stops` is ASHA's verdict on that."""
        if news.unavailable:
            raise Unavailable(f"Trial {trial.number} could not go on. {news.error}")
        train, now = self._job(trial).recipe.train, time.monotonic()
        trial.seconds += now - self._ticks[trial.number]
        self._ticks[trial.number] = now
        for event in news.events:
            if event.note:
                self._report(note(f"Trial {trial.number}: {event.note}"))
            elif event.stage == "train":
                trial.tasks = max(trial.tasks, event.done * train.meta_batch)
        if news.accuracy is not None:
            rung = trial.tasks, news.accuracy
        if rung:
            tasks, trial.val_accuracy = rung
            trial.validations.append(
                Validation(tasks=tasks, accuracy=rung[1], at=now - self._began)
            )
        if news.error is not None:
            self.end(trial, "failed", news.error, news)
        elif news.accuracy is not None or stops:
            self.end(trial, "stopped early" if stops else "finished", None, news)
        else:
            self._children.update(trial, news)
            self._save()

    def end(
        self, trial: Trial, status: Status, error: str | None = None, news: News | None = None
    ) -> None:
        trial.status, trial.error, trial.recorded = status, error, False
        self._save()  # Before MLflow, which a resumed sweep brings up to date from the ledger.
        self._children.update(trial, news)
        self._jobs.pop(trial.number, None)
        self._report(note(trial.summary()))

    def finished_outside(self, trial: Trial, accuracy: float | None) -> None:
        """For a winner whose training was ended by its test run."""
        train = self._job(trial).recipe.train
        trial.status, trial.val_accuracy, trial.recorded = "finished", accuracy, False
        trial.tasks = train.steps * train.meta_batch
        self.record_all()

    def record_all(self) -> None:
        """Wait for MLflow to have every trial."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not self._children.catch_up(self.ledger.trials):
            if time.monotonic() > deadline:
                raise Unavailable("MLflow lacks some trials. Run the sweep again to send them.")
            time.sleep(2)
        self.ledger.write(self._folder)

    def close(self) -> None:
        """Mark what still runs as interrupted, and send MLflow what it lacks."""
        for trial in self.ledger.trials:
            if trial.status == "running":
                trial.status = "interrupted"
        self._save()
        self._children.catch_up(self.ledger.trials)
        self.ledger.write(self._folder)

    def _save(self) -> None:
        if self._ticks:
            self.ledger.seconds = time.monotonic() - self._began
        self.ledger.write(self._folder)
        self._watch(self.ledger.ranking())
