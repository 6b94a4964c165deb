"""The promises that every method keeps. Call `check_method` on a method of your own."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_model, save_model
from torch import Tensor, nn

from ..tasks.episodes import PADDING, Episodes, Support
from .backbones.backbone import Backbone, Preprocessing
from .backbones.readout import read_out
from .method import Method, accuracy
from .parts.augmenter import AugmenterSettings
from .parts.base import Base
from .parts.composition import Composed, compose
from .parts.transforms import FeatureSettings
from .randomness import seeded

Build = Callable[[int], Method]
"""A seed -> the method, freshly initialised."""
_WAYS, _SHOTS, _QUERIES, _SIDE = 3, 2, 4, 6
_EASY = 0.8
_TRAINING_CLASSES, _EXAMPLES = 300, 4
_CPU = torch.device("cpu")


class BrokenPromise(AssertionError):
    pass


def check_method(method: type[Method], **settings: Any) -> None:
    """Raise `BrokenPromise` unless `method`, with these settings, passes every check.

    `features` and `augmenter` may be dictionaries of those sections' keys, to check a composition.
    """
    for check in CHECKS:
        run_check(check, method, **settings)


def run_check(check: Callable[[Build], bool], method: type[Method], **settings: Any) -> None:
    features = FeatureSettings(**{"examples": _EXAMPLES} | settings.pop("features", {}))
    augmenter = AugmenterSettings(**settings.pop("augmenter", {}))

    def build(seed: int) -> Method:
        with seeded(seed, _CPU):
            backbone = read_out([_backbone()], features)
            built = method(backbone, method.Settings(**{"name": "x", **settings}), _WAYS)
            built = compose(
                built, features, augmenter, _TRAINING_CLASSES, backbone.core.width
            ).double()
            if isinstance(built, Composed) and built.needs_fitting:
                built.fit(_base(backbone.freeze()), seed)
        return built

    if not check(build):
        raise BrokenPromise(f"{method.__name__} breaks a promise. {check.__doc__}")


def queries_permute(build: Build) -> bool:
    """Permuting the queries permutes the logits and changes nothing else."""
    method, tasks = _warmed(build), _episodes(0)
    order = torch.randperm(tasks.query.shape[1], generator=torch.Generator().manual_seed(0))
    return _same(_logits(method, _queries(tasks, order)), _logits(method, tasks)[:, order])


def queries_are_independent(build: Build) -> bool:
    """An inductive method gives a query the same logits alone as in any batch."""
    method, tasks = _warmed(build), _episodes(0)
    together, groups = _logits(method, tasks), (torch.tensor([5]), torch.arange(_QUERIES))
    return method.transductive or all(
        _same(_logits(method, _queries(tasks, some)), together[:, some]) for some in groups
    )


def tasks_are_independent(build: Build) -> bool:
    """A batch of tasks gives the logits, and the training losses, of a loop over its tasks."""
    method, tasks = _warmed(build), _episodes(0)
    alone = [_task(tasks, number) for number in range(len(tasks.query))]

    def losses(episodes: Episodes) -> Tensor:
        return method.train().loss(method.embed(episodes)).loss

    return _same(
        torch.cat([_logits(method, task) for task in alone]), _logits(method, tasks)
    ) and _same(torch.cat([losses(task) for task in alone]), losses(tasks))


def padding_is_ignored(build: Build) -> bool:
    """Support slots that are marked as padding change nothing."""
    method, tasks = _warmed(build), _episodes(0)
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
    _logits(method, _episodes(0))
    return all(torch.equal(tensor, before[name]) for name, tensor in method.state_dict().items())


def noise_scores_at_chance(build: Build) -> bool:
    """Images of pure noise score at chance."""
    tasks = _episodes(0, count=50, signal=0)
    score = accuracy(_logits(_warmed(build), tasks), tasks.answers).mean().item()
    return abs(score - 1 / _WAYS) < 0.08  # Four standard errors.


def saving_changes_nothing(build: Build) -> bool:
    """Weights that are saved, and loaded into a new instance, give the same logits."""
    method, other, tasks = _warmed(build), build(1), _episodes(0)
    with tempfile.TemporaryDirectory() as folder:
        save_model(method, file := str(Path(folder, "weights")))
        load_model(other, file)
    return _same(_logits(other, tasks), _logits(method, tasks))


def learns(build: Build) -> bool:
    """Training on an easy problem reaches 90% on new classes."""
    method, tasks = _warmed(build, *build(0).lessons), _episodes(0, count=20, signal=_EASY)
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


class _Network(nn.Sequential):
    def forward_features(self, images: Tensor) -> Tensor:
        return self(images).view(len(images), -1, 3, 3)

    def forward_intermediates(self, images: Tensor, norm: bool) -> tuple[Tensor, list[Tensor]]:
        return self(images), [images.flatten(1)[..., None, None]]

    def forward_head(self, features: Tensor) -> Tensor:
        return features

    token_width = 72

    def prompted(self, tokens: Tensor, context: Tensor) -> Tensor:
        """In place of CLIP's text tower."""
        return tokens + context.mean(0)


