"""Methods that fine-tune a copy of the backbone on each support set."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.func import functional_call

from ...tasks.augment import Augment
from ...tasks.episodes import Episodes, Support
from ..adam import Adam
from ..backbones.backbone import Backbone
from ..method import Method, MethodSettings, Outcome, cross_entropy
from ..optimisation.inner_loop import Weights, gradients
from ..randomness import seeded
from ..solvers import cosines


class Tuned(NamedTuple):
    weights: Weights
    """The backbone's that changed."""
    head: Tensor
    """[way, width]"""


class _Settings(MethodSettings):
    steps: int = Field(40, ge=0, le=10_000)
    lr: NonNegativeFloat = 1e-4
    """Of Adam."""
    layers: PositiveInt | None = None
    """Tune only the last so many layers that have a matrix or filters. Default: all."""
    augment: Augment = Augment(crop=4, jitter=0.4)
    scale: PositiveFloat = 10


class _Tuning(Method):
    """The backbone keeps its running statistics, so no query affects another."""

    family = "transfer"
    adapts_backbone = True

    def __init__(self, backbone: Backbone, settings: Any, ways: int) -> None:
        super().__init__(backbone, settings, ways)
        self.scale: Any = settings.scale

    def adapt(self, support: Support) -> list[Tuned]:
        tuned = []
        for task, seed in enumerate(support.seeds):
            images, labels = support.examples(task)
            with seeded(seed, torch.device("cpu")):
                tuned.append(self._tune(images, F.one_hot(labels, support.ways).to(images)))
        return tuned

    def predict(self, state: list[Tuned], query: Tensor) -> Tensor:
        return torch.stack([self._logits(*task, query[n]) for n, task in enumerate(state)])

    def loss(self, episodes: Episodes) -> Outcome:
        """Meta-training is that of cosine prototypes, with no steps within a task."""
        tasks = self._embedded(episodes)
        logits = self.scale * cosines(tasks.query, tasks.support.class_means(tasks.support.inputs))
        return Outcome(cross_entropy(logits, tasks.answers), logits)

    def _tune(self, images: Tensor, targets: Tensor) -> Tuned:
        """From one task's `images` and their one-hot `targets` [example, way]."""
        raise NotImplementedError

    def _start(self) -> Weights:
        named = list(self.backbone.tunable().items())
        matrices = [number for number, (_, weight) in enumerate(named) if weight.ndim > 1]
        first = matrices[-self.settings.layers :][0] if self.settings.layers else 0
        return {name: weight.detach().clone() for name, weight in named[first:]}

    def _features(self, weights: Weights, images: Tensor) -> Tensor:
        # The others are detached, or the layers below the tuned ones would keep their graph.
        fixed = {name: weight.detach() for name, weight in self.backbone.named_parameters()}
        return functional_call(self.backbone, fixed | weights, images)

    def _logits(self, weights: Weights, head: Tensor, images: Tensor) -> Tensor:
        return self.scale * cosines(self._features(weights, images), head)

    def _changed(self, images: Tensor) -> Tensor:
        if self.backbone.preprocessing.vectors:
            return images
        return self.settings.augment(images, torch.rand(len(images), Augment.DRAWS))


class FinetuneSettings(_Settings):
    name: str = "finetune"
    head_lr: NonNegativeFloat = 1e-3
    patience: NonNegativeInt = 5
    """Stop once the held-out loss has not fallen for so many steps. 0 takes them all."""


class Finetune(_Tuning):
    """Fine-tunes some or all layers with a cosine head, and stops early on held-out support."""

    Settings = FinetuneSettings
    sweep_space = {"method.lr": {"log_uniform": [1e-5, 3e-3]}, "method.layers": [1, 2, 4]}

    def _tune(self, images: Tensor, targets: Tensor) -> Tuned:
        """One example of each class that has several finds the steps. Then all of them train."""
        steps, shots = self.settings.steps, targets.sum(0)
        held = ((targets.cumsum(0) == shots) * targets * (shots > 1)).any(1)
        if self.settings.patience and held.any():
            losses: list[float] = []
            for tuned in self._path(images[~held], targets[~held], steps):
                losses.append(
                    float(F.cross_entropy(self._logits(*tuned, images[held]), targets[held]))
                )
                if len(losses) > (steps := losses.index(min(losses))) + self.settings.patience:
                    break
        return list(self._path(images, targets, steps))[-1]

    def _path(self, images: Tensor, targets: Tensor, steps: int) -> Iterator[Tuned]:
        """The start, and then the same tensors after each step."""
        weights = self._start()
        head = F.normalize(targets.T @ self._features(weights, images), dim=-1)
        optimizer = Adam(list(weights.values()), self.settings.lr)
        of_head = Adam([head], self.settings.head_lr)

        def loss(at: Weights) -> Tensor:
            own = {name: at[name] for name in weights}
            return F.cross_entropy(self._logits(own, at[""], self._changed(images)), targets)

        yield Tuned(weights, head)
        for _ in range(steps):
            *slopes, head_slope = gradients(weights | {"": head}, loss, through=False)
            optimizer.step(slopes)
            of_head.step([head_slope])
            yield Tuned(weights, head)


class PMFSettings(_Settings):
    name: str = "pmf"


class PMF(_Tuning):
    """P>M>F: pre-train, meta-train cosine prototypes, fine-tune on each task (Hu et al., 2022)."""

    Settings = PMFSettings
    training_settings = ("scale",)
    sweep_space = Method.sweep_space | {
        "train.lr": {"log_uniform": [1e-5, 1e-3]},
        "method.lr": [0, 1e-5, 1e-4, 1e-3],
    }

    def __init__(self, backbone: Backbone, settings: PMFSettings, ways: int) -> None:
        super().__init__(backbone, settings, ways)
        self.scale = nn.Parameter(torch.tensor(float(settings.scale)))

    def _tune(self, images: Tensor, targets: Tensor) -> Tuned:
        """Changed copies of the support set stand for its queries."""
        weights = self._start()
        optimizer = Adam(list(weights.values()), self.settings.lr)

        def loss(at: Weights) -> Tensor:
            both = self._features(at, torch.cat([images, self._changed(images)]))
            given, asked = both.chunk(2)
            return F.cross_entropy(self.scale * cosines(asked, targets.T @ given), targets)

        for _ in range(self.settings.steps if self.settings.lr else 0):
            optimizer.step(gradients(weights, loss, through=False))
        return Tuned(weights, targets.T @ self._features(weights, images))
