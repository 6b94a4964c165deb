"""What the support augmenters share, and the three that need no network."""

from typing import Any, ClassVar

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from ...data_prep.schema import Schema
from ...tasks.episodes import Support
from ..randomness import TaskNoise
from ..solvers import squared_distances
from .base import Base, Shapes


class AugmenterSettings(Schema):
    """An augmenter takes the keys that it has `defaults` for, and refuses the others."""

    name: str | None = None
    samples: int | None = Field(None, ge=1, le=10_000)
    """For each class."""
    noise: NonNegativeFloat | None = None
    neighbours: PositiveInt | None = None
    spread: NonNegativeFloat | None = None
    latents: int | None = Field(None, ge=1, le=4096)
    hidden: int | None = Field(None, ge=1, le=16_384)
    steps: int | None = Field(None, ge=1, le=1_000_000)
    lr: PositiveFloat | None = None


class Augmenter(nn.Module):
    """Makes up more support features for each class."""

    defaults: ClassVar[dict[str, Any]]
    fitted: ClassVar[bool] = True
    """Whether it is fitted to the training classes' features."""
    needs_semantics: ClassVar[bool] = False
    """Of the training classes alone."""

    def __init__(self, shapes: Shapes, settings: AugmenterSettings) -> None:
        super().__init__()
        given = settings.model_dump(exclude_none=True)
        self.settings: Any = AugmenterSettings(**self.defaults | given)

    def fit(self, base: Base) -> None:
        """It may draw from torch's generator, which is seeded."""

    def forward(self, support: Support, noise: TaskNoise) -> Tensor:
        """[task, way, sample, width]"""
        raise NotImplementedError


def jittered(features: Tensor, share: float, noise: TaskNoise) -> Tensor:
    """With Gaussian noise that is `share` as long as each vector."""
    size = features.square().mean(-1, keepdim=True).sqrt()
    return features.addcmul(noise.normal(features), size, value=share)


def interpolated(
    support: Support, samples: int, neighbours: int, jitter: float, noise: TaskNoise
) -> Tensor:
    """SMOTE (Chawla et al., 2002). A class of one example has no line, so it gets noise."""
    (grouped, real), starts = support.by_class(support.inputs), support.in_turn(samples)
    shots = real.sum(-1)[..., None, None]
    distances = squared_distances(starts, grouped).masked_fill(~real[:, :, None], torch.inf)
    which, share = noise.uniform(starts.new_empty(*starts.shape[:3], 2)).split(1, dim=-1)
    # The nearest is the example itself.
    rank = (1 + which * (shots - 1).clamp(max=neighbours)).long().minimum(shots - 1)
    ends = grouped.take_along_dim(distances.argsort(-1).gather(-1, rank), 2)
    return starts.lerp(ends, share).where(shots > 1, jittered(starts, jitter, noise))


class GaussianNoise(Augmenter):
    defaults = {"samples": 10, "noise": 0.3}
    fitted = False

    def forward(self, support: Support, noise: TaskNoise) -> Tensor:
        return jittered(support.in_turn(self.settings.samples), self.settings.noise, noise)


class SMOTE(Augmenter):
    defaults = {"samples": 10, "neighbours": 5, "noise": 0.3}
    fitted = False

    def forward(self, support: Support, noise: TaskNoise) -> Tensor:
        given = self.settings
        return interpolated(support, given.samples, given.neighbours, given.noise, noise)


class DistributionCalibration(Augmenter):
    """Borrows the spread of the nearest training classes (Yang, Liu and Xu, 2021)."""

    defaults = {"samples": 100, "neighbours": 2, "spread": 0.21}
    means: Tensor
    roots: Tensor
    """[class, row, width]: R such that R'R is the class's covariance."""

    def __init__(self, shapes: Shapes, settings: AugmenterSettings) -> None:
        super().__init__(shapes, settings)
        rows = min(shapes.examples, shapes.width)
        self.register_buffer("means", torch.zeros(shapes.classes, shapes.width))
        self.register_buffer("roots", torch.zeros(shapes.classes, rows, shapes.width))

    def fit(self, base: Base) -> None:
        self.means.copy_(base.features.mean(1))
        deviations = (base.features - self.means[:, None]) / (base.features.shape[1] - 1) ** 0.5
        self.roots.copy_(torch.linalg.qr(deviations, mode="r").R)

    def forward(self, support: Support, noise: TaskNoise) -> Tensor:
        given, anchors = self.settings, support.in_turn(self.settings.samples)
        count = min(given.neighbours, len(self.means))
        nearest = squared_distances(anchors, self.means).topk(count, largest=False).indices
        samples = (anchors + self.means[nearest].sum(-2)) / (count + 1)
        # A draw from each neighbour's covariance adds up to one from their mean.
        draws = noise.normal(anchors.new_empty(*nearest.shape, self.roots.shape[1]))
        for rank in range(count):
            for one in (chosen := nearest[..., rank]).unique():
                mine = chosen == one
                samples[mine] += draws[..., rank, :][mine] @ self.roots[one] / count**0.5
        # The paper's code adds `spread` to every entry of the covariance: one draw for all.
        return samples + given.spread**0.5 * noise.normal(anchors[..., :1])
