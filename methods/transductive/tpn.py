"""Transductive Propagation Network (Liu et al., 2019)."""

from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from ...tasks.episodes import Episodes, Support
from ..backbones.backbone import Backbone
from ..method import Method, MethodSettings, Outcome, cross_entropy
from ..solvers import squared_distances
from .label_propagation import propagate


class TPNSettings(MethodSettings):
    name: str = "tpn"
    neighbours: PositiveInt = 20
    alpha: float = Field(0.99, gt=0, lt=1)
    """How much of a point's labels comes from its neighbours."""


class TPN(Method):
    """Labels spread from the support set over a graph whose length scales are learnt."""

    Settings = TPNSettings
    family = "transductive"
    sweep_space = Method.sweep_space | {"method.alpha": {"uniform": [0.5, 0.99]}}
    settings: TPNSettings

    def __init__(self, backbone: Backbone, settings: TPNSettings, ways: int) -> None:
        super().__init__(backbone, settings, ways)
        self.length_scale = nn.Sequential(nn.Linear(backbone.width, 8), nn.ReLU(), nn.Linear(8, 1))

    @classmethod
    def is_transductive(cls, settings: Any) -> bool:
        return True

    def adapt(self, support: Support) -> Support:
        return support

    def predict(self, state: Support, query: Tensor) -> Tensor:
        return self._scores(state, query)[:, -query.shape[1] :]

    def loss(self, episodes: Episodes) -> Outcome:
        """Over the support set's rows too."""
        logits = self._scores(episodes.support, episodes.query)
        labels = torch.cat([episodes.support.labels, episodes.answers], dim=1)
        return Outcome(cross_entropy(logits, labels), logits[:, -episodes.query.shape[1] :])

    def _scores(self, support: Support, query: Tensor) -> Tensor:
        points = torch.cat([support.inputs, query], dim=1)
        points = points / (F.softplus(self.length_scale(points)) + 1e-3)
        affinity = (squared_distances(points, points) / (-2 * points.shape[-1])).exp()
        return propagate(affinity, support.members, self.settings.neighbours, self.settings.alpha)
