"""The terms that pre-training can add to cross-entropy. Each takes one batch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..randomness import seeded
from ..solvers import cosines

_CONTRAST_TEMPERATURE = 0.2


def mixed(
    images: Tensor, targets: Tensor, mixup: float, cutmix: float, seed: int
) -> tuple[Tensor, Tensor]:
    """MixUp or CutMix of `images` [image, ...] and their `targets` [image, class]."""
    if not (mixup or cutmix):
        return images, targets
    from torchvision.transforms import v2

    kinds = ((v2.MixUp, mixup), (v2.CutMix, cutmix))
    mix = v2.RandomChoice([kind(alpha=float(alpha)) for kind, alpha in kinds if alpha])
    with seeded(seed, torch.device("cpu")):
        return mix(images, targets)


def turned(images: Tensor) -> tuple[Tensor, Tensor]:
    """Each image by a number of quarter turns, and those numbers (Gidaris et al., 2018)."""
    turns = torch.arange(len(images), device=images.device) * 4 // len(images)
    # The batch is in random order, so turning it by position gives nothing away.
    bounds = [math.ceil(turn * len(images) / 4) for turn in range(1, 4)]
    parts = enumerate(images.tensor_split(bounds))
    return torch.cat([part.rot90(turn, (2, 3)) for turn, part in parts]), turns


def contrast(first: Tensor, second: Tensor) -> Tensor:
    """SimCLR's loss: each of two views [image, width] is to pick the other from all the rest."""
    both = torch.cat([first, second])
    scores = (cosines(both, both) / _CONTRAST_TEMPERATURE).fill_diagonal_(-torch.inf)
    return F.cross_entropy(scores, torch.arange(len(both), device=both.device).roll(len(first)))


def distillation(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """From logits [image, class]. The square keeps the gradient's size as the temperature rises."""
    ours, theirs = ((logits / temperature).log_softmax(-1) for logits in (student, teacher))
    return temperature**2 * F.kl_div(ours, theirs, reduction="batchmean", log_target=True)


def reversed_gradient(features: Tensor, progress: float, most: float) -> Tensor:
    """`features`, with a gradient that is negated and rises to `most` (Ganin et al., 2016)."""
    factor = most * (2 / (1 + math.exp(-10 * progress)) - 1)
    return features.detach() - factor * (features - features.detach())
