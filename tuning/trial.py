"""What runs in a trial's actor: the training loop of a run, or a Ray Train launch of it."""

import os
import threading
import time
from dataclasses import dataclass, field
from typing import Any

import torch
from ray import tune
from ray.tune.trainable import wrap_function

from ..data_prep.errors import Unavailable, UserError
from ..data_prep.files import Place
from ..data_prep.progress import Event
from ..data_prep.s3 import patiently
from ..pipelines.group import Group
from ..pipelines.job import Findings
from ..pipelines.memory import keep_freed_memory
from ..pipelines.placement import Layout
from ..pipelines.worker import Assignment
from .pretrained import share_pretraining

TASKS, ACCURACY, NEWS = "tasks", "val_accuracy", "news"
CLEANUP_SECONDS = 60
_NEWS_SECONDS = 3


@dataclass(frozen=True)
class Order:
    assignment: Assignment
    layout: Layout
    rungs: list[int]
    """The tasks seen at which to ask whether to go on: those that the trial has not passed."""
    pretrained: Place | None
    home: str
    gpu_share: float


@dataclass
class News:
    """What a trial has to tell since it last did."""

    events: list[Event] = field(default_factory=list)
    tags: dict[str, Any] = field(default_factory=dict)
    accuracy: float | None = None
    """The final one."""
    error: str | None = None
    unavailable: bool = False
    """Whether the error is the cluster's, not the settings'."""


class _Reporter:
    """Passes a trial's progress to Tune. If Tune has stopped the trial, that raises SystemExit."""

    def __init__(self, order: Order) -> None:
        self._train, self._rungs = order.assignment.recipe.train, list(order.rungs)
        self.news, self._best, self._sent = News(), 0.0, time.monotonic()

    def report(self, event: Event) -> None:
        if event.metrics or event.note:
            self.news.events.append(event)
        if event.stage == "train" and ACCURACY in event.metrics:
            self._best = max(self._best, event.metrics[ACCURACY])
            while self._rungs and self._train.step_at(self._rungs[0]) <= event.done:
                if event.done == event.total:
                    break  # There is nothing left to save by stopping.
                self.flush({TASKS: self._rungs.pop(0), ACCURACY: self._best})
        if time.monotonic() - self._sent > _NEWS_SECONDS:
            self.flush()

    def tags(self, values: dict[str, Any]) -> None:
        self.news.tags |= values
        self.flush()

    def flush(self, rung: dict[str, Any] | None = None) -> None:
        news, self.news = self.news, News()
        tune.report({NEWS: news, **(rung or {})})
        self._sent = time.monotonic()


def _run(config: dict[str, Order]) -> None:
    """Train and validate. It reads no test image, and an error becomes news like any other."""
    order = config["order"]
    given, reporter = order.assignment, _Reporter(order)
    os.environ["METASHOT_HOME"] = order.home
    os.environ["TUNE_FUNCTION_THREAD_TIMEOUT_S"] = str(CLEANUP_SECONDS)  # Before a reuse.
    keep_freed_memory()
    torch.set_num_threads(order.layout.threads)

    def carry_out(part: Assignment) -> Findings:
        if order.layout.workers > 1:
            from ..pipelines.launch import launch

            return launch(part, order.layout, reporter)
        group = Group.alone("cuda" if order.layout.gpu else "cpu")
        if order.layout.gpu:
            torch.cuda.set_per_process_memory_fraction(order.gpu_share)
        return part.carry_out(part.open(), group, reporter.report)

    try:
        with patiently(reporter.report):
            if order.pretrained:
                share_pretraining(given, order.pretrained, carry_out)
            accuracy, error = carry_out(given).val_accuracy, None
    except Exception as failure:
        kind = "" if isinstance(failure, UserError) else f"{type(failure).__name__}: "
        accuracy, error = None, f"{kind}{failure}"
        reporter.news.unavailable = isinstance(failure, Unavailable | OSError)
    reporter.news.accuracy, reporter.news.error = accuracy, error
    reporter.flush()


_running = threading.Lock()


def _run_locked(config: dict[str, Order]) -> None:
    with _running:
        _run(config)


class TrialActor(wrap_function(_run_locked)):  # type: ignore[misc]
    def cleanup(self) -> None:
        """Tune would kill the actor at once, before a stopped trial has freed its workers' room."""
        super().cleanup()
        if _running.acquire(timeout=CLEANUP_SECONDS):
            _running.release()
