"""The training loop: update, report, validate, keep the best and the last weights."""

import resource
import sys
import time

import numpy as np
from torch import Tensor

from ..data_prep.errors import Diverged
from ..data_prep.files import Place
from ..data_prep.progress import Event, Report, note, silent
from ..methods.optimisation.descent import Descent
from ..tasks.sampler import EpisodeSampler
from .checkpoints import Position, load_checkpoint, save_checkpoint
from .scoring import score
from .update import Measures, Updater, rate_at

_CURVE_POINTS = 200
_RSS_UNITS_IN_MIB = 2**20 if sys.platform == "darwin" else 2**10


def train(
    name: str,
    updater: Updater,
    val: EpisodeSampler | None,
    folder: Place,
    report: Report = silent,
    compiling: Descent | None = None,
) -> Position:
    """Run the stage `name`, from its last checkpoint in `folder` if there is one.

    The method is left with the weights that did best on `val`, or without it the last ones.
    """
    method, stage, group = updater.method, updater.stage, updater.group
    best, last = (folder / f"{name}-{which}.safetensors" for which in ("best", "last"))
    position = load_checkpoint(last, method, updater.optimizer) if last.is_file() else Position()
    curve_every = max(1, stage.steps // _CURVE_POINTS)
    seconds, curves, saved = position.seconds, dict(position.curves), time.monotonic()
    recent: list[Measures] = []
    unread: list[Tensor] = []

    for done, metrics in curves.items():
        report(Event(name, done, stage.steps, metrics))
    report(Event(name, position.step, stage.steps))
    on_gpu = group.device.type == "cuda"
    if position.step < stage.steps and (on_gpu or compiling):
        _warm_up(name, updater, position.step, compiling, report)
    began = time.perf_counter()
    for step in range(position.step, stage.steps):
        done, validates = step + 1, stage.validates(step + 1)
        on_curve = validates or done % curve_every == 0
        unread.append(updater.accumulate(step))
        # Reading waits for a GPU, so there it is put off. No checkpoint comes before it.
        if on_curve or not on_gpu:
            for number, measures in enumerate(updater.read(unread), done + 1 - len(unread)):
                if measures is None:
                    kept = f" The last good checkpoint is {last}." if position.step else ""
                    keys = "train" if name == "train" else "pretrain"
                    raise Diverged(
                        f"Training stopped before step {number} of {name}: its loss or gradient is "
                        f"not finite. Lower {keys}.lr or method.inner_lr, or set {keys}.clip_norm."
                        + kept
                    )
                recent.append(measures)
            unread.clear()
        updater.apply(step)
        if not on_curve:
            report(Event(name, done, stage.steps))
            continue
        seconds += (taken := time.perf_counter() - began)
        metrics = _curves(recent, taken, stage.meta_batch) | {"lr": rate_at(stage, step)}
        curves[done] = metrics
        recent.clear()
        if validates:
            accuracy = score(method, val, stage.val_episodes, group).accuracy if val else None
            if accuracy is not None:
                metrics["val_accuracy"] = accuracy
            if (accuracy or 0) >= (position.best_accuracy or 0):
                position = position.model_copy(
                    update={"best_step": done, "best_accuracy": accuracy}
                )
        if validates or time.monotonic() - saved > stage.checkpoint_seconds:
            position = position.model_copy(
                update={"step": done, "seconds": seconds, "curves": curves}
            )
            if group.leads:
                if position.best_step == done:
                    save_checkpoint(best, method, position)
                save_checkpoint(last, method, position, updater.optimizer)
            saved = time.monotonic()
        report(Event(name, done, stage.steps, metrics))
        began = time.perf_counter()

    group.wait()
    load_checkpoint(best, method)
    return position


def _warm_up(
    name: str, updater: Updater, step: int, compiling: Descent | None, report: Report
) -> None:
    """Apart from the steps, so that their rate does not count it."""
    began = time.perf_counter()
    if compiling:
        report(note("Compiling the inner step. Later runs of this shape take it from the cache."))
    updater.warm_up(step)
    if compiling and compiling.obstacle:
        report(note(f"It runs uncompiled: {compiling.obstacle}"))
    report(Event(name, step, updater.stage.steps, {"compile_seconds": time.perf_counter() - began}))


def _curves(recent: list[Measures], taken: float, meta_batch: int) -> dict[str, float]:
    mean, seconds = Measures(*np.mean(recent, axis=0).tolist()), taken / len(recent)
    return {
        "loss": mean.loss,
        "accuracy": mean.accuracy,
        "tasks_per_second": meta_batch / seconds,
        "data_wait_fraction": mean.data_wait / seconds,
        "peak_memory_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / _RSS_UNITS_IN_MIB,
    }
