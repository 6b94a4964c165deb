"""Relation Network (Sung et al., 2018)."""

from math import ceil

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from ...tasks.episodes import Episodes, Support
from ..backbones.backbone import Backbone
from ..method import Method, MethodSettings, Outcome

_GROUPS = 4


class RelationSettings(MethodSettings):
    name: str = "relation"
    filters: PositiveInt = 64
    hidden: PositiveInt = 8


class Relation(Method):
    """A small network scores a class's feature map beside a query's."""

    Settings = RelationSettings
    family = "metric"
    needs_maps = True

    def __init__(self, backbone: Backbone, settings: RelationSettings, ways: int) -> None:
        super().__init__(backbone, settings, ways)
        (height, width, channels), filters = backbone.map_shape, settings.filters

        def rest_of_block() -> list[nn.Module]:
            # Batch statistics would make a query's score depend on the other queries.
            norm = nn.GroupNorm(_GROUPS if filters % _GROUPS == 0 else 1, filters)
            return [norm, nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()]

        self.first = nn.Conv2d(2 * channels, filters, 3, padding=1, bias=False)
        self.rest = nn.Sequential(
            *rest_of_block(),
            nn.Conv2d(filters, filters, 3, padding=1, bias=False),
            *rest_of_block(),
            nn.Flatten(),
            nn.Linear(filters * ceil(height / 4) * ceil(width / 4), settings.hidden),
            nn.LeakyReLU(0.1),
            nn.Linear(settings.hidden, 1),
        )

    @classmethod
    def poolings(cls, side: int) -> int:
        return 2

    def adapt(self, support: Support) -> Tensor:
        return self._half(support.class_means(support.inputs), 0)

    def predict(self, state: Tensor, query: Tensor) -> Tensor:
        """The relation scores before their sigmoid."""
        pairs = self._half(query, 1)[:, :, None] + state[:, None]
        return self.rest(pairs.flatten(0, 2).permute(0, 3, 1, 2)).view(pairs.shape[:3])

    def loss(self, episodes: Episodes) -> Outcome:
        logits = self.predict(self.adapt(episodes.support), episodes.query)
        wanted = F.one_hot(episodes.answers, episodes.support.ways)
        return Outcome((torch.sigmoid(logits) - wanted).square().mean((1, 2)), logits)

    def _half(self, features: Tensor, half: int) -> Tensor:
        """The first layer is linear in each half of a pair, so it need not see every pair."""
        maps = features.reshape(-1, *self.backbone.map_shape).permute(0, 3, 1, 2)
        found = F.conv2d(maps, self.first.weight.chunk(2, dim=1)[half], padding=1)
        return found.permute(0, 2, 3, 1).unflatten(0, features.shape[:2])
