"""Randomness that belongs to a task, not to the process that happens to hold it."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from ..tasks.devices import upload


def generator_of(device: torch.device) -> torch.Generator:
    """The one that layers such as dropout draw from."""
    on_gpu = device.type == "cuda"
    return torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the device's generator, and restore it afterwards."""
    generator = generator_of(device)
    before = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(before)


class TaskNoise:
    """Noise for tensors [task, ...], each task's slice from that task's seed."""

    def __init__(self, seeds: tuple[int, ...]) -> None:
        self._generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        self._bits = [np.random.SFC64(seed) for seed in seeds]

    def normal(self, like: Tensor) -> Tensor:
        draws = torch.empty(like.shape)
        for task, generator in zip(draws, self._generators, strict=True):
            task.normal_(generator=generator)
        return upload(draws, like.device).to(like)

    def uniform(self, like: Tensor) -> Tensor:
        return torch.special.ndtr(self.normal(like))

    def drop(self, values: Tensor, rate: float) -> Tensor:
        """Set this share of `values` to zero. Unlike dropout, it does not scale up the rest."""
        if not rate:
            return values
        # 16 raw bits for each value are cheaper than `torch.rand`.
        size = values[0].numel()
        bits = np.stack([each.random_raw(-(-size // 4)) for each in self._bits])
        draws = upload(bits.view(np.int16), values.device)[:, :size].float()
        return draws.ge_((rate - 0.5) * 2**16).to(values).view(values.shape).mul_(values)
