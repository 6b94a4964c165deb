"""Maps from features [..., width] to features of the same shape. No example affects another."""

from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import Field, field_validator
from torch import Tensor, nn

from ..backbones.readout import ReadoutSettings
from ..layers import mlp

TransformName = Literal["centre", "l2", "power", "whiten", "adapter", "attention"]
_REDUCTION = 4


class FeatureSettings(ReadoutSettings):
    transforms: list[TransformName] | None = Field(None, max_length=16)
    """In order. Default: what the method asks for."""
    power: float = Field(0.5, gt=0, le=1)
    shrinkage: float = Field(0.5, gt=0, le=1)
    """How far whitening takes the covariance towards a multiple of the identity."""
    examples: int = Field(100, ge=2, le=10_000)
    """The images of each training class that parts are fitted to."""

    @field_validator("layers", "transforms", mode="before")
    @classmethod
    def _listed(cls, given: object) -> object:
        if isinstance(given, str):
            return given.casefold().replace("center", "centre").replace(",", " ").split()
        return [given] if isinstance(given, int) else given


class Transform(nn.Module):
    fitted: ClassVar[bool] = False
    """Whether it is fitted to the training classes' features."""
    learnt: ClassVar[bool] = False
    """Whether it has weights that meta-training learns."""

    def __init__(self, width: int, settings: FeatureSettings) -> None:
        super().__init__()
        self.settings = settings

    def fit(self, features: Tensor) -> None:
        """`features` [example, width]."""


class L2(Transform):
    def forward(self, features: Tensor) -> Tensor:
        return F.normalize(features, dim=-1)


class Power(Transform):
    def forward(self, features: Tensor) -> Tensor:
        # The sign is kept for features such as a ViT's, and the offset bounds the slope at zero.
        return features.sign() * (features.abs() + 1e-6) ** self.settings.power


class Centre(Transform):
    fitted = True
    mean: Tensor

    def __init__(self, width: int, settings: FeatureSettings) -> None:
        super().__init__(width, settings)
        self.register_buffer("mean", torch.zeros(width))

    def fit(self, features: Tensor) -> None:
        self.mean.copy_(features.mean(0))

    def forward(self, features: Tensor) -> Tensor:
        return features - self.mean


class Whiten(Centre):
    """ZCA, scaled so that a feature vector's squared length is at most 1 on average."""

    matrix: Tensor

    def __init__(self, width: int, settings: FeatureSettings) -> None:
        super().__init__(width, settings)
        self.register_buffer("matrix", torch.eye(width))

    def fit(self, features: Tensor) -> None:
        super().fit(features)
        variances, axes = torch.linalg.eigh(features.T.cov(correction=0).double())
        shrunk = variances.lerp(variances.mean(), self.settings.shrinkage).clamp(min=1e-20)
        self.matrix.copy_(axes * (len(shrunk) * shrunk).rsqrt() @ axes.T)

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features) @ self.matrix


class Adapter(Transform):
    """A linear map that starts as the identity, and decays towards it."""

    learnt = True

    def __init__(self, width: int, settings: FeatureSettings) -> None:
        super().__init__(width, settings)
        self.change = nn.Parameter(torch.zeros(width, width))

    def forward(self, features: Tensor) -> Tensor:
        return features + F.linear(features, self.change)


class Attention(Transform):
    """Each example gates its own channels, as in squeeze-and-excitation. The gates start at 1."""

    learnt = True

    def __init__(self, width: int, settings: FeatureSettings) -> None:
        super().__init__(width, settings)
        self.gates = mlp(width, max(1, width // _REDUCTION), width)
        for weight in self.gates[-1].parameters():
            nn.init.zeros_(weight)

    def forward(self, features: Tensor) -> Tensor:
        return features * 2 * self.gates(features).sigmoid()


TRANSFORMS: dict[str, type[Transform]] = {
    kind.__name__.lower(): kind for kind in (Centre, L2, Power, Whiten, Adapter, Attention)
}
