"""The store format: memory-mapped Arrow shards of fixed-shape rows, and a manifest."""

import hashlib
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa

from .files import Place, place, write_file
from .s3 import S3Path
from .schema import Schema, fingerprint
from .shard_cache import cached_shards, checksum
from .splits import PARTS, Split
from .stored import explaining_damage, read_versioned

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
SHARDS = f"shard-{'[0-9]' * 5}*-{'[0-9a-f]' * 32}.arrow"
HASH_BYTES = 16
SHARD_BYTES = 64 * 2**20
SMALLEST_SIZE, LARGEST_SIZE = 8, 1024


class Skipped(Schema):
    """A file that looked like an image and is not in the store."""

    path: str
    reason: str


class Origin(Schema):
    """What a store was made from. The store is current while all of this is unchanged."""

    source: str
    signature: str
    size: int
    resize: str


class Manifest(Schema):
    """Everything about a store but its rows."""

    format_version: int = FORMAT_VERSION
    kind: Literal["pixels", "features", "vectors"]
    """Images, a backbone's cached features, or a user's ready feature vectors."""
    fingerprint: str
    shape: tuple[int, ...]
    """Of one row: (height, width, channel) for pixels, (rotation, feature) for features."""
    columns: list[str] = []
    """The names of a vector's numbers."""
    shards: list[str]
    classes: list[str]
    split: Split
    default_split: Split | None = None
    """What `split` is unless `prepare` is given one."""
    origin: Origin
    skipped: list[Skipped] = []
    tables: list[str] = []
    """What was made of each table in the source."""

    def write(self, folder: Place) -> None:
        """Commit the store, then drop the shards of an earlier or an interrupted build."""
        write_file(folder / MANIFEST, self.model_dump_json(indent=1))
        for shard in folder.glob(SHARDS):
            if shard.name not in self.shards:
                shard.unlink()


def is_store(folder: Place) -> bool:
    """Datasets bring manifests of their own, so a shard must be there too."""
    return (folder / MANIFEST).is_file() and any(folder.glob(SHARDS))


def write_shard(
    folder: Place,
    number: int,
    rows: np.ndarray,
    labels: Sequence[int],
    paths: list[str],
    hashes: np.ndarray,
    groups: Sequence[str] = (),
) -> str:
    """Write `rows` [row, ...] with each one's class number, source path and hash [row, 16].

    The name that is returned holds a checksum, so a new build never overwrites a shard in use.
    """

    def fixed(array: np.ndarray) -> pa.Array:
        return pa.FixedSizeListArray.from_arrays(array.reshape(-1), array[0].size)

    batch = pa.record_batch(
        {
            "data": fixed(rows),
            "label": pa.array(labels, pa.int32()),
            "path": pa.array(paths, pa.string()),
            "hash": fixed(hashes),
        }
        | ({"group": pa.array([group or None for group in groups])} if any(groups) else {})
    )
    with pa.ipc.new_file(sink := pa.BufferOutputStream(), batch.schema) as writer:
        writer.write_batch(batch)
    content = memoryview(sink.getvalue())
    name = f"shard-{number:05}-{checksum(content)}.arrow"
    write_file(folder / name, content)
    return name


def _map_shards(folder: Place, names: list[str]) -> list[pa.RecordBatch]:
    """A mapped shard's columns stay valid after its descriptor is closed."""

    def mapped(file: Path) -> pa.RecordBatch:
        with pa.memory_map(str(file)) as source:
            return pa.ipc.open_file(source).get_batch(0)

    if isinstance(folder, S3Path):
        with cached_shards(folder, names) as copies:
            return [mapped(copy) for copy in copies]
    return [mapped(folder / name) for name in names]


def pixel_hashes(images: Iterable[np.ndarray]) -> np.ndarray:
    """uint8 [image, 16]"""
    digests = b"".join(hashlib.sha256(pixels.tobytes()).digest()[:HASH_BYTES] for pixels in images)
    return np.frombuffer(digests, np.uint8).reshape(-1, HASH_BYTES)


