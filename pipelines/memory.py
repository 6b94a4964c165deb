"""How workers allocate memory, and what to say when there is too little."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..data_prep.errors import UserError

# M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_MAX. The pad keeps a thread's own heaps mapped.
_KEEP = {-1: 2**31 - 1, -2: 2**27, -4: 0}
REMEDY = (
    "Lower train.micro_batch, train.workers, method.inner_steps, pretrain.images, "
    "the shots or queries of an episode, or data.size."
)


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel when they are freed, so every step would fault
    its activations in again. That doubles the time of a Conv4 step.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, value in _KEEP.items():
            ctypes.CDLL(None).mallopt(option, value)


@contextmanager
def explaining_memory(remedy: str = REMEDY) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # torch's CPU allocator has no error type of its own.
        typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
        if typed or "allocate memory" in str(error):
            raise UserError(f"Out of memory. {remedy}") from error
        raise
