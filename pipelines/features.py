"""Embed each image once, and serve episodes from the features."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from ..data_prep.features import write_features
from ..data_prep.files import home, locked
from ..data_prep.progress import Event, Report, silent
from ..data_prep.schema import fingerprint
from ..data_prep.store import Store, is_store, rows_per_shard
from ..methods.backbones.backbone import Backbone
from ..tasks.devices import upload
from ..tasks.draws import Fetch
from ..tasks.pool import Pool
from ..tasks.sampler import ProtocolSampler
from .group import Group

AnySampler = TypeVar("AnySampler", bound=ProtocolSampler)
# Small batches stay in a CPU's cache; large ones keep a GPU busy.
_PIXELS_AT_ONCE = {"cpu": 2**16, "cuda": 2**21}


@dataclass(frozen=True)
class Features:
    fetch: Fetch
    items: np.ndarray
    """Those that it has."""

    def __call__(self, items: np.ndarray) -> Tensor:
        return self.fetch(items)


def feature_fetch(
    backbone: Backbone,
    demands: Mapping[AnySampler, int],
    group: Group,
    report: Report,
    cache: bool = False,
) -> Features:
    """Features for so many episodes of each sampler of one pool. All workers must call this."""
    pool = next(iter(demands)).pool
    wanted = np.arange(pool.item_count)
    drawn = sum(episodes * sampler.protocol.images for sampler, episodes in demands.items())
    if drawn < pool.item_count and not cache:
        draws = (s.draw([n]) for s, episodes in demands.items() for n in range(episodes))
        wanted = np.unique(np.concatenate([draw.items[0] for draw in draws]))
    elif backbone.frozen:
        store = feature_store(backbone, pool, group, report)
        return Features(lambda items: _from_store(store, items, group.device), wanted)
    return features_of(backbone, pool, wanted, group, report)


def features_of(
    backbone: Backbone, pool: Pool, wanted: np.ndarray, group: Group, report: Report
) -> Features:
    """Of the distinct items `wanted`, in memory."""
    features = _embed(backbone, pool, wanted, group, report, 0, len(wanted))
    position = np.zeros(pool.item_count, np.int64)
    position[wanted] = np.arange(len(wanted))
    return Features(
        lambda items: torch.embedding(features, upload(position[items], group.device)), wanted
    )


def feature_store(backbone: Backbone, pool: Pool, group: Group, report: Report = silent) -> Store:
    """The features of all of `pool`, in its order, cached under the data and the weights."""
    key = fingerprint(pool.fingerprint(), pool.turns, backbone.fingerprint())
    target = home() / "features" / key
    shard = rows_per_shard((pool.turns, backbone.width), 4)

    def chunks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for start in range(0, len(pool.rows), shard):
            rows = pool.rows[start : start + shard]
            items = np.arange(len(rows) * pool.turns) + start * pool.turns
            features = _embed(backbone, pool, items, group, report, int(items[0]), pool.item_count)
            yield rows, features.view(len(rows), pool.turns, -1).cpu().numpy()

    with locked(target) if group.leads else nullcontext():
        if group.any(group.leads and not is_store(target)):
            if group.leads:
                write_features(target, pool.store, key, chunks())
            else:
                for _ in chunks():
                    pass  # The leader receives this worker's share of each chunk.
    group.wait()
    return Store(target)


def images_at_once(backbone: Backbone, device: torch.device) -> int:
    given = backbone.preprocessing
    return max(8, _PIXELS_AT_ONCE[device.type] // given.input_size ** (1 if given.vectors else 2))


def _from_store(store: Store, items: np.ndarray, device: torch.device) -> Tensor:
    turns = store.manifest.shape[0]
    features = store.gather(items // turns)
    if turns > 1:
        features = np.take_along_axis(features, (items % turns)[..., None, None], axis=-2)
    return upload(features[..., 0, :], device)


@torch.no_grad()
def _embed(
    backbone: Backbone,
    pool: Pool,
    items: np.ndarray,
    group: Group,
    report: Report,
    done: int,
    total: int,
) -> Tensor:
    """`items` [n] -> [n, width]. The batches are the same however many workers share them."""
    batch = images_at_once(backbone, group.device)
    features = torch.zeros(len(items), backbone.width, device=group.device)
    stage = f"embed {pool.part}"
    for start in group.share(range(0, len(items), batch)):
        report(Event(stage, done + start, total))
        images = pool.images(items[start : start + batch], group.device)
        features[start : start + batch] = backbone(images)
    group.sum(features)
    report(Event(stage, done + len(items), total))
    return features