def _group_numbers(shards: list[pa.RecordBatch]) -> np.ndarray | None:
    """A row that is in no group makes one of its own."""
    if not any("group" in shard.schema.names for shard in shards):
        return None
    columns = [
        shard["group"] if "group" in shard.schema.names else pa.nulls(len(shard), pa.string())
        for shard in shards
    ]
    numbers = pa.concat_arrays(columns).dictionary_encode().indices.fill_null(-1).to_numpy()
    return np.where(numbers < 0, len(numbers) + np.arange(len(numbers)), numbers)


def content_fingerprint(classes: list[str], labels: np.ndarray, hashes: np.ndarray) -> str:
    """Identify labelled images, whatever their file names, order and container."""
    order = np.lexsort((hashes, labels))
    return fingerprint(classes, labels[order].astype("<i4").tobytes(), hashes[order].tobytes())


class Store:
    """A store opened for reading. Rows stay on disk until they are gathered."""

    def __init__(self, folder: str | Place) -> None:
        self.folder = place(folder)
        with explaining_damage(what := f"The store {folder}", "Delete it and prepare it again."):
            self.manifest = read_versioned(self.folder / MANIFEST, Manifest, what)
            shards = _map_shards(self.folder, self.manifest.shards)
        self._take(shards)

    def _take(self, shards: list[pa.RecordBatch]) -> None:
        self.shards = shards
        self.labels = np.concatenate([shard["label"].to_numpy() for shard in shards])
        hashes = np.concatenate([shard["hash"].values.to_numpy() for shard in shards])
        self.hashes = hashes.view(f"S{HASH_BYTES}")
        self._paths = pa.chunked_array([shard["path"] for shard in shards])
        self._starts = np.cumsum([0] + [len(shard) for shard in shards])
        self._data = [
            shard["data"].values.to_numpy().reshape(len(shard), *self.manifest.shape[:-1], -1)
            for shard in shards
        ]
        self.groups = _group_numbers(shards)
        """[row], equal for rows of one group, or None if the source has no groups."""
        self._leaks: dict[str, np.ndarray] = {}

    def __len__(self) -> int:
        return len(self.labels)

    def paths(self, rows: np.ndarray) -> list[str]:
        """Where each of `rows` [n] lay within the source."""
        return self._paths.take(rows).to_pylist()

    def positions(self, classes: list[str]) -> np.ndarray:
        """[row]: the position of the row's class in `classes`, or -1."""
        position = {name: number for number, name in enumerate(classes)}
        return np.array([position.get(name, -1) for name in self.manifest.classes])[self.labels]

    def leaks(self, split: Split) -> np.ndarray:
        """[row]: true for a train or val image that a later part of `split` holds too."""
        if (key := split.model_dump_json()) not in self._leaks:
            train, val, test = (self.positions(getattr(split, part)) >= 0 for part in PARTS)
            content = np.unique(self.hashes, return_inverse=True)[1]
            tested, validated = (np.isin(content, content[rows]) for rows in (test, val))
            self._leaks[key] = (train & (validated | tested)) | (val & tested)
        return self._leaks[key]

    def class_sizes(self) -> list[int]:
        return np.bincount(self.labels, minlength=len(self.manifest.classes)).tolist()

    def gather(self, rows: np.ndarray) -> np.ndarray:
        """Copy out `rows` [...] as [..., *manifest.shape]."""
        shape, flat = self.manifest.shape, rows.reshape(-1)
        if len(self._data) == 1:  # One copy, where the rows of several shards take two.
            return self._data[0].take(rows, axis=0)
        gathered = np.empty((len(flat), *shape), self._data[0].dtype)
        owners = np.searchsorted(self._starts, flat, side="right") - 1
        for shard in np.unique(owners).tolist():
            wanted = np.flatnonzero(owners == shard)
            # A shard of grey images has one channel, which broadcasts in a colour store.
            gathered[wanted] = self._data[shard][flat[wanted] - self._starts[shard]]
        return gathered.reshape(*rows.shape, *shape)


def rows_per_shard(shape: Sequence[int], item_bytes: int) -> int:
    """How many rows of this shape keep a shard, and so its writer's memory, bounded."""
    return max(1, SHARD_BYTES // (math.prod(shape) * item_bytes))
