"""What the methods share that take gradient steps on the whole network, a task at a time."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim.swa_utils import update_bn

from ...tasks.episodes import Support
from ..backbones.backbone import Backbone
from ..backbones.convnets import Plain
from ..backbones.normalisation import Affine, BatchStatistics, Record, Replay
from ..batching import under_vmap
from ..method import Method, MethodSettings
from ..randomness import seeded
from .inner_loop import Weights


class AdaptingSettings(MethodSettings):
    inner_steps: int = Field(5, ge=1, le=1000)
    test_inner_steps: int | None = Field(None, ge=1, le=1000)
    """The steps in validation and testing. Default: `inner_steps`."""
    statistics: Literal["support", "running", "query"] = "support"
    """What batch normalisation uses for the queries. `query` is the papers', and transductive.

    `running` keeps the statistics of pre-training for the support set too.
    """


class Adapted(NamedTuple):
    weights: Weights
    normalisation: list[Affine]
    seed: int


class Adapting(Method):
    """A backbone and a linear head. A subclass says how they move, in `_descend`."""

    family = "optimisation"
    adapts_backbone = True
    fixed_ways = True

    def __init__(self, backbone: Backbone, settings: Any, ways: int) -> None:
        super().__init__(backbone, settings, ways)
        self.head = nn.Linear(backbone.width, ways)
        # Labels are dealt anew in each task, so a random head is only noise to be unlearnt.
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)
        self._learner = [name for name, _ in self.named_parameters()]
        self.train()

    @classmethod
    def is_transductive(cls, settings: Any) -> bool:
        return settings.statistics == "query"

    def train(self, mode: bool = True) -> "Adapting":
        super().train(mode)
        for layer in self.modules():
            if isinstance(layer, _BatchNorm):
                layer.eval()  # No task may leave a trace in the running statistics.
        return self

    def calibrate(self, batches: Iterable[Tensor]) -> None:
        """Give the backbone running statistics, for whoever uses it without this method."""
        if self.settings.statistics != "running" and not self.backbone.frozen:
            with seeded(0, self.head.weight.device):
                update_bn(batches, self.backbone)
            self.train(self.training)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.backbone(images))

    def adapt(self, support: Support) -> Any:
        """An `Adapted` for each task."""
        adapted = []
        for task, seed in enumerate(support.seeds):
            images, labels = support.examples(task)
            with seeded(seed, images.device):
                adapted.append(Adapted(*self._adapt(images, labels), seed))
        return adapted

    def predict(self, state: Any, query: Tensor) -> Tensor:
        logits = []
        for task, images in zip(state, query, strict=True):
            with seeded(task.seed + 1, images.device):
                logits.append(self._predict(task.weights, task.normalisation, images))
        return torch.stack(logits)

    def _descend(self, images: Tensor, labels: Tensor, steps: int) -> Weights:
        """One task's weights. torch's generator is seeded for the task."""
        raise NotImplementedError

    def _adapt(self, images: Tensor, labels: Tensor) -> tuple[Weights, list[Affine]]:
        steps = self.settings.inner_steps
        if not self.training:
            steps = self.settings.test_inner_steps or steps
        weights = self._descend(images, labels, steps)
        return weights, self._recorded(weights, images)

    def _recorded(self, weights: Weights, images: Tensor) -> list[Affine]:
        record = Record()
        if self.settings.statistics == "support":
            self._logits(weights, images, record)
        return record.layers

    def _named_weights(self) -> Weights:
        """Those of the backbone and the head, without what a subclass adds."""
        return {name: self.get_parameter(name) for name in self._learner}

    def _start(self) -> Weights:
        return {
            # The layout of the maps, or each convolution would copy its filters.
            name: weight.contiguous(memory_format=torch.channels_last)
            if weight.ndim == 4 and not under_vmap()
            else weight
            for name, weight in self._named_weights().items()
            if weight.requires_grad
        }

    def _support_loss(self, weights: Weights, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self._logits(weights, images, BatchStatistics()), labels)

    def _predict(self, weights: Weights, normalisation: list[Affine], images: Tensor) -> Tensor:
        statistics = BatchStatistics() if self.transductive else Replay(normalisation)
        return self._logits(weights, images, statistics)

    def _logits(
        self, weights: Weights, images: Tensor, statistics: AbstractContextManager[Any]
    ) -> Tensor:
        may_tie = not isinstance(self.backbone.network, Plain)  # The search for ties is slow.
        with nullcontext() if self.settings.statistics == "running" else statistics:
            return functional_call(self, weights, images, tie_weights=may_tie)
