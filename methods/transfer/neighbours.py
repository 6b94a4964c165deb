"""Classifiers that only measure distances to the support set."""

import math

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from ...tasks.episodes import Support
from ..method import Method, MethodSettings
from ..metric.protonet import ProtoNet, ProtoNetSettings
from ..solvers import squared_distances


class SimpleShotSettings(ProtoNetSettings):
    name: str = "simpleshot"
    scale: PositiveFloat | None = 10


class SimpleShot(ProtoNet):
    """Nearest centroid on centred unit features (Wang, Chao, Weinberger, van der Maaten, 2019)."""

    Settings = SimpleShotSettings
    family = "transfer"
    needs_frozen_backbone = True
    default_transforms = ("centre", "l2")
    sweep_space = {"features.transforms": [None, ["l2"], ["power", "centre", "l2"]]}


class KNNSettings(MethodSettings):
    name: str = "knn"
    neighbours: PositiveInt = 5


class KNN(Method):
    """The nearest support examples vote. Of classes that tie, the one with the nearest wins."""

    Settings = KNNSettings
    family = "transfer"
    needs_frozen_backbone = True
    differentiable = False
    default_transforms = ("l2",)
    sweep_space = {"method.neighbours": [1, 3, 5, 9]}

    def adapt(self, support: Support) -> Support:
        return support

    def predict(self, state: Support, query: Tensor) -> Tensor:
        distances = squared_distances(query, state.inputs).masked_fill(
            ~state.mask[:, None], math.inf
        )
        count = min(self.settings.neighbours, distances.shape[-1])
        nearest = distances.topk(count, largest=False).indices
        members = state.members.mT.to(query)[:, None].take_along_dim(nearest[..., None], 2)
        # Together these bonuses are less than one vote.
        bonuses = 0.25 * 0.5 ** torch.arange(count, device=query.device).to(query)
        return ((members * (1 + bonuses[:, None])).sum(2) + 0.5).log()
