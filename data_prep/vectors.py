"""Read a table of ready feature vectors, and store it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from .errors import UserError, some
from .files import Place
from .label_tables import GROUPS, LABELS, PATHS, Entry, group_in, parts_in
from .labelling import by_rows
from .numbers import numbers_of
from .parquet import (
    image_column,
    label_column,
    labels_of,
    looks_like_parquet,
    opened_parquet,
    text_rows,
)
from .schema import fingerprint
from .sources import SourceFile
from .splits import default_split
from .store import (
    HASH_BYTES,
    Manifest,
    Origin,
    Skipped,
    content_fingerprint,
    pixel_hashes,
    rows_per_shard,
    write_shard,
)
from .tables import check_table_size, column_key, first_of, looks_like_table, read_table
from .text import composed

_NAMES = (*PATHS, "id", "name", "photo", "specimen", "sample", "sampleid", "index", "indexlevel0")
# As a feature, a label's number would give the answer away.
_ANSWERS = (
    "labels",
    "target",
    *(a + b for a in ("class", "label") for b in ("id", "idx", "index")),
)
_NOT_FEATURES = {*_NAMES, *LABELS, *GROUPS, *_ANSWERS, "fold", "split", "unnamed0", ""}
_NUMBERED_BESIDE_PATHS = 8


class Vectors(NamedTuple):
    values: np.ndarray
    """float32 [row, column]"""
    columns: list[str]
    entries: list[Entry]
    """For each row. Its `path` is its name."""

    def ordered(self, columns: list[str], table: object) -> np.ndarray:
        """The values, with their columns in this order."""
        if differing := set(columns) ^ set(self.columns):
            raise UserError(
                f"The columns of {table} are not the model's: {some(differing)} differ. "
                "Give a table of the same features."
            )
        position = {column: number for number, column in enumerate(self.columns)}
        return self.values[:, [position[column] for column in columns]]


def read_vectors(source: Place, expected: Sequence[str] = ()) -> Vectors | None:
    """None if `source` is no such table. With the columns `expected`, it needs no labels."""
    if not source.is_file():
        return None
    ignored = _NOT_FEATURES - set(expected)
    if looks_like_parquet(source.name):
        return _from_parquet(source, ignored)
    if not looks_like_table(source.name):
        return None

    def is_header(columns: list[str]) -> object:
        if expected:
            return not set(expected).isdisjoint(columns)
        return len(columns) > 1 and first_of(LABELS, columns)

    check_table_size(source, len(content := source.read_bytes()))
    if not (table := read_table(content, source.name, is_header)):
        return None
    columns = [column for column in table.columns if column not in ignored]
    # A list of images may have a few numbers too, such as a box.
    numbered = sum(column[-1].isdigit() for column in columns)
    listing = first_of(PATHS, table.columns) and numbered < _NUMBERED_BESIDE_PATHS
    if len(columns) < 2 or (listing and not expected):
        return None
    rows, label = list(table.rows), first_of(LABELS, table.columns)
    entries = _entries(rows, [row.get(label, "") if label else "" for _, row in rows])
    return Vectors(numbers_of(rows, columns, table), columns, entries)


def _entries(rows: list[tuple[str, dict[str, str]]], labels: list[str]) -> list[Entry]:
    def name(where: str, row: dict[str, str]) -> str:
        return next((row[key] for key in _NAMES if row.get(key)), where)

    return [
        Entry(where, name(where, row), composed(label), group_in(row), part)
        for (where, row), label, part in zip(rows, labels, parts_in(rows), strict=True)
    ]


def _from_parquet(source: Place, ignored: set[str]) -> Vectors | None:
    with opened_parquet(SourceFile.of(source, source.name).buffer(), source.name) as file:
        if image_column(schema := file.schema_arrow):
            return None
        table, rows = file.read(), text_rows(file, ignored, source.name)
    keys = {name: column_key(name) for name in schema.names if name != label_column(schema)}
    blocks = {k: _numbers(table[n], n, source) for n, k in keys.items() if k not in ignored}
    if not (blocks and len(table)):
        raise UserError(f"{source} holds neither images' bytes nor feature vectors.")
    columns = [
        f"{key}{number}" if block.shape[1] > 1 else key
        for key, block in blocks.items()
        for number in range(block.shape[1])
    ]
    values = np.concatenate(list(blocks.values()), axis=1)
    return Vectors(values, columns, _entries(rows, labels_of(table, schema)))


def _numbers(column: pa.ChunkedArray, name: str, source: Place) -> np.ndarray:
    """[row, width], of a column of numbers or of equally long lists."""
    try:
        cells = column.to_numpy()
        values = np.stack(cells) if pa.types.is_nested(column.type) else cells[:, None]
        return np.asarray_chkfinite(values, np.float32).reshape(len(cells), -1)
    except (ValueError, TypeError):
        raise UserError(
            f"{source}: the column '{name}' does not hold finite numbers, as many in each row. "
            "Correct it, or remove the column."
        ) from None


def labelled_rows(vectors: Vectors) -> tuple[list[int], dict[str, set[str]], list[Skipped]]:
    """The rows that have a class, each class's parts, and the other rows."""
    rows = [number for number, entry in enumerate(vectors.entries) if entry.label]
    if not rows:
        raise UserError("No row of the table has a class. Give it a column named 'label'.")
    parts = by_rows([(str(row), vectors.entries[row]) for row in rows]).parts
    unlabelled = (entry.path for entry in vectors.entries if not entry.label)
    return rows, parts, [Skipped(path=name, reason="it has no label") for name in unlabelled]


def write_vectors(vectors: Vectors, folder: Place, origin: Origin) -> None:
    rows, parts, skipped = labelled_rows(vectors)
    values, entries = vectors.values[rows], [vectors.entries[row] for row in rows]
    classes, numbers = np.unique([str(entry.label) for entry in entries], return_inverse=True)
    hashes, shards = pixel_hashes(values), list[str]()
    for start in range(0, len(rows), step := rows_per_shard(values.shape[1:], 4)):
        here = slice(start, start + step)
        names, groups = ([getattr(e, key) for e in entries[here]] for key in ("path", "group"))
        labels = numbers[here].tolist()
        shards.append(
            write_shard(folder, len(shards), values[here], labels, names, hashes[here], groups)
        )
    content = content_fingerprint(classes.tolist(), numbers, hashes.view(f"S{HASH_BYTES}")[:, 0])
    split = default_split(classes.tolist(), parts)
    Manifest(
        kind="vectors",
        fingerprint=fingerprint(content, [entry.group for entry in entries]),
        shape=values.shape[1:],
        columns=vectors.columns,
        shards=shards,
        classes=classes.tolist(),
        split=split,
        default_split=split,
        origin=origin,
        skipped=skipped,
    ).write(folder)
