"""The images of one part of a split, arranged for sampling."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from ..data_prep.errors import UserError
from ..data_prep.schema import fingerprint
from ..data_prep.splits import Part, Split
from ..data_prep.store import Store, content_fingerprint, rows_per_shard
from .devices import has_room, upload


class Pool:
    """The train, val or test classes of a store.

    Images are ordered by class, group and content, so file names and containers do not affect
    an episode. Copies within a class count once, which keeps an image from being both support
    and query. An image that a later part also holds (train, then val, then test) is left out,
    unless `leaky`.

    With `rotations`, each quarter turn of a class is a class of its own. An *item* is one image
    in one rotation, numbered `image * turns + turn`; classes are numbered likewise.
    """

    def __init__(
        self, store: Store, split: Split, part: Part, rotations: bool = False, leaky: bool = False
    ) -> None:
        if rotations and store.manifest.kind == "vectors":
            raise UserError("Feature vectors cannot be turned. Set data.rotations=false.")
        self.store, self.split, self.part = store, split, part
        self.turns = 4 if rotations else 1
        self.classes: list[str] = getattr(split, part)

        labels = store.positions(self.classes)
        rows = np.flatnonzero((labels >= 0) & (leaky or part == "test" or ~store.leaks(split)))
        rows = rows[np.lexsort((store.hashes[rows], labels[rows]))]
        self.counts_with_copies = np.bincount(labels[rows], minlength=len(self.classes))
        first = np.ones(len(rows), bool)
        first[1:] = (np.diff(labels[rows]) != 0) | (
            store.hashes[rows[1:]] != store.hashes[rows[:-1]]
        )

        rows, self._group_draws = rows[first], None
        if store.groups is not None:
            draws = _group_draws(store.groups[rows], store.hashes[rows])
            order = np.lexsort((draws, labels[rows]))
            rows, self._group_draws = rows[order], draws[order]

        self.rows = rows
        """[image]: its row in the store."""
        self.labels = labels[self.rows]
        """[image]: its position in `classes`."""
        self.counts = np.bincount(self.labels, minlength=len(self.classes))
        self.starts = np.cumsum(self.counts) - self.counts
        self.groups = None if store.groups is None else store.groups[self.rows]
        """[image], if the source has any."""
        self.meanings: np.ndarray | None = None
        """[class, width], once `describe` has been called."""
        self._resident: dict[torch.device, Tensor | None] = {}

    def describe(self, meanings: Mapping[str, np.ndarray]) -> None:
        """Have episodes carry a vector for each class, if there is one for all."""
        if self.classes and all(name in meanings for name in self.classes):
            self.meanings = np.stack([meanings[name] for name in self.classes])

    def evenly(self, count: int, share: float | None) -> np.ndarray:
        """Items [class, count] that keep their labels. A small class repeats its own."""
        sizes = self.labelled(share)[:, None]
        images = self.starts[:, None] + np.arange(count) % sizes.clip(min=1)
        turns = np.arange(self.turns)[:, None]
        return (images[:, None] * self.turns + turns).reshape(-1, count)

    @property
    def class_count(self) -> int:
        return len(self.classes) * self.turns

    @property
    def item_count(self) -> int:
        return len(self.rows) * self.turns

    def labelled(self, share: float | None) -> np.ndarray:
        """[class]: how many of its images keep their labels: its first, in whole groups."""
        if self._group_draws is not None:
            return np.bincount(
                self.labels[self._group_draws < (share or 2)], None, len(self.classes)
            )
        return np.ceil(self.counts * (share or 1) - 1e-9).astype(np.int64)

    def fingerprint(self) -> str:
        content = content_fingerprint(
            self.classes, self.labels, hashes := self.store.hashes[self.rows]
        )
        if self._group_draws is None:
            return content
        return fingerprint(content, hashes.tobytes(), self._group_draws.tobytes())

    def image_ids(self) -> np.ndarray:
        """int64 [image]: the first half of each image's content hash."""
        return self.store.hashes[self.rows].view("<i8")[::2]

    def class_of(self, items: np.ndarray) -> np.ndarray:
        return self.labels[items // self.turns] * self.turns + items % self.turns

    def class_name(self, number: int) -> str:
        name, turn = self.classes[number // self.turns], number % self.turns
        return f"{name} (turned {90 * turn} degrees)" if turn else name

    def images(self, items: np.ndarray, device: torch.device) -> Tensor:
        """`items` [...] as floats in 0..1, [..., channel, height, width], channels last.

        A store of vectors gives those, [..., width].
        """
        if self.store.manifest.kind == "vectors":
            vectors = upload(self.store.gather(self.rows[items]), device)
            return vectors.to(torch.get_default_dtype())
        if device not in self._resident:
            self._resident[device] = self._load_all(device)
        if (resident := self._resident[device]) is None:
            pixels = self.store.gather(self.rows[items // self.turns])
            for turn in range(1, self.turns):
                turned = items % self.turns == turn
                pixels[turned] = np.rot90(pixels[turned], turn, axes=(1, 2))
            on_device = upload(pixels, device)
        else:
            on_device = resident[upload(items, device)]
        return on_device.to(torch.get_default_dtype()).div_(255).movedim(-1, -3)

    def _load_all(self, device: torch.device) -> Tensor | None:
        """uint8 [item, height, width, channel], if `device` has room for that."""
        shape = self.store.manifest.shape
        if not has_room(self.item_count * math.prod(shape), device):
            return None
        resident = torch.empty(len(self.rows), self.turns, *shape, dtype=torch.uint8, device=device)
        chunk = rows_per_shard(shape, 1)
        for start in range(0, len(self.rows), chunk):
            pixels = upload(self.store.gather(self.rows[start : start + chunk]), device)
            for turn in range(self.turns):
                resident[start : start + chunk, turn] = pixels.rot90(turn, (1, 2))
        return resident.flatten(0, 1)


def _group_draws(groups: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """[image]: a number in 0..1 that a group shares, and that follows from its images alone."""
    order = np.lexsort((hashes, groups))
    names, firsts = np.unique(groups[order], return_index=True)
    # The second half of the least hash, since its first half is not uniform.
    draws = hashes[order[firsts]].view("<u8")[1::2] / 2**64
    return draws[names.searchsorted(groups)]
