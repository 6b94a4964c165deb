"""Read a CSV or TSV file as people save it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from .errors import UserError

_MOST_ROWS_ABOVE_HEADER = 100
_MOST_BYTES = 2**28
Row = tuple[str, dict[str, str]]
"""Its file and line, and its cells by column."""


class Table(NamedTuple):
    name: str
    separator: str
    columns: list[str]
    """Their letters and digits alone, in lower case."""
    rows: Iterator[Row]
    """Those that are filled."""


def looks_like_table(name: str) -> bool:
    return name.lower().endswith((".csv", ".tsv"))


def first_of(choices: Iterable[str], columns: list[str]) -> str:
    return next((choice for choice in choices if choice in columns), "")


def check_table_size(name: object, length: int) -> None:
    if length > _MOST_BYTES:
        raise UserError(f"The table {name} is over 256 MiB. Give a smaller one, or Parquet.")


def read_table_file(file: Path, is_header: Callable[[list[str]], object]) -> Table | None:
    check_table_size(file, file.stat().st_size)
    return read_table(file.read_bytes(), str(file), is_header)


def read_table(content: bytes, name: str, is_header: Callable[[list[str]], object]) -> Table | None:
    """What lies under the first row that `is_header` accepts, or None if there is no such row."""
    text = content.decode("utf-8-sig", "replace")
    for separator in ",;\t|":
        lines = io.StringIO(text, newline="")
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        above = (list(map(column_key, cells)) for cells in islice(reader, _MOST_ROWS_ABOVE_HEADER))
        try:
            columns = next(filter(is_header, above), None)
        except csv.Error:
            continue
        if not columns:
            continue
        if "\ufffd" in text:
            raise UserError(f"{name} is not a UTF-8 table. Save it as CSV UTF-8.")
        if twice := next((name for name, n in Counter(columns).items() if name and n > 1), None):
            raise UserError(f"{name} has two columns named '{twice}'. Rename one.")
        return Table(
            name, separator, columns, _rows(lines, separator, name, reader.line_num, columns)
        )
    return None


def _rows(
    lines: Iterator[str], separator: str, name: str, above: int, columns: list[str]
) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    blank, where = dict.fromkeys(columns, ""), f"{name}, line {above + 1}"
    try:
        for cells in reader:
            if "".join(cells[len(columns) :]).strip():
                raise UserError(
                    f"{where} has more cells than the header. Quote any that hold a '{separator}'."
                )
            if "".join(cells).strip():
                yield where, blank | dict(zip(columns, map(str.strip, cells), strict=False))
            where = f"{name}, line {above + reader.line_num + 1}"
    except csv.Error as error:
        raise UserError(f"{where}: {error}. Check the quotes.") from None


def column_key(cell: str) -> str:
    return re.sub(r"[\W_]+", "", cell.casefold())
