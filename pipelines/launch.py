"""Run a job on Ray Train workers, relay their progress, and restart them when one is lost."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, Protocol
from unittest.mock import patch

import ray
from ray.actor import ActorHandle
from ray.train import ScalingConfig, TrainingFailedError
from ray.util import remove_placement_group
from ray.util.placement_group import PlacementGroup
from ray.util.queue import Empty, Queue

from ..data_prep.cluster import this_node
from ..data_prep.errors import Unavailable, UserError
from ..data_prep.files import home, scratch
from ..data_prep.progress import Event, Report, note
from .group import PeerLost
from .job import Findings
from .memory import REMEDY
from .mlflow_store import tracking_uri
from .placement import Layout, layout_on_cluster, refit, wait_for_room
from .recipe import Recipe
from .trainer import Trainer
from .worker import Assignment, work

RESERVATION = "layout.placement_group"
_FRUITLESS_STARTS = 3
_QUIET_SECONDS = 3
# The watcher is one more process to start, and a preempted node is handled like any other loss.
_RAY_TRAIN = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "1",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
}


class Listener(Protocol):
    """Called in the thread that called `launch`. What it raises stops the workers."""

    def report(self, event: Event) -> None: ...

    def tags(self, values: dict[str, Any]) -> None: ...

    def flush(self) -> None:
        """Called every few seconds while the workers are quiet."""


def check_cluster(recipe: Recipe, report: Report) -> Layout:
    """Fit the recipe to the connected cluster, or refuse it."""
    if tracking_uri().startswith("sqlite") and len(ray.nodes()) > 1:
        report(
            note(
                f"This run is recorded in {tracking_uri()} on node {ray.util.get_node_ip_address()}"
                " alone. Set MLFLOW_TRACKING_URI to a server to see it from elsewhere."
            )
        )
    return layout_on_cluster(recipe)


def launch(assignment: Assignment, layout: Layout, listener: Listener) -> Findings:
    """Carry out `assignment` on the connected cluster. The workers are gone when it ends."""
    recipe, restarted, fruitless = assignment.recipe, False, 0
    furthest: dict[str, int] = {}

    def report(event: Event) -> None:
        nonlocal fruitless
        if event.metrics and event.done > furthest.get(event.stage, 0):
            furthest[event.stage], fruitless = event.done, 0
        listener.report(event)

    while True:
        layout = wait_for_room(recipe, layout, report)
        listener.tags({f"layout.{key}": value for key, value in layout._asdict().items()})
        fruitless += 1
        try:
            with scratch() as spare, patch.dict(os.environ, _RAY_TRAIN | dict(os.environ)):
                each = partial(work, assignment, layout.threads, restarted, spare / "meeting")
                return _fit(each, layout, str(spare), listener, report)
        except (TrainingFailedError, ray.exceptions.RayActorError) as error:
            _raise_unless_lost(error)
            if fruitless >= _FRUITLESS_STARTS:
                raise UserError(
                    f"The workers were lost {fruitless} times without progress, perhaps for lack "
                    f"of memory. {REMEDY} Ray's last word: {str(error).strip().splitlines()[-1]}"
                ) from error
        report(note("A worker was lost. Restarting from the last checkpoint."))
        layout, restarted = refit(recipe, layout), True


def _fit(
    each: Callable[[Queue], None], layout: Layout, spare: str, listener: Listener, report: Report
) -> Findings:
    # `ray.train.report` is a barrier among the workers and takes up to seconds; a queue is not.
    messages = Queue(actor_options={"num_cpus": 0, "label_selector": this_node()})
    scaling = ScalingConfig(
        num_workers=layout.workers, use_gpu=layout.gpu, resources_per_worker=layout.resources
    )
    trainer = Trainer(each, messages, scaling, spare, {"METASHOT_HOME": str(home())})
    report(Event("start workers", 0, layout.workers))
    controller = reservation = None
    # In the main thread, `fit` would take over Ctrl-C and exit as if it had succeeded.
    with ThreadPoolExecutor(1) as thread:
        fitting = thread.submit(trainer.fit)
        # Waiting for this beats polling, which would take a share of the workers' cores.
        fitting.add_done_callback(lambda _: messages.actor and messages.actor.put.remote(False))
        try:
            while True:
                match message := _next(messages):
                    case Event():
                        report(message)
                    case str():
                        return Findings.model_validate_json(message)
                    case ActorHandle():
                        controller = message
                    case PlacementGroup():
                        reservation = message
                        listener.tags({RESERVATION: reservation.id.hex()})
                    case None:
                        listener.flush()
                    case False:
                        fitting.result()
                        raise AssertionError("Ray Train ended without findings or an error")
        finally:
            # A controller that is still starting finds the queue gone, and gives up.
            messages.shutdown(force=True)
            if controller and reservation:
                ray.kill(controller)  # Its workers end with it, but their room would stay taken.
                remove_placement_group(reservation)
            elif controller:
                with suppress(ray.exceptions.RayError):
                    ray.get(controller.abort.remote())


def _next(messages: Queue) -> Any:
    try:
        return messages.get(timeout=_QUIET_SECONDS)
    except Empty:
        return None


def _raise_unless_lost(error: Exception) -> None:
    """Return only if workers died or could not start. Any other failure would happen again."""
    start = getattr(error, "controller_failure", None)
    if isinstance(start, ray.exceptions.RayTaskError):
        raise UserError(f"The workers could not start: {start.cause}") from error
    failures = list(getattr(error, "worker_failures", {}).values())
    causes = [getattr(failure, "health_check_failure", None) for failure in failures]
    for failure in failures:
        if isinstance(failure, UserError | OSError):
            kind = type(failure) if isinstance(failure, UserError) else Unavailable
            raise kind(str(failure)) from None
    if any(isinstance(cause, ray.exceptions.OutOfMemoryError) for cause in causes):
        raise UserError(f"Out of memory. {REMEDY}") from error
    for failure, cause in zip(failures, causes, strict=True):
        if not (cause or isinstance(failure, PeerLost)):
            raise error
