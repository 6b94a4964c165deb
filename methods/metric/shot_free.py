"""Shot-Free meta-learning (Ravichandran, Bhotika and Soatto, 2019)."""

from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat
from torch import Tensor, nn
from torch.func import functional_call

from ...tasks.episodes import Episodes, Support
from ..backbones.backbone import Backbone
from ..method import Method, MethodSettings, Outcome, cross_entropy
from ..optimisation.inner_loop import Weights, descend
from ..randomness import TaskNoise
from ..solvers import cosines

_OWN = ("prototypes", "lift", "scale")


class ShotFreeSettings(MethodSettings):
    name: str = "shot-free"
    mode: Literal["mean", "prototypes", "metric", "lifelong"] = "mean"
    """What is fitted to a support set. Each one also fits what the one before it does."""
    inner_steps: int = Field(10, ge=1, le=1000)
    inner_lr: PositiveFloat = 0.01
    lifting: int = Field(2, ge=1, le=16)
    """How many times wider than the features the prototypes are."""
    dropout: float = Field(0.1, ge=0, lt=1)


class ShotFree(Method):
    """Learns a free prototype for every training class, so that one model serves any shots."""

    Settings = ShotFreeSettings
    family = "metric"
    training_settings = ("lifting", "dropout")
    sweep_space = Method.sweep_space | {
        "method.mode": ["mean", "prototypes", "metric"],
    }
    settings: ShotFreeSettings

    def __init__(self, backbone: Backbone, settings: ShotFreeSettings, ways: int) -> None:
        super().__init__(backbone, settings, ways)
        self.adapts_backbone = self.adapts(settings)
        lift = torch.empty(settings.lifting * backbone.width, backbone.width)
        self.lift = nn.Parameter(nn.init.orthogonal_(lift))
        self.scale = nn.Parameter(torch.tensor(2.5))

    @classmethod
    def adapts(cls, settings: ShotFreeSettings) -> bool:
        return settings.mode == "lifelong"

    def expect_classes(self, count: int) -> None:
        self.prototypes = nn.Parameter(F.normalize(torch.randn(count, len(self.lift))))

    def embed(self, episodes: Episodes) -> Episodes:
        return self._embedded(episodes) if self.training else super().embed(episodes)

    def loss(self, episodes: Episodes) -> Outcome:
        """Support and queries are alike here: all are classified by their class's own prototype."""
        support, rate = episodes.support, self.settings.dropout
        examples = torch.cat([support.inputs, episodes.query], dim=1)
        examples = TaskNoise(support.seeds).drop(examples, rate)
        weights = {"prototypes": self.prototypes[support.classes], "lift": self.lift}
        logits = _logits(weights | {"scale": self.scale}, examples)
        labels = torch.cat([support.labels, episodes.answers], dim=1)
        return Outcome(cross_entropy(logits, labels), logits[:, support.labels.shape[1] :])

    def adapt(self, support: Support) -> list[Weights] | Weights:
        """For all tasks, or with `lifelong` for each: the prototypes and what else was fitted."""
        start: Weights = {"lift": self.lift, "scale": self.scale}
        if self.adapts_backbone:
            start |= dict(self.backbone.named_parameters())
        start["prototypes"] = self.lift.new_zeros(1, 0, len(self.lift))
        return self.extend(
            [start] * len(support.seeds) if self.adapts_backbone else start, support, 0
        )

    def extend(
        self, state: list[Weights] | Weights, support: Support, known: int
    ) -> list[Weights] | Weights:
        """It reads only the examples of the new classes, and leaves the known prototypes alone."""
        if isinstance(state, dict):
            return self._add_classes(state, support.newest(known))
        return [
            self._add_classes(one, support.task(n).newest(known)) for n, one in enumerate(state)
        ]

    def predict(self, state: list[Weights] | Weights, query: Tensor) -> Tensor:
        if isinstance(state, dict):
            return _logits(state, query)
        tasks = zip(state, query.split(1), strict=True)
        return torch.cat([_logits(task, self._features(task, images)) for task, images in tasks])

    def _add_classes(self, state: Weights, new: Support) -> Weights:
        settings, tasks = self.settings, len(new.seeds)
        known = state["prototypes"].expand(tasks, -1, -1)
        lifted = F.normalize(self._features(state, new.inputs) @ state["lift"].mT, dim=-1)
        fitted = {"prototypes": new.class_means(lifted)}
        if settings.mode in ("metric", "lifelong"):
            fitted = state | fitted | {"lift": state["lift"].expand(tasks, -1, -1)}
            fitted["scale"] = state["scale"].expand(tasks, 1, 1)
        labels = torch.where(new.mask, new.labels + known.shape[1], new.labels)

        def whole(at: Weights) -> Weights:
            return state | at | {"prototypes": torch.cat([known, at["prototypes"]], dim=1)}

        def loss(at: Weights) -> Tensor:
            return cross_entropy(_logits(whole(at), self._features(at, new.inputs)), labels).sum()

        steps = 0 if settings.mode == "mean" else settings.inner_steps
        return whole(descend(fitted, loss, steps, settings.inner_lr, second_order=False))

    def _features(self, weights: Weights, inputs: Tensor) -> Tensor:
        if not self.adapts_backbone:
            return inputs
        backbone = {name: weight for name, weight in weights.items() if name not in _OWN}
        return functional_call(self.backbone, backbone, inputs[0])[None]


def _logits(weights: Weights, features: Tensor) -> Tensor:
    """Minus the squared distance between points that are both scaled to one length."""
    angles = cosines(features @ weights["lift"].mT, weights["prototypes"])
    return 2 * weights["scale"].square() * (angles - 1)
