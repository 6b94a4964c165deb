"""The small network and the generated tasks that the contract tries a method on."""

from functools import cache

import torch
from torch import Tensor, nn

from ..tasks.episodes import Episodes, Support
from .backbones.backbone import Backbone, Preprocessing
from .parts.base import Base
from .randomness import seeded

WAYS, SHOTS, QUERIES, SIDE = 3, 2, 4, 6
EASY = 0.8
TRAINING_CLASSES, EXAMPLES = 300, 4
CPU = torch.device("cpu")


class _Network(nn.Sequential):
    def forward_features(self, images: Tensor) -> Tensor:
        return self(images).view(len(images), -1, 3, 3)

    def forward_intermediates(self, images: Tensor, norm: bool) -> tuple[Tensor, list[Tensor]]:
        return self(images), [images.flatten(1)[..., None, None]]

    def forward_head(self, features: Tensor) -> Tensor:
        return features

    token_width = 72

    def prompted(self, tokens: Tensor, context: Tensor) -> Tensor:
        """In place of CLIP's text tower."""
        return tokens + context.mean(0)


def toy_backbone() -> Backbone:
    """Small, but with the layers that cause leaks: batch normalisation and dropout."""
    network = _Network(
        nn.Conv2d(1, 8, 4), nn.BatchNorm2d(8), nn.Tanh(), nn.Dropout(0.05), nn.Flatten()
    )
    inputs = Preprocessing(size=SIDE, resize="", input_size=SIDE, mean=[0.5], std=[0.5])
    return Backbone(network, inputs)


def toy_episodes(seed: int, count: int = 3, signal: float = 0.2) -> Episodes:
    """Each class is a random pattern, and each image is that pattern mixed with noise."""
    generator = torch.Generator().manual_seed(seed)
    bank, meanings = _classes(training=seed > 0)
    classes = torch.randperm(len(bank), generator=generator)[: count * WAYS].view(count, WAYS)
    patterns = bank[classes]

    def draw(each: int) -> tuple[Tensor, Tensor]:
        labels = torch.arange(WAYS).repeat_interleave(each)
        noise = torch.rand(patterns[:, labels].shape, generator=generator).double()
        return noise.lerp(patterns[:, labels], signal), labels.expand(count, -1)

    seeds = tuple(range(seed * count, (seed + 1) * count))
    support, query = draw(SHOTS), draw(QUERIES)
    about = draw(SHOTS)[0], classes, meanings[classes]
    return Episodes(Support(*support, WAYS, seeds, True, *about), *query)


@cache
@torch.no_grad()
def _classes(training: bool) -> tuple[Tensor, Tensor]:
    """Their patterns, and as their semantics what the first backbone makes of those."""
    shape = (TRAINING_CLASSES, 1, SIDE, SIDE)
    bank = (
        torch.rand(shape, generator=torch.Generator().manual_seed(int(training))).round().double()
    )
    with seeded(0, CPU):
        return bank, toy_backbone().double().eval()(bank)


@torch.no_grad()
def toy_base(backbone: Backbone) -> Base:
    bank, meanings = _classes(training=True)
    noise = torch.rand(len(bank), EXAMPLES, *bank.shape[1:], dtype=bank.dtype)
    features = backbone(noise.lerp(bank[:, None], EASY).flatten(0, 1))
    return Base(features.unflatten(0, noise.shape[:2]), meanings)
