"""Read Parquet files of images, as Hugging Face's `datasets` writes them."""

import json
import math
import posixpath
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import pyarrow as pa

from .errors import UserError
from .label_tables import LABELS
from .split_files import PART_NAMES
from .tables import column_key, first_of

_ROWS_AT_ONCE = 8


class Row(NamedTuple):
    name: str
    content: bytes
    label: str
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
        return "" if label is None else unicodedata.normalize("NFC", str(label).strip())

    return list(map(text, batch[column].to_pylist()))


def image_rows(content: Any, name: str) -> Iterator[Row]:
    """None if the file has no column of images. Its name may say its part: train-00000-of-2."""
    words = re.findall("[a-z]+", name.lower())
    part = next((PART_NAMES[word] for word in reversed(words) if word in PART_NAMES), "")
    with opened_parquet(content, name) as file:
        if not (column := image_column(schema := file.schema_arrow)):
            return
        wanted = list(filter(None, [column, label_column(schema)]))
        batches = file.iter_batches(_ROWS_AT_ONCE, columns=wanted)
        rows = (zip(b[column].to_pylist(), labels_of(b, schema), strict=True) for b in batches)
        for number, (image, label) in enumerate(pair for pairs in rows for pair in pairs):
            image = image if isinstance(image, dict) else {"bytes": image}
            own = posixpath.basename(image.get("path") or "")
            yield Row(f"{name}#{number}{f':{own}' * bool(own)}", image["bytes"] or b"", label, part)
