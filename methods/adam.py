"""Adam for the steps within a task."""

from collections.abc import Sequence

import torch
from torch import Tensor


class Adam:
    """Steps in place, for an inner loop. torch's class costs more than a small step does."""

    def __init__(self, weights: list[Tensor], rate: float, momentum: float = 0.9) -> None:
        self._weights, self._rate, self._momentum = weights, rate, momentum
        self._means, self._squares = (list(map(torch.zeros_like, weights)) for _ in range(2))
        self._count = torch.zeros((), dtype=torch.float32, device=weights[0].device)

    def step(self, slopes: Sequence[Tensor]) -> None:
        # The kernel takes a weight and its gradient to have one layout.
        pairs = zip(self._weights, slopes, strict=True)
        alike = [g if g.stride() == w.stride() else torch.empty_like(w).copy_(g) for w, g in pairs]
        counts = [self._count.add_(1)] * len(alike)
        torch._fused_adam_(
            self._weights,
            alike,
            self._means,
            self._squares,
            [],
            counts,
            lr=self._rate,
            beta1=self._momentum,
            beta2=0.999,
            eps=1e-8,
            weight_decay=0.0,
            amsgrad=False,
            maximize=False,
        )
