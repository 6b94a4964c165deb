"""The dual TriNet (Chen, Fu, Zhang, Jiang, Xue and Sigal, 2019)."""

from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...tasks.episodes import PADDING, Support
from ..randomness import TaskNoise
from ..solvers import squared_distances
from .base import Base, Shapes
from .generators import Generator, pairs


class DualTriNet(Generator):
    """Encodes an example's layers to its class's vector, varies that, and decodes the layers."""

    defaults = {
        "samples": 16,
        "noise": 0.15,
        "neighbours": 4,
        "hidden": 256,
        "steps": 1000,
        "lr": 1e-3,
    }
    needs_semantics = True
    vocabulary: Tensor

    def build(self, shapes: Shapes) -> None:
        hidden, self._parts = self.settings.hidden, shapes.parts
        own, *earlier = shapes.parts
        stages = [*earlier, own]
        self.merges = nn.ModuleList(
            nn.Linear(width + hidden if n else width, hidden) for n, width in enumerate(stages)
        )
        self.to_meaning = nn.Linear(hidden, shapes.semantic_width)
        self.splits = nn.ModuleList(
            nn.Linear(hidden if number else shapes.semantic_width, hidden)
            for number in range(len(stages))
        )
        self.outputs = nn.ModuleList(nn.Linear(hidden, width) for width in reversed(stages))
        self.register_buffer("vocabulary", torch.zeros(shapes.classes, shapes.semantic_width))

    def encode(self, features: Tensor) -> Tensor:
        own, *earlier = features.split(self._parts, dim=-1)
        merged = features[..., :0]
        for merge, stage in zip(self.merges, [*earlier, own], strict=True):
            merged = F.leaky_relu(merge(torch.cat([merged, stage], dim=-1)), 0.2)
        return self.to_meaning(merged)

    def decode(self, meaning: Tensor) -> Tensor:
        stages, hidden = [], meaning
        for split, output in zip(self.splits, self.outputs, strict=True):
            stages.append(output(hidden := F.leaky_relu(split(hidden), 0.2)))
        own, *later_first = stages
        return torch.cat([own, *reversed(later_first)], dim=-1)

    def fit(self, base: Base) -> None:
        assert base.semantics is not None
        centred = base.semantics - base.semantics.mean(0)
        self.vocabulary.copy_(centred / centred.square().mean().sqrt().clamp(min=1e-12))
        super().fit(base)

    def losses(self, base: Base) -> Iterator[tuple[Tensor, nn.Module]]:
        features, _, owners = pairs(base)
        meaning = self.encode(features)
        rebuilt = F.mse_loss(self.decode(meaning), features)
        yield rebuilt + F.mse_loss(meaning, self.vocabulary[owners]), self

    def generate(self, support: Support, noise: TaskNoise) -> Tensor:
        """The first half have Gaussian noise, and the rest are near words of the vocabulary."""
        given, meanings, labels = self.settings, self.encode(support.inputs), support.labels
        foreign = (labels[..., None] != labels[:, None]) & (labels[:, None] != PADDING)
        gaps = squared_distances(meanings, meanings).masked_fill(~foreign, torch.inf)
        gaps = gaps.amin(-1, keepdim=True).clamp(min=0).sqrt()
        each = replace(support, inputs=torch.cat([meanings, gaps], dim=-1)).in_turn(given.samples)
        own, size = each[..., :-1], given.noise * each[..., -1:] / meanings.shape[-1] ** 0.5
        noisy = own + size * noise.normal(own)

        count = min(given.neighbours, len(self.vocabulary))
        nearest = squared_distances(own, self.vocabulary).topk(count, largest=False).indices
        rank = (noise.uniform(size) * count).long().clamp(max=count - 1)
        words, half = self.vocabulary[nearest.gather(-1, rank)[..., 0]], (given.samples + 1) // 2
        return self.decode(torch.cat([noisy[:, :, :half], words[:, :, half:]], dim=2))
