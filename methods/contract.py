"""The promises that every method keeps. Call `check_method` on a method of your own."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_model, save_model
from torch import Tensor

from ..tasks.episodes import PADDING, Episodes
from .backbones.readout import read_out
from .method import Method, accuracy
from .parts.augmenter import AugmenterSettings
from .parts.composition import Composed, compose
from .parts.transforms import FeatureSettings
from .randomness import seeded
from .toy_problem import (
    CPU,
    EASY,
    EXAMPLES,
    QUERIES,
    TRAINING_CLASSES,
    WAYS,
    toy_backbone,
    toy_base,
    toy_episodes,
)

Build = Callable[[int], Method]
"""A seed -> the method, freshly initialised."""


class BrokenPromise(AssertionError):
    pass


def check_method(method: type[Method], **settings: Any) -> None:
    """Raise `BrokenPromise` unless `method`, with these settings, passes every check.

    `features` and `augmenter` may be dictionaries of those sections' keys, to check a composition.
    """
    for check in CHECKS:
        run_check(check, method, **settings)


def run_check(check: Callable[[Build], bool], method: type[Method], **settings: Any) -> None:
    features = FeatureSettings(**{"examples": EXAMPLES} | settings.pop("features", {}))
    augmenter = AugmenterSettings(**settings.pop("augmenter", {}))

    def build(seed: int) -> Method:
        with seeded(seed, CPU):
            backbone = read_out([toy_backbone()], features)
            built = method(backbone, method.Settings(**{"name": "x", **settings}), WAYS)
            built = compose(
                built, features, augmenter, TRAINING_CLASSES, backbone.core.width
            ).double()
            if isinstance(built, Composed) and built.needs_fitting:
                built.fit(toy_base(backbone.freeze()), seed)
        return built

    if not check(build):
        raise BrokenPromise(f"{method.__name__} breaks a promise. {check.__doc__}")


def queries_permute(build: Build) -> bool:
    """Permuting the queries permutes the logits and changes nothing else."""
    method, tasks = _warmed(build), toy_episodes(0)
    order = torch.randperm(tasks.query.shape[1], generator=torch.Generator().manual_seed(0))
    return _same(_logits(method, _queries(tasks, order)), _logits(method, tasks)[:, order])


def queries_are_independent(build: Build) -> bool:
    """An inductive method gives a query the same logits alone as in any batch."""
    method, tasks = _warmed(build), toy_episodes(0)
    together, groups = _logits(method, tasks), (torch.tensor([5]), torch.arange(QUERIES))
    return method.transductive or all(
        _same(_logits(method, _queries(tasks, some)), together[:, some]) for some in groups
    )


def tasks_are_independent(build: Build) -> bool:
    """A batch of tasks gives the logits, and the training losses, of a loop over its tasks."""
    method, tasks = _warmed(build), toy_episodes(0)
    alone = [_task(tasks, number) for number in range(len(tasks.query))]

    def losses(episodes: Episodes) -> Tensor:
        return method.train().loss(method.embed(episodes)).loss

    return _same(
        torch.cat([_logits(method, task) for task in alone]), _logits(method, tasks)
    ) and _same(torch.cat([losses(task) for task in alone]), losses(tasks))


def padding_is_ignored(build: Build) -> bool:
    """Support slots that are marked as padding change nothing."""
    method, tasks = _warmed(build), toy_episodes(0)
    padded = replace(
        tasks.support,
        inputs=torch.cat([tasks.support.inputs, tasks.query[:, :2]], dim=1),
        labels=F.pad(tasks.support.labels, (0, 2), value=PADDING),
        padded=True,
    )
    return _same(_logits(method, replace(tasks, support=padded)), _logits(method, tasks))


def evaluation_changes_nothing(build: Build) -> bool:
    """Evaluation changes no weight and no buffer."""
    method = _warmed(build)
    before = {name: tensor.clone() for name, tensor in method.state_dict().items()}
    _logits(method, toy_episodes(0))
    return all(torch.equal(tensor, before[name]) for name, tensor in method.state_dict().items())


def noise_scores_at_chance(build: Build) -> bool:
    """Images of pure noise score at chance."""
    tasks = toy_episodes(0, count=50, signal=0)
    score = accuracy(_logits(_warmed(build), tasks), tasks.answers).mean().item()
    return abs(score - 1 / WAYS) < 0.08  # Four standard errors.


def saving_changes_nothing(build: Build) -> bool:
    """Weights that are saved, and loaded into a new instance, give the same logits."""
    method, other, tasks = _warmed(build), build(1), toy_episodes(0)
    with tempfile.TemporaryDirectory() as folder:
        save_model(method, file := str(Path(folder, "weights")))
        load_model(other, file)
    return _same(_logits(other, tasks), _logits(method, tasks))


def learns(build: Build) -> bool:
    """Training on an easy problem reaches 90% on new classes."""
    method, tasks = _warmed(build, *build(0).lessons), toy_episodes(0, count=20, signal=EASY)
    return accuracy(_logits(method, tasks), tasks.answers).mean().item() >= 0.9


CHECKS = (
    queries_permute,
    queries_are_independent,
    tasks_are_independent,
    padding_is_ignored,
    evaluation_changes_nothing,
    noise_scores_at_chance,
    saving_changes_nothing,
    learns,
)


def _queries(tasks: Episodes, which: Tensor) -> Episodes:
    return Episodes(tasks.support, tasks.query[:, which], tasks.answers[:, which])


def _task(tasks: Episodes, number: int) -> Episodes:
    one = slice(number, number + 1)
    return Episodes(tasks.support.task(number), tasks.query[one], tasks.answers[one])


def _warmed(build: Build, steps: int = 2, tasks: int = 3) -> Method:
    """Trained a little, because weights that start at zero can hide a fault."""
    method = build(0).train()
    weights = [weight for weight in method.parameters() if weight.requires_grad]
    if not (weights and method.differentiable):
        return method
    optimizer = torch.optim.Adam(weights, lr=0.003)
    for step in range(steps):
        method.progress = step / steps
        optimizer.zero_grad()
        method.loss(method.embed(toy_episodes(1 + step, tasks, EASY))).loss.mean().backward()
        optimizer.step()
    return method


@torch.no_grad()
def _logits(method: Method, tasks: Episodes) -> Tensor:
    inputs = method.eval().embed(tasks)
    return method.predict(method.adapt(inputs.support), inputs.query)


def _same(left: Tensor, right: Tensor) -> bool:
    return left.shape == right.shape and torch.allclose(left, right, rtol=1e-7, atol=1e-9)
