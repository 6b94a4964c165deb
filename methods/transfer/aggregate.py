"""Selecting from Universal Representations (Dvornik, Schmid and Mairal, 2020)."""

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from ...data_prep.errors import UserError
from ...tasks.episodes import Support
from ..backbones.backbone import Backbone
from ..method import Method, MethodSettings, cross_entropy
from ..solvers import cosines

NEEDS_SEVERAL = "aggregate weighs several sets of features. Set backbone.others or features.layers."


class AggregateSettings(MethodSettings):
    name: str = "aggregate"
    steps: PositiveInt = 40
    lr: PositiveFloat = 100
    """Of Adadelta."""
    scale: PositiveFloat = 10


class Aggregate(Method):
    """Weighs several backbones or layers on the support set, and takes the nearest centroid."""

    Settings = AggregateSettings
    family = "transfer"
    needs_frozen_backbone = True
    differentiable = False
    sweep_space = {"method.lr": {"log_uniform": [1, 100]}}

    def __init__(self, backbone: Backbone, settings: AggregateSettings, ways: int) -> None:
        super().__init__(backbone, settings, ways)
        if len(backbone.parts) < 2:
            raise UserError(NEEDS_SEVERAL)

    def adapt(self, support: Support) -> tuple[Tensor, Tensor]:
        """Each feature's weight [task, 1, width], and the weighted prototypes."""
        features = self._units(support.inputs.detach())
        prototypes, parts = support.class_means(features), self.backbone.parts
        # The loss needs only each piece's products, however wide the pieces are.
        pieces = zip(features.split(parts, -1), prototypes.split(parts, -1), strict=True)
        products = torch.stack([examples @ means.mT for examples, means in pieces], dim=-1)
        lengths = torch.stack([m.square().sum(-1) for m in prototypes.split(parts, -1)], dim=-1)
        scores = features.new_zeros(len(features), 1, len(parts), requires_grad=True)
        optimizer = torch.optim.Adadelta([scores], self.settings.lr)
        for _ in range(self.settings.steps):
            with torch.enable_grad():
                squares = scores.sigmoid().square()
                norms = (squares.sum(-1) * (lengths * squares).sum(-1)).rsqrt()[:, None]
                logits = (products * squares[:, None]).sum(-1) * norms
                (scores.grad,) = torch.autograd.grad(
                    cross_entropy(logits, support.labels).sum(), scores
                )
            optimizer.step()
        weights = self.backbone.by_feature(scores.detach().sigmoid())
        return weights, prototypes * weights

    def predict(self, state: tuple[Tensor, Tensor], query: Tensor) -> Tensor:
        return self.settings.scale * cosines(self._units(query) * state[0], state[1])

    def _units(self, features: Tensor) -> Tensor:
        pieces = features.split(self.backbone.parts, dim=-1)
        return torch.cat([F.normalize(piece, dim=-1) for piece in pieces], dim=-1)
