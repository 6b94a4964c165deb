"""Read Parquet files of images, as Hugging Face's `datasets` writes them."""

import json
import math
import posixpath
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import pyarrow as pa

from .errors import UserError
from .label_tables import GROUPS, LABELS, group_in, parts_in
from .split_files import PART_NAMES
from .tables import column_key, first_of
from .text import composed

_ROWS_AT_ONCE = 8


class Row(NamedTuple):
    name: str
    content: bytes
    label: str
    group: str
    part: str


def looks_like_parquet(name: str) -> bool:
    return name.lower().endswith(".parquet")


@contextmanager
def opened_parquet(content: Any, name: str) -> Iterator[Any]:
    """`content` is a buffer. What goes wrong within the block is blamed on the file."""
    import pyarrow.parquet as pq

    try:
        yield pq.ParquetFile(pa.BufferReader(content))
    except (pa.ArrowException, json.JSONDecodeError, IndexError) as error:
        raise UserError(
            f"{name} is not a readable Parquet file ({error}). Copy it again."
        ) from error


def image_column(schema: pa.Schema) -> str | None:
    def holds_bytes(kind: pa.DataType) -> bool:
        if pa.types.is_struct(kind):
            return "bytes" in kind.names
        return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)

    return next((field.name for field in schema if holds_bytes(field.type)), None)


def label_column(schema: pa.Schema) -> str | None:
    by_key = {column_key(name): name for name in schema.names}
    return by_key.get(first_of((*LABELS, "labels", "finelabel"), list(by_key)))


def labels_of(batch: Any, schema: pa.Schema) -> list[str]:
    """As text, with numbers replaced by the names in the file's metadata. Empty for none."""
    if not (column := label_column(schema)):
        return [""] * len(batch)
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    names = described.get("info", {}).get("features", {}).get(column, {}).get("names")

    def text(label: Any) -> str:
        if isinstance(label, list | dict):
            raise UserError(f"The column '{column}' holds several labels a row. Give each one.")
        if isinstance(label, float):  # A data frame turns whole numbers into these, for a gap.
            label = None if math.isnan(label) else int(label) if label.is_integer() else label
        if names and isinstance(label, int):
            label = names[label] if label >= 0 else None
        return "" if label is None else composed(str(label).strip())

    return list(map(text, batch[column].to_pylist()))


def text_rows(file: Any, keys: Collection[str], name: str) -> list[tuple[str, dict[str, str]]]:
    """As a CSV table's: where each row is, and its cells in the columns `keys`."""
    wanted = [column for column in file.schema_arrow.names if column_key(column) in keys]
    columns = {column_key(key): cells for key, cells in file.read(wanted).to_pydict().items()}
    return [
        (f"{name}#{n}", {key: str(c[n]).strip() for key, c in columns.items() if c[n] is not None})
        for n in range(file.metadata.num_rows)
    ]


def image_rows(content: Any, name: str) -> Iterator[Row]:
    """None if the file has no column of images. Its name may say its part: train-00000-of-2."""
    words = re.findall("[a-z]+", name.lower())
    named = next((word for word in reversed(words) if word in PART_NAMES), "")
    with opened_parquet(content, name) as file:
        if not (column := image_column(schema := file.schema_arrow)):
            return
        about = text_rows(file, {*GROUPS, "split"}, name)
        wanted = list(filter(None, [column, label_column(schema)]))
        batches = file.iter_batches(_ROWS_AT_ONCE, columns=wanted)
        pairs = (zip(b[column].to_pylist(), labels_of(b, schema), strict=True) for b in batches)
        rows = zip(chain.from_iterable(pairs), about, parts_in(about, named), strict=True)
        for (image, label), (where, cells), part in rows:
            image = image if isinstance(image, dict) else {"bytes": image}
            own = posixpath.basename(image.get("path") or "")
            called = f"{where}:{own}" if own else where
            yield Row(called, image["bytes"] or b"", label, group_in(cells), part)
