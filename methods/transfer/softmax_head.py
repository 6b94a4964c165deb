"""The solver that all fitted heads share. It takes many tasks at once, and no autograd."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...tasks.episodes import Support

_CHECK_EVERY = 10


class Problem(NamedTuple):
    """Support sets, in the coordinates of their own span if that is narrower than the features.

    A head that starts in the span never leaves it, so a step's cost does not grow with the width.
    """

    rows: Tensor
    """[task, example, coordinate]. Padding is zero."""
    shares: Tensor
    """[task, 1, example]: each example's weight in the mean loss."""
    targets: Tensor
    """[task, way, example]: one-hot, times the shares."""
    basis: Tensor | None
    """[task, width, coordinate]"""

    @classmethod
    def of(cls, support: Support, features: Tensor) -> "Problem":
        real = support.mask.to(features)
        rows, basis = features * real[..., None], None
        if rows.shape[1] < rows.shape[2]:
            basis, columns = torch.linalg.qr(rows.mT)
            rows = columns.mT.contiguous()
        shares = (real / real.sum(1, keepdim=True))[:, None]
        return cls(rows, shares, support.members * shares, basis)

    def errors(self, logits: Tensor) -> Tensor:
        """The mean cross-entropy's slope in `logits` [task, way, example]."""
        return logits.softmax(1).mul_(self.shares).sub_(self.targets)

    def widened(self, weights: Tensor) -> Tensor:
        """[task, way, coordinate] -> [task, way, width]."""
        return weights if self.basis is None else weights @ self.basis.mT


def minimise(
    slope: Callable[[Tensor], Tensor],
    start: Tensor,
    steps: int,
    rate: float,
    momentum: float = 0.9,
    tolerance: float = 0,
) -> Tensor:
    """Nesterov's descent from `start` [task, way, k], as torch's SGD takes it.

    With a `tolerance`, a task drops its momentum whenever that points uphill, and it stops for
    good once its slope is that short. So its result never depends on the other tasks.
    """
    weights, velocity = start.clone(), torch.zeros_like(start)
    moving = torch.ones_like(start[:, :1, :1])
    for step in range(1, steps + 1):
        gradient = slope(weights)
        if tolerance:
            if step % _CHECK_EVERY == 0:
                moving *= torch.linalg.vector_norm(gradient, dim=(1, 2), keepdim=True) > tolerance
                if not moving.any():
                    break
            velocity *= (gradient.mul_(moving) * velocity).sum((1, 2), keepdim=True) > 0
        torch.add(gradient, velocity, alpha=momentum, out=velocity)
        weights.sub_(gradient.add_(velocity, alpha=momentum), alpha=rate)
    return weights
