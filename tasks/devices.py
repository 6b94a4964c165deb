"""What a device can do, and moving arrays to it without making the host wait."""

import numpy as np
import torch
from torch import Tensor

_SHARE_FOR_IMAGES = 0.25


def upload(array: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """From pinned memory the copy is queued, so the host goes on to load the next tasks."""
    tensor = torch.as_tensor(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def multiplies_bfloat16(device: torch.device) -> bool:
    """Whether it has instructions for that. Emulating them takes twice as long as float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def has_room(size: int, device: torch.device) -> bool:
    """Whether `size` bytes of images may stay on `device`."""
    if device.type != "cuda":
        return False
    free = torch.cuda.mem_get_info(device)[0]
    return size < _SHARE_FOR_IMAGES * min(free, allowed_memory(device))


def allowed_memory(device: torch.device) -> float:
    """The bytes of a GPU that this process may take. Trials can share one."""
    total = torch.cuda.get_device_properties(device).total_memory
    return total * torch.cuda.get_per_process_memory_fraction(device)