def _backbone() -> Backbone:
    """Small, but with the layers that cause leaks: batch normalisation and dropout."""
    network = _Network(
        nn.Conv2d(1, 8, 4), nn.BatchNorm2d(8), nn.Tanh(), nn.Dropout(0.05), nn.Flatten()
    )
    inputs = Preprocessing(size=_SIDE, resize="", input_size=_SIDE, mean=[0.5], std=[0.5])
    return Backbone(network, inputs)


def _episodes(seed: int, count: int = 3, signal: float = 0.2) -> Episodes:
    """Each class is a random pattern, and each image is that pattern mixed with noise."""
    generator = torch.Generator().manual_seed(seed)
    bank, meanings = _classes(training=seed > 0)
    classes = torch.randperm(len(bank), generator=generator)[: count * _WAYS].view(count, _WAYS)
    patterns = bank[classes]

    def draw(each: int) -> tuple[Tensor, Tensor]:
        labels = torch.arange(_WAYS).repeat_interleave(each)
        noise = torch.rand(patterns[:, labels].shape, generator=generator).double()
        return noise.lerp(patterns[:, labels], signal), labels.expand(count, -1)

    seeds = tuple(range(seed * count, (seed + 1) * count))
    support, query = draw(_SHOTS), draw(_QUERIES)
    about = draw(_SHOTS)[0], classes, meanings[classes]
    return Episodes(Support(*support, _WAYS, seeds, True, *about), *query)


@cache
@torch.no_grad()
def _classes(training: bool) -> tuple[Tensor, Tensor]:
    """Their patterns, and as their semantics what the first backbone makes of those."""
    shape = (_TRAINING_CLASSES, 1, _SIDE, _SIDE)
    bank = (
        torch.rand(shape, generator=torch.Generator().manual_seed(int(training))).round().double()
    )
    with seeded(0, _CPU):
        return bank, _backbone().double().eval()(bank)


@torch.no_grad()
def _base(backbone: Backbone) -> Base:
    bank, meanings = _classes(training=True)
    noise = torch.rand(len(bank), _EXAMPLES, *bank.shape[1:], dtype=bank.dtype)
    features = backbone(noise.lerp(bank[:, None], _EASY).flatten(0, 1))
    return Base(features.unflatten(0, noise.shape[:2]), meanings)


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
        method.loss(method.embed(_episodes(1 + step, tasks, _EASY))).loss.mean().backward()
        optimizer.step()
    return method


@torch.no_grad()
def _logits(method: Method, tasks: Episodes) -> Tensor:
    inputs = method.eval().embed(tasks)
    return method.predict(method.adapt(inputs.support), inputs.query)


def _same(left: Tensor, right: Tensor) -> bool:
    return left.shape == right.shape and torch.allclose(left, right, rtol=1e-7, atol=1e-9)
