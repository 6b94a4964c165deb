"""The gradient steps that a method takes within a task."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..batching import under_vmap

Weights = dict[str, Tensor]
Loss = Callable[[Weights], Tensor]
_ALL_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def descend(
    weights: Weights,
    loss: Loss,
    steps: int,
    rate: float | Tensor | Weights,
    second_order: bool = True,
) -> Weights:
    """Take `steps` of gradient descent on the scalar `loss`, leaving `weights` as they are.

    The result can be differentiated with respect to `weights` and `rate`; without `second_order`
    the inner gradients count as constants. Under `torch.no_grad` each step's graph is dropped
    at once, so memory does not grow with `steps`. It works inside `torch.vmap`.
    """
    rates = rate if isinstance(rate, dict) else dict.fromkeys(weights, rate)
    through = torch.is_grad_enabled() and second_order
    # The fused attention kernels have no second derivative.
    with sdpa_kernel([SDPBackend.MATH] if through else _ALL_KERNELS):
        for _ in range(steps):
            pairs = zip(weights.items(), gradients(weights, loss, through), strict=True)
            weights = {name: _moved(weight, by, rates[name]) for (name, weight), by in pairs}
    return weights


@torch.enable_grad()
def hessian_product(weights: Weights, loss: Loss, vector: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The Hessian of `loss` at `weights`, times `vector`. The result has no graph."""
    at = {name: weight.detach().requires_grad_() for name, weight in weights.items()}
    with sdpa_kernel([SDPBackend.MATH]):
        pairs = zip(gradients(at, loss, through=True), vector, strict=True)
    # Edges, so that the gradients' own memory is free before the second pass.
    edges, along = zip(
        *((get_gradient_edge(slope), part) for slope, part in pairs if slope.requires_grad),
        strict=True,
    )
    del pairs
    return torch.autograd.grad(edges, list(at.values()), along, materialize_grads=True)


def _moved(weight: Tensor, gradient: Tensor, rate: float | Tensor) -> Tensor:
    return (
        weight - rate * gradient if isinstance(rate, Tensor) else weight.sub(gradient, alpha=rate)
    )


def gradients(weights: Weights, loss: Loss, through: bool) -> Sequence[Tensor]:
    """Unless they are to be differentiated `through`, they are constants."""
    if under_vmap():
        with torch.set_grad_enabled(through):
            return list(torch.func.grad(loss)(weights).values())
    at = weights if through else {n: w.detach().requires_grad_() for n, w in weights.items()}
    with torch.enable_grad():
        return torch.autograd.grad(
            loss(at), list(at.values()), create_graph=through, materialize_grads=True
        )
