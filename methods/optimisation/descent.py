"""Choose how to take a network's inner steps: as they are, compiled, or in little memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...tasks.devices import allowed_memory
from ..batching import under_vmap
from ..compiling import Tensors, compiled
from .inner_loop import Weights, descend
from .recomputing import descend_recomputing, step_bytes

SupportLoss = Callable[[Weights, Tensor, Tensor], Tensor]
"""(weights, images, labels) -> a scalar. No other tensor in it may need a gradient."""
CPU_GRAPH_BYTES = 2**30
STEPS_WORTH_COMPILING = 20_000


class Descent:
    """The routes differ only in rounding. Shapes decide among them, never timings, so runs repeat.

    It remembers what it found for each shape, so give it the same loss every time.
    """

    def __init__(self) -> None:
        self.compiles = False
        self.obstacle = ""
        """Why it does not compile after all."""
        self._bytes: dict[Any, int] = {}
        self._compiled: dict[Any, Callable[..., Tensors]] = {}

    def is_large(
        self, weights: Weights, loss: SupportLoss, images: Tensor, labels: Tensor, steps: int
    ) -> bool:
        """Whether the graph of so many second-order steps should not be held at once."""
        if (key := (images.shape, len(weights))) not in self._bytes:
            self._bytes[key] = step_bytes(weights, lambda at: loss(at, images, labels))
        limit = allowed_memory(images.device) / 4 if images.is_cuda else CPU_GRAPH_BYTES
        return steps * self._bytes[key] > limit

    def __call__(
        self,
        weights: Weights,
        loss: SupportLoss,
        images: Tensor,
        labels: Tensor,
        steps: int,
        rate: float,
        second_order: bool,
    ) -> Weights:
        def on_support(at: Weights) -> Tensor:
            return loss(at, images, labels)

        batched = under_vmap()
        if second_order and torch.is_grad_enabled() and not batched:
            if self.is_large(weights, loss, images, labels, steps):
                return descend_recomputing(weights, on_support, steps, rate)
            # The rate is an input, so that a sweep's trials share the compiled code.
            given = (images, labels, images.new_tensor(rate))
            if self.compiles and (step := self._step(weights, loss, given)):
                values: Tensors = list(weights.values())
                for _ in range(steps):
                    values = step(*values, *given)
                return dict(zip(weights, values, strict=True))
        return descend(weights, on_support, steps, rate, second_order)

    def _step(self, weights: Weights, loss: SupportLoss, given: Tensors) -> Any:
        names = list(weights)

        def step(*inputs: Tensor) -> Tensors:
            *values, images, labels, rate = inputs
            start = dict(zip(names, values, strict=True))
            return list(descend(start, lambda at: loss(at, images, labels), 1, rate).values())

        if (key := (given[0].shape, len(names))) not in self._compiled:
            # Off zero, where a head would hide most of the step from the check of the result.
            random = torch.Generator().manual_seed(0)
            examples = [
                torch.empty_like(weight).normal_(0, 0.02, generator=random).add_(weight.detach())
                for weight in weights.values()
            ]
            inputs = [*(each.requires_grad_() for each in examples), *(g.clone() for g in given)]
            try:
                self._compiled[key] = compiled(step, inputs)
            except Exception as error:  # Inductor fails in many types, and the plain step is right.
                self.compiles, self.obstacle = False, str(error).strip().partition("\n")[0]
                return None
        return self._compiled[key]
