"""Batch normalisation within a task, for any network that calls `F.batch_norm`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

from ..batching import under_vmap
from .convolution import Convolve
from .pooling import ConvolvePool, NormalisePool

Affine = tuple[Tensor, Tensor]
"""A scale and a shift for each channel: what one normalisation amounts to, given statistics."""


def pooled_block(maps: Tensor, convolution: nn.Conv2d, norm: nn.BatchNorm2d) -> Tensor:
    """Convolve, normalise, pool and rectify. On a CPU it takes the hand-written route."""
    elsewhere = not maps.is_cpu or torch.is_autocast_enabled("cpu") or torch.compiler.is_exporting()
    if elsewhere or under_vmap():
        return _plain_block(maps, convolution, norm)
    return _fused_block(maps, convolution, norm)


def _plain_block(maps: Tensor, convolution: nn.Conv2d, norm: nn.BatchNorm2d) -> Tensor:
    # Pooling and ReLU commute, and this order leaves ReLU a quarter of the work.
    return F.max_pool2d(norm(convolution(maps)), 2).relu()


def _fused_block(maps: Tensor, convolution: nn.Conv2d, norm: Any) -> Tensor:
    """One function, so that the modes below can choose its statistics."""
    if has_torch_function((maps,)):
        return handle_torch_function(_fused_block, (maps,), maps, convolution, norm)
    if norm.training:
        outputs, mean, rstd = _by_batch(maps, convolution, norm)
        _track(norm, mean, rstd, maps[:, 0].numel())
        return outputs
    if torch.is_grad_enabled():
        return _plain_block(maps, convolution, norm)  # The caller may want a second derivative.
    rstd = (norm.running_var + norm.eps).rsqrt()
    return _by_affine(maps, convolution, _affine(norm.running_mean, rstd, norm.weight, norm.bias))


def _by_batch(maps: Tensor, convolution: nn.Conv2d, norm: nn.BatchNorm2d) -> tuple[Tensor, ...]:
    unpooled = Convolve.apply(maps, convolution.weight)
    unpooled = unpooled.contiguous(memory_format=torch.channels_last)
    outputs, _, mean, rstd = NormalisePool.apply(unpooled, norm.weight, norm.bias, norm.eps)
    return outputs, mean, rstd


def _by_affine(maps: Tensor, convolution: nn.Conv2d, affine: Affine) -> Tensor:
    return ConvolvePool.apply(maps, convolution.weight * affine[0].view(-1, 1, 1, 1), affine[1])


@torch.no_grad()
def _track(norm: Any, mean: Tensor, rstd: Tensor, count: int) -> None:
    """Move the running statistics as the layer itself would."""
    norm.num_batches_tracked += 1
    share = 1 / int(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
    norm.running_mean.lerp_(mean, share)
    norm.running_var.lerp_((rstd**-2 - norm.eps).clamp(min=0) * count / (count - 1), share)


def _affine(mean: Tensor, rstd: Tensor, weight: Any, bias: Any) -> Affine:
    scale = rstd if weight is None else rstd * weight
    return scale, (0 if bias is None else bias) - mean * scale


def _affine_of(maps: Tensor, weight: Any, bias: Any, eps: float) -> Affine:
    rows = maps.movedim(1, -1).flatten(0, -2)
    mean = rows.mean(0)
    return _affine(mean, ((rows - mean).square().mean(0) + eps).rsqrt(), weight, bias)


def _scale_and_shift(maps: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """`maps` [image, channel, ...] by channel. Channels go last, where sums vectorise."""
    return torch.addcmul(shift, maps.movedim(1, -1), scale).movedim(-1, 1)


class BatchStatistics(TorchFunctionMode):
    """Inside, every layer normalises by the batch at hand and ignores its running statistics."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is _fused_block:
            return self._block(*args)
        return (self._intercept if func is F.batch_norm else func)(*args, **kwargs or {})

    def _intercept(
        self, maps: Tensor, mean: Any, variance: Any, weight: Any, bias: Any, eps: float, **_: Any
    ) -> Tensor:
        return self._normalise(maps, weight, bias, eps)

    def _normalise(self, maps: Tensor, weight: Any, bias: Any, eps: float) -> Tensor:
        if under_vmap():
            # Under vmap, torch's own layer silently gives a wrong second derivative.
            return _scale_and_shift(maps, *_affine_of(maps, weight, bias, eps))
        # The second derivative is several times slower on channels-last maps.
        return F.batch_norm(maps.contiguous(), None, None, weight, bias, training=True, eps=eps)

    def _block(self, maps: Tensor, convolution: nn.Conv2d, norm: nn.BatchNorm2d) -> Tensor:
        return _by_batch(maps, convolution, norm)[0]


class Record(BatchStatistics):
    """Also keeps what each layer did, in a form that gradients flow through."""

    def __init__(self) -> None:
        super().__init__()
        self.layers: list[Affine] = []

    def _normalise(self, maps: Tensor, weight: Any, bias: Any, eps: float) -> Tensor:
        self.layers.append(_affine_of(maps, weight, bias, eps))
        return _scale_and_shift(maps, *self.layers[-1])

    def _block(self, maps: Tensor, convolution: nn.Conv2d, norm: nn.BatchNorm2d) -> Tensor:
        outputs, mean, rstd = _by_batch(maps, convolution, norm)
        self.layers.append(_affine(mean, rstd, norm.weight, norm.bias))
        return outputs


class Replay(BatchStatistics):
    """Inside, every layer does what it did in a `Record`, whatever the batch."""

    def __init__(self, layers: list[Affine]) -> None:
        super().__init__()
        self._layers = iter(layers)

    def _normalise(self, maps: Tensor, weight: Any, bias: Any, eps: float) -> Tensor:
        return _scale_and_shift(maps, *next(self._layers))

    def _block(self, maps: Tensor, convolution: nn.Conv2d, norm: nn.BatchNorm2d) -> Tensor:
        return _by_affine(maps, convolution, next(self._layers))
