"""What the methods share that need no training, and infer all queries' labels at once."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...tasks.episodes import Support
from ..method import Method, MethodSettings


class InferenceSettings(MethodSettings):
    centre: bool = False
    """Subtract the episode's mean feature before scaling to unit length."""


class Points(NamedTuple):
    """A task's support examples, then its queries. Ways come first: softmaxes are quicker so."""

    features: Tensor
    """[task, point, width], of unit length. Padding is zero."""
    members: Tensor
    """[task, way, example], as numbers."""

    @property
    def given(self) -> int:
        return self.members.shape[-1]

    @property
    def queries(self) -> Tensor:
        return self.features[:, self.given :]

    def mixtures(self) -> Tensor:
        """The prototypes, as each point's share in them [task, way, point]."""
        shares = self.members / self.members.sum(-1, keepdim=True)
        return torch.cat([shares, shares.new_zeros(*shares.shape[:2], self.queries.shape[1])], -1)

    def prototypes(self) -> Tensor:
        return self.mixtures()[..., : self.given] @ self.features[:, : self.given]


class Inference(Method):
    family = "transductive"
    needs_frozen_backbone = True
    differentiable = False

    @classmethod
    def is_transductive(cls, settings: Any) -> bool:
        return True

    def adapt(self, support: Support) -> Support:
        return support

    @torch.no_grad()
    def predict(self, state: Support, query: Tensor) -> Tensor:
        features = torch.cat([state.inputs, query], dim=1)
        real = torch.cat([state.mask, state.mask.new_ones(query.shape[:2])], dim=1).to(query)
        points = Points(self._placed(features, real, query.shape[1]), state.members.to(query))
        return self.infer(points).mT

    def _placed(self, features: Tensor, real: Tensor, queries: int) -> Tensor:
        """It may overwrite `features`. `real` is [task, point]."""
        if self.settings.centre:
            features -= mean(features, real)
        return unit(features, real)

    def infer(self, points: Points) -> Tensor:
        """The logits [task, way, query]."""
        raise NotImplementedError


def mean(features: Tensor, real: Tensor) -> Tensor:
    """[task, 1, width], over the points where `real` [task, point] is 1."""
    return (real / real.sum(1, keepdim=True))[:, None] @ features


def unit(features: Tensor, real: Tensor) -> Tensor:
    """In place: unit length, or zero where `real` is 0."""
    return features.mul_(
        (real / torch.linalg.vector_norm(features, dim=-1).clamp(min=1e-12))[..., None]
    )


def nearness(mixtures: Tensor, gram: Tensor) -> Tensor:
    """[task, way, point]: minus the squared distance from each mixture of points to each unit one.

    It needs only their products `gram` [task, point, point], however wide the features are.
    """
    products = mixtures @ gram
    return products.mul(2).sub_((products * mixtures).sum(-1, keepdim=True).add_(1))
