"""Batches of images for pre-training, in the shape of tasks."""

from collections.abc import Sequence

import numpy as np

from ..data_prep.errors import UserError
from .draws import Draw, Sampler, distinct, uniforms
from .pool import Pool


class BatchSampler(Sampler):
    """Plain batches for pre-training: a task is `images` queries over all classes, no support.

    With several `views`, the queries are that batch so many times over.
    """

    def __init__(
        self,
        pool: Pool,
        images: int,
        seed: int,
        labelled_share: float | None = None,
        views: int = 1,
    ) -> None:
        super().__init__(pool, seed, f"{pool.part}/batches")
        self._views = views
        within = np.arange(len(pool.rows)) - pool.starts[pool.labels]
        labelled = within < pool.labelled(labelled_share)[pool.labels]
        self._images, self._items = images, np.flatnonzero(labelled.repeat(pool.turns))
        if pool.class_count < 2 or len(self._items) < images:
            raise UserError(
                f"Too little data: the {pool.part} split ({pool.split.name}) has "
                f"{pool.class_count} classes and {len(self._items)} images, and pre-training needs "
                f"2 and {images}. Lower pretrain.images, or give a data.split with more."
            )

    def draw(self, indices: Sequence[int]) -> Draw:
        uniform = uniforms(self.generators("items", indices), 1 + self._images)
        items = np.tile(self._items[distinct(uniform[:, 1:], len(self._items))], self._views)
        classes = np.tile(np.arange(self.pool.class_count), (len(items), 1))
        none = items[:, :0]
        return Draw(classes, none, none, items, self.pool.class_of(items), none, uniform[:, 0])


class TargetSampler(Sampler):
    """Batches of `images` unlabelled queries, from those of the pool that are not `withheld`."""

    def __init__(self, pool: Pool, images: int, seed: int, withheld: np.ndarray) -> None:
        super().__init__(pool, seed, "target/batches")
        self._images, self.items = images, np.flatnonzero(~np.isin(pool.image_ids(), withheld))
        if not len(self.items):
            raise UserError(
                "Every image of pretrain.target is a validation or test image, and those are never "
                "trained on. Give other images of that domain."
            )

    def draw(self, indices: Sequence[int]) -> Draw:
        uniform = uniforms(self.generators("items", indices), self._images)
        items = self.items[(uniform * len(self.items)).astype(np.int64)]
        none = items[:, :0]
        return Draw(none, none, none, items, items * 0, none, uniform[:, 0])
