"""Semantic modulation: class vectors scale and shift support features into synthetic ones."""

from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from ...tasks.episodes import Episodes, Support
from ..layers import mlp
from ..method import Method, Outcome, cross_entropy
from ..metric.protonet import ProtoNet, ProtoNetSettings
from ..randomness import TaskNoise
from ..solvers import cosines

_HIDDEN, _JUDGE_HIDDEN = 256, 16
_CONTRAST_SCALE = 10
_SCRAMBLE = 1000
Ablation = Literal["full", "no-synthesis", "no-alignment", "no-weighting", "random-vectors"]


class ModulationSettings(ProtoNetSettings):
    name: str = "semantic-modulation"
    ablation: Ablation = "full"
    samples: int = Field(8, ge=1, le=1000)
    """For each class."""
    noise: NonNegativeFloat = 0.02
    """The deviation of what is added to a unit class vector, for each sample."""
    prototype: Literal["weighted", "mean", "median"] = "weighted"
    threshold: float = Field(-1, ge=-1, le=1)
    """Samples whose cosine with their class's mean is below this are dropped."""
    contrast_weight: NonNegativeFloat = 0.1
    train_vectors: bool = False
    """Learn a correction to each training class's vector."""
    warmup: float = Field(0.1, ge=0, lt=1)
    """The fraction of training that goes by without synthesis."""
    rate_factor: PositiveFloat = 0.1
    """The semantic weights learn at this multiple of train.lr."""
    clip_norm: PositiveFloat = 1
    """Of their gradient alone."""
    at_test: bool = False
    """Also synthesise in validation and testing, which takes those classes' semantics."""


class Synthesis(NamedTuple):
    features: Tensor
    """[task, way, sample, width]"""
    weights: Tensor
    """[task, way, sample, 1]"""


class _Modulator(nn.Module):
    def __init__(self, meaning: int, width: int, classes: int, given: ModulationSettings) -> None:
        super().__init__()
        self.rate_factor, self.own_clip_norm = given.rate_factor, given.clip_norm
        self.aligns = given.ablation != "no-alignment"
        if self.aligns:
            self.alignment = nn.Sequential(mlp(meaning, _HIDDEN, width), nn.LayerNorm(width))
            self.scale = nn.Parameter(torch.ones(()))
        self.film = nn.Linear(width if self.aligns else meaning, 2 * width)
        self.judge = mlp(1, _JUDGE_HIDDEN, 1)
        # So samples start as copies, and their weights at a half.
        for weight in (*self.film.parameters(), *self.judge[-1].parameters()):
            nn.init.zeros_(weight)
        if given.train_vectors:
            self.corrections = nn.Parameter(torch.zeros(classes, meaning))

    def aligned(self, vectors: Tensor) -> Tensor:
        return self.scale * self.alignment(vectors) if self.aligns else vectors


class SemanticModulation(ProtoNet):
    """Prototypes of real features, and of synthetic ones that class vectors modulate them into."""

    Settings = ModulationSettings
    family = "semantic"
    needs_semantics = True
    training_settings = ("contrast_weight", "train_vectors", "warmup", "rate_factor", "clip_norm")
    sweep_space = Method.sweep_space | {
        "method.samples": {"integer": [5, 10]},
        "method.noise": {"uniform": [0.01, 0.05]},
        "method.contrast_weight": [0, 0.1, 1],
    }
    settings: ModulationSettings

    @classmethod
    def uses_names(cls, settings: Any) -> bool:
        return settings.at_test and settings.ablation != "no-synthesis"

    def expect_classes(self, count: int) -> None:
        self._classes = count

    def expect_semantics(self, width: int) -> None:
        self.modulator = _Modulator(width, self.backbone.width, self._classes, self.settings)

    @property
    def synthetic_examples(self) -> int:
        return self.settings.samples * self.uses_names(self.settings)

    @property
    def _active(self) -> bool:
        given = self.settings
        due = self.progress >= given.warmup if self.training else given.at_test
        return due and given.ablation != "no-synthesis"

    def adapt(self, support: Support) -> Tensor:
        if not self._active:
            return super().adapt(support)
        made, (grouped, real) = self._synthesis(support), support.by_class(support.inputs)
        features = self._placed(torch.cat([grouped, made.features], dim=2))
        weights = torch.cat([real[..., None].to(features), made.weights], dim=2)
        if self.settings.prototype == "median":
            return self._placed(features.where(weights > 0, torch.nan).nanquantile(0.5, dim=2))
        return self._placed((features * weights).sum(2) / weights.sum(2))

    def loss(self, episodes: Episodes) -> Outcome:
        """It adds the contrastive term: each query is to pick its class's aligned vector."""
        loss, logits = super().loss(episodes)
        if self._active and self.modulator.aligns:
            aligned = self.modulator.aligned(self._vectors(episodes.support))
            scores = _CONTRAST_SCALE * cosines(episodes.query, aligned)
            loss = loss + self.settings.contrast_weight * cross_entropy(scores, episodes.answers)
        return Outcome(loss, logits)

    def synthesised(self, support: Support) -> tuple[Tensor, Tensor] | None:
        if support.semantics is None or self.settings.ablation == "no-synthesis":
            return None
        return support.inputs, self._synthesis(support).features

    def _vectors(self, support: Support) -> Tensor:
        vectors = F.normalize(support.meanings, dim=-1)
        if self.settings.ablation == "random-vectors":
            # Each class keeps one vector, but near classes no longer have near ones.
            mixer = torch.randn(2 * vectors.shape[-1:], generator=torch.Generator().manual_seed(0))
            vectors = F.normalize((_SCRAMBLE * vectors @ mixer.to(vectors)).sin(), dim=-1)
        if self.settings.train_vectors and self.training:
            vectors = vectors + self.modulator.corrections[support.classes]
        return vectors

    def _synthesis(self, support: Support) -> Synthesis:
        given, modulator = self.settings, self.modulator
        vectors = self._vectors(support)[:, :, None].expand(-1, -1, given.samples, -1)
        noisy = vectors + given.noise * TaskNoise(support.seeds).normal(vectors)
        scale, shift = modulator.film(modulator.aligned(noisy)).chunk(2, dim=-1)
        features = (1 + scale) * support.in_turn(given.samples) + shift
        similarity = cosines(features, support.class_means(support.inputs)[:, :, None])
        weights = (similarity >= given.threshold).to(features)
        if given.prototype == "weighted" and given.ablation != "no-weighting":
            weights = weights * modulator.judge(similarity).sigmoid()
        return Synthesis(features, weights)
