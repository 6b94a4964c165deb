"""Record each trial as a child of the sweep's MLflow run. Only the calling process does."""

import time
from collections import defaultdict
from collections.abc import Callable

from ..data_prep.errors import UserError
from ..data_prep.progress import Report, note
from ..pipelines.job import Job
from ..pipelines.mlflow_store import connect
from ..pipelines.recording import describe
from ..pipelines.run_folder import run_folder
from ..pipelines.tracking import TOP_FILES, Tracker
from .ledger import Trial
from .trial import News

_PARENT, _NUMBER = "mlflow.parentRunId", "trial"
_STATUSES = {"finished": "FINISHED", "failed": "FAILED"}  # MLflow has only KILLED for the rest.
_REST_SECONDS = 30


class Children:
    """An outage of MLflow delays the records and not the trials."""

    def __init__(
        self,
        parent: str,
        name_of: Callable[[Trial], str],
        job_of: Callable[[Trial], Job],
        report: Report,
    ) -> None:
        self._parent, self._name_of, self._job_of, self._report = parent, name_of, job_of, report
        self._open: dict[int, Tracker] = {}
        self._unsent: dict[int, list[News]] = defaultdict(list)
        self._retry_at = 0.0

    def update(self, trial: Trial, news: News | None = None) -> None:
        """Bring the trial's run up to date, and end it unless the trial is running."""
        self._unsent[trial.number] += [news] if news else []
        if time.monotonic() < self._retry_at:
            return
        try:
            self._send(trial)
        except Exception as error:  # Each of MLflow's stores fails in its own types.
            if not self._retry_at:
                kind = type(error).__name__
                self._report(
                    note(f"MLflow does not take trials ({kind}). They are kept for later.")
                )
            self._retry_at = time.monotonic() + _REST_SECONDS

    def catch_up(self, trials: list[Trial]) -> bool:
        """Return whether MLflow has all of them now."""
        self._retry_at = min(self._retry_at, 1)
        for trial in trials:
            if not trial.recorded:
                self.update(trial)
        return all(trial.recorded for trial in trials)

    def _send(self, trial: Trial) -> None:
        tracker = self._open.get(trial.number) or self._start(trial)
        for news in self._unsent.pop(trial.number):
            if news.tags:
                tracker.tags(news.tags)
            for event in news.events:
                tracker.curves(event)
        for each in trial.validations:
            tracker.metrics({"trial_accuracy": each.accuracy}, each.tasks)
        if tracker.down:
            tracker.flush()
        if tracker.down:
            raise ConnectionError
        if trial.status == "running":
            return
        tracker.metrics({"tasks": trial.tasks}, trial.tasks)
        tracker.tags({"outcome": trial.status} | ({"error": trial.error} if trial.error else {}))
        if not tracker.finish(_STATUSES.get(trial.status, "KILLED"), patient=False):
            raise ConnectionError
        del self._open[trial.number]
        trial.recorded = True

    def _start(self, trial: Trial) -> Tracker:
        name, tags = self._name_of(trial), {_PARENT: self._parent, _NUMBER: str(trial.number)}
        if not trial.run_id:
            # A kill or a lost reply may have come between making the run and noting its id.
            client, experiment = connect()
            mine = " and ".join(f"tags.`{key}` = '{value}'" for key, value in tags.items())
            trial.run_id = next(
                (r.info.run_id for r in client.search_runs([experiment], mine)), None
            )
        tracker = Tracker(name, run_folder(name), self._report, trial.run_id, tags, TOP_FILES)
        trial.run_id = tracker.run_id
        try:
            job = self._job_of(trial)
        except UserError:
            tracker.parameters(trial.settings)
        else:
            describe(tracker, "trial", job.recipe, job.subject, job.exam)
        tracker.tags({"outcome": "running"})
        self._open[trial.number] = tracker
        return tracker
