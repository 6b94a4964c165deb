"""Memory Matching Networks (Cai, Pan, Yao, Yan and Mei, 2018)."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from ...tasks.episodes import PADDING, Support
from ..backbones.backbone import Backbone
from ..layers import both_ways
from ..method import Method, MethodSettings


class MemoryMatchingSettings(MethodSettings):
    name: str = "memory-matching"
    key_width: PositiveInt = 512
    hidden: PositiveInt = 512


class MemoryMatching(Method):
    """Writes the support set to a memory, from which it predicts the queries' last layer."""

    Settings = MemoryMatchingSettings
    family = "memory"

    def __init__(self, backbone: Backbone, settings: MemoryMatchingSettings, ways: int) -> None:
        super().__init__(backbone, settings, ways)
        width, keys = backbone.width, settings.key_width
        self.to_key, self.from_key = nn.Linear(width, keys, False), nn.Linear(keys, width, False)
        self.context = nn.LSTM(keys, settings.hidden, batch_first=True, bidirectional=True)
        self.to_gains = nn.Linear(settings.hidden, width)
        # The predicted layer is `after` diag(gains) `before`, and starts near the identity.
        self.before, self.after = (nn.Linear(width, width) for _ in range(2))
        for layer in (self.before, self.after):
            nn.init.eye_(layer.weight)
        nn.init.ones_(self.to_gains.bias)

    def adapt(self, support: Support) -> tuple[Support, Tensor]:
        """The examples with what they read from the memory, and the gains [task, 1, width]."""
        keys = self.to_key(support.inputs)
        memory, used = write(F.normalize(keys, dim=-1), support.labels)
        attention = (keys @ memory.mT).masked_fill(~used[:, None], -torch.inf).softmax(-1)
        examples = support.inputs + self.from_key(attention @ memory)
        gains = self.to_gains(both_ways(self.context, memory, used)[1])
        return replace(support, inputs=examples), gains[:, None]

    def predict(self, state: tuple[Support, Tensor], query: Tensor) -> Tensor:
        support, gains = state
        products = self.after(gains * self.before(query)) @ support.inputs.mT
        return support.class_logsumexp(products / self.backbone.width**0.5)


def write(keys: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The memory [task, slot, key width] of unit `keys`, and which slots [task, slot] are used.

    A key joins the most similar slot if that has its label. Otherwise it takes a slot of its own.
    """
    memory, used = torch.zeros_like(keys), torch.zeros_like(labels, dtype=torch.bool)
    slots = torch.arange(keys.shape[1], device=keys.device)
    for number, (key, label) in enumerate(zip(keys.split(1, 1), labels.split(1, 1), strict=True)):
        nearest = (key @ memory.mT)[:, 0].masked_fill(~used, -torch.inf).argmax(1, keepdim=True)
        joins = used.gather(1, nearest) & (labels.gather(1, nearest) == label)
        target = (slots == nearest.where(joins, number)) & (label != PADDING)
        merged = F.normalize(target[:, None].to(keys) @ memory + key, dim=-1)
        memory, used = torch.where(target[..., None], merged, memory), used | target
    return memory, used
