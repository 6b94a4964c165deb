"""Tasks as item numbers, and how any sampler turns them into tensors."""

import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from torch import Tensor

from .augment import Augment
from .devices import upload
from .episodes import Episodes, Support
from .pool import Pool

Fetch = Callable[[np.ndarray], Tensor]
"""Items [task, example] -> inputs [task, example, ...]."""


def distinct(uniform: np.ndarray, available: np.ndarray | int) -> np.ndarray:
    """Turn `uniform` [..., k] into k distinct numbers below `available` [..., 1], in random order.

    Draw i picks among the `available - i` numbers left (a Lehmer code), so the cost does not
    grow with the size of a class. Draws past the first `available` mean nothing.
    """
    if not (k := uniform.shape[-1]):
        return uniform.astype(np.int64)
    picks = (uniform * (available - np.arange(k))).astype(np.int64).reshape(-1, k).T.copy()
    for i in range(k - 2, -1, -1):
        rest = picks[i + 1 :]
        rest += rest >= picks[i]
    return picks.T.reshape(uniform.shape)


def uniforms(randoms: list[Generator], *shape: int) -> np.ndarray:
    """[task, *shape] in 0..1."""
    return np.array([random.random(shape) for random in randoms])


@dataclass(frozen=True)
class Draw:
    """The items of some tasks. Each array is [task, ...]."""

    classes: np.ndarray
    """The pool's number for each way."""
    support: np.ndarray
    labels: np.ndarray
    query: np.ndarray
    answers: np.ndarray
    unlabelled: np.ndarray
    seeds: np.ndarray
    """In 0..1."""

    @classmethod
    def joined(cls, draws: Iterable["Draw"]) -> "Draw":
        return cls(*map(np.concatenate, zip(*(vars(draw).values() for draw in draws), strict=True)))

    @property
    def items(self) -> np.ndarray:
        return np.concatenate([self.support, self.query, self.unlabelled], axis=1)


class Sampler:
    """Draws tasks from a pool. It has no state: task `index` is the same whoever asks, whenever."""

    padded = False
    """Whether a support slot can be empty."""

    def __init__(self, pool: Pool, seed: int, stream: str) -> None:
        self.pool, self.seed, self._stream = pool, seed, stream

    def generators(self, purpose: str, indices: Sequence[int]) -> list[Generator]:
        """One for each task, independent across purposes."""
        stream = zlib.crc32(f"{self._stream}/{purpose}".encode())
        return [np.random.default_rng([stream, index, self.seed]) for index in indices]

    def draw(self, indices: Sequence[int]) -> Draw:
        raise NotImplementedError

    def load(
        self, indices: Sequence[int], fetch: Fetch, augment: Augment | None = None
    ) -> Episodes:
        """Gather the tasks at `indices`, and augment them in one batch where `fetch` puts them."""
        draw = self.draw(indices)
        inputs = fetch(draw.items)
        if augment and augment.active:
            uniform = uniforms(self.generators("augment", indices), inputs.shape[1], augment.DRAWS)
            if augment.flip == "classes":
                by_class = uniforms(self.generators("mirror", indices), self.pool.class_count)
                classes = self.pool.class_of(draw.items)
                uniform[..., augment.MIRROR] = np.take_along_axis(by_class, classes, 1)
            changed = augment(inputs.flatten(0, 1), upload(uniform, inputs.device).flatten(0, 1))
            inputs = changed.unflatten(0, inputs.shape[:2])
        return self.episodes_of(draw, inputs)

    def episodes_of(self, draw: Draw, inputs: Tensor) -> Episodes:
        """`inputs` are those of `draw.items`."""
        sizes = [part.shape[1] for part in (draw.support, draw.query, draw.unlabelled)]
        support, query, unlabelled = inputs.split(sizes, dim=1)
        numbers = draw.labels, draw.answers, draw.classes
        labels, answers, classes = (upload(part, inputs.device) for part in numbers)
        seeds = tuple((draw.seeds * 2**53).astype(np.int64).tolist())
        given = unlabelled if sizes[2] else None
        semantics = None
        if (meanings := self.pool.meanings) is not None:
            semantics = upload(meanings[draw.classes // self.pool.turns], inputs.device).to(inputs)
        about = self.padded, given, classes, semantics
        return Episodes(Support(support, labels, classes.shape[1], seeds, *about), query, answers)
