"""Run a large network's linear layers through oneDNN, when no gradient is needed.

torch gives float32 products to MKL, which leaves AVX-512 unused on AMD's processors. oneDNN, which
it has for convolutions, is nearly three times as quick there.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.backends.cpu import get_cpu_capability
from torch.overrides import TorchFunctionMode

from ..batching import under_vmap

_LARGE = 100_000


def has_large_products(network: nn.Module) -> bool:
    layers = (layer for layer in network.modules() if isinstance(layer, nn.Linear))
    return any(layer.weight.numel() > _LARGE for layer in layers)


def suits_onednn(inputs: Tensor) -> bool:
    traced = torch.compiler.is_compiling() or under_vmap()
    wide = torch.backends.mkldnn.is_available() and get_cpu_capability() == "AVX512"
    plain = inputs.is_cpu and inputs.dtype == torch.float32 and not torch.is_grad_enabled()
    return plain and wide and not traced


class OneDNNProducts(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return (_linear if func is F.linear else func)(*args, **kwargs or {})


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if input.ndim < 2 or weight.ndim != 2:
        return F.linear(input, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")
