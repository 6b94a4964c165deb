"""Record runs in MLflow. Only the calling process talks to it, never a worker."""

import socket
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from ..data_prep.errors import UserError
from ..data_prep.files import Place, on_disk
from ..data_prep.progress import Event, Report, note, silent
from .mlflow_store import connect, find_run

TOP_FILES = "[!.]*.*"
"""A folder's files, without its checkpoints and its model."""
_FLUSH_SECONDS = 5
PATIENCE_SECONDS = 300


class Tracker:
    """One MLflow run. Once it has started, an outage delays its records and nothing else."""

    def __init__(
        self,
        name: str,
        folder: Place,
        report: Report,
        run_id: str | None,
        tags: Mapping[str, str] | None = None,
        files: str = "[!.]*",
    ) -> None:
        """A new run has `tags` from its first moment. `files` are the folder's artifacts."""
        self._client, experiment = connect()
        self.folder, self._report, self._files = folder, report, files
        run = run_id and find_run(self._client, run_id)
        run = run or self._client.create_run(experiment, tags=tags, run_name=name)
        self.run_id: str = run.info.run_id
        self._client.update_run(self.run_id, "RUNNING")
        self._parameters = set(run.data.params)
        # A resumed run passes its earlier steps again, and each point must be logged once.
        self._points = {
            (key, point.step)
            for key in run.data.metrics
            for point in self._client.get_metric_history(self.run_id, key)
        }
        self._pending: dict[str, list[Any]] = {"metrics": [], "params": [], "tags": []}
        self._flushed, self.down = 0.0, False

    def parameters(self, values: Mapping[str, object]) -> None:
        from mlflow.entities import Param

        new = (key for key in values if key not in self._parameters)
        self._queue("params", [Param(key, str(values[key])) for key in new])

    def tags(self, values: Mapping[str, object]) -> None:
        from mlflow.entities import RunTag

        self._queue("tags", [RunTag(key, str(value)) for key, value in values.items()])

    def metrics(self, values: Mapping[str, float], step: int = 0) -> None:
        from mlflow.entities import Metric

        new, now = [key for key in values if (key, step) not in self._points], time.time()
        self._points.update((key, step) for key in new)
        self._queue("metrics", [Metric(key, values[key], round(now * 1000), step) for key in new])

    def report(self, event: Event) -> None:
        """Record `event`, and pass it on."""
        self._report(event)
        self.curves(event)

    def curves(self, event: Event) -> None:
        self.metrics({f"{event.stage}/{k}": v for k, v in event.metrics.items()}, event.done)

    def flush(self) -> None:
        self._attempt(self._flush)
        self._flushed = time.monotonic()

    def check_artifacts(self, name: str) -> None:
        """Send one of the folder's files now, so that a store that refuses costs no training."""
        try:
            self._send(self.folder / name)
        except Exception as error:
            raise UserError(
                f"{socket.gethostname()} cannot write to MLflow's artifact store "
                f"({type(error).__name__}). Check the experiment's artifact location and access."
            ) from error

    def finish(self, status: str, patient: bool = True) -> bool:
        """Send what is pending, the folder's files and the final status. False if some failed."""

        def send_files() -> None:
            for entry in self.folder.glob(self._files):
                self._send(entry)

        end = partial(self._client.set_terminated, self.run_id, status)
        if status != "FINISHED" or not patient:
            # Whoever stops a run does not wait for long, so the status goes before the files.
            sent = [self._attempt(call) for call in (self._flush, end, send_files)]
            return all(sent)
        deadline = time.monotonic() + PATIENCE_SECONDS
        for call in (self._flush, send_files, end):
            while not self._attempt(call):
                if time.monotonic() > deadline:
                    self._report(note("MLflow lacks the end of this run. Run it again to send it."))
                    return False
                time.sleep(2)
        return True

    def _send(self, entry: Place) -> None:
        with on_disk(entry) as copy:
            self._client.log_artifact(self.run_id, str(copy))

    def _queue(self, kind: str, entries: list[Any]) -> None:
        self._pending[kind] += entries
        if kind != "metrics" or time.monotonic() - self._flushed > _FLUSH_SECONDS:
            self.flush()

    def _flush(self) -> None:
        # If a reply is lost and this is sent again, MLflow keeps one of two identical points.
        if any(self._pending.values()):
            self._client.log_batch(self.run_id, **self._pending)
            self._pending = {kind: [] for kind in self._pending}

    def _attempt(self, call: Callable[[], object]) -> bool:
        try:
            call()
        except Exception as error:
            if not self.down:
                self._report(
                    note(
                        f"MLflow does not take records ({type(error).__name__}). They are kept "
                        f"for later, and the run's files are in {self.folder}."
                    )
                )
            self.down = True
        else:
            self.down = False
        return not self.down


@contextmanager
def tracked(
    name: str, folder: Place, report: Report = silent, run_id: str | None = None, **options: Any
) -> Iterator[Tracker]:
    """A run that ends FINISHED, FAILED or, when interrupted, KILLED. `run_id` reopens one."""
    tracker, status = Tracker(name, folder, report, run_id, **options), "KILLED"
    try:
        yield tracker
        status = "FINISHED"
    except Exception:
        status = "FAILED"
        raise
    finally:
        tracker.finish(status)
