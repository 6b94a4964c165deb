"""Read what classes mean: a table of attributes, a file of word vectors, or descriptions."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

import numpy as np

from .errors import UserError
from .layout import loosely
from .numbers import numbers_of
from .tables import Table, first_of, read_table_file
from .text import composed

Value = TypeVar("Value")
_NAMES = ("class", "classname", "label", "name", "category")
_TEXTS = ("description", "text", "definition")


def words_of(name: str) -> str:
    """A class's name as one would say it: 001.Black_footed_Albatross, AnnualCrop."""
    bare = re.sub(r"(^|/)\d+\.(?=\D)", " ", name)
    return " ".join(re.sub(r"(?<=[a-z])(?=[A-Z])|[_/-]", " ", bare).lower().split())


def read_attributes(file: Path, classes: Iterable[str]) -> dict[str, np.ndarray]:
    """A vector for each of `classes` that the table has: a row is a class and its numbers."""
    table, column = _with_names(file, ())
    rows = list(table.rows)
    # By name, so that a trained model meets the same vectors in a table that was rearranged.
    values = numbers_of(rows, sorted(set(table.columns) - {column}), table)
    named = ((where, row[column], each) for (where, row), each in zip(rows, values, strict=True))
    return _matched(named, classes)


def read_descriptions(file: Path, classes: Iterable[str]) -> dict[str, str]:
    table, column = _with_names(file, _TEXTS)
    text = first_of(_TEXTS, table.columns)
    return _matched(((at, row[column], row[text]) for at, row in table.rows if row[text]), classes)


def read_word_vectors(file: Path, classes: Iterable[str]) -> dict[str, np.ndarray]:
    """From a text file such as GloVe's: a name's own vector, or else its words' mean."""
    words = {name: words_of(name).split() for name in classes}
    wanted = {word for each in words.values() for word in (*each, "_".join(each))}
    found: dict[str, np.ndarray] = {}
    width = 0
    with file.open(encoding="utf-8-sig", errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            word, *rest = line.split(None, 1) or [""]
            # A word in lower case is preferred to the same with capitals.
            if (key := word.lower()) not in wanted or (key in found and key != word):
                continue
            try:
                found[key] = np.array("".join(rest).split(), np.float32)
                if len(found[key]) != (width := width or len(found[key])) or width < 2:
                    raise ValueError(f"{len(found[key])} numbers")
                np.asarray_chkfinite(found[key])
            except ValueError as error:
                raise UserError(
                    f"{file}, line {number} is not a word and its vector ({error}). Give a text "
                    "file in GloVe's format, or name an attribute table *.csv."
                ) from None
    vectors = {
        name: [found[whole]] if (whole := "_".join(each)) in found else _known(each, found)
        for name, each in words.items()
    }
    return {name: np.mean(each, axis=0) for name, each in vectors.items() if each}


def _known(words: list[str], found: dict[str, np.ndarray]) -> list[np.ndarray]:
    return [found[word] for word in words if word in found]


def _with_names(file: Path, others: tuple[str, ...]) -> tuple[Table, str]:
    def is_header(columns: list[str]) -> object:
        rest = first_of(others, columns) if others else sum(map(bool, columns)) > 1
        return rest and first_of(_NAMES, columns)

    if not (table := read_table_file(file, is_header)):
        rest = f"'{others[0]}'" if others else "one for each attribute"
        raise UserError(
            f"{file} has no header row with the columns 'class' and {rest}. "
            "Add one, and save it as CSV UTF-8."
        )
    return table, first_of(_NAMES, table.columns)


def _matched(rows: Iterable[tuple[str, str, Value]], classes: Iterable[str]) -> dict[str, Value]:
    """By a class's exact name, or else by its last folder's, whatever the case and spacing."""
    exact: dict[str, Value] = {}
    loose: dict[str, list[Value]] = {}
    for where, spelt, value in rows:
        if (name := composed(spelt).replace("\\", "/")) in exact:
            raise UserError(f"{where}: the class '{name}' has a row already. Keep one.")
        exact[name] = value
        loose.setdefault(loosely(name), []).append(value)
    found = {}
    for name in classes:
        alike = loose.get(loosely(name)) or loose.get(loosely(name.rpartition("/")[2]), [])
        if name in exact or len(alike) == 1:
            found[name] = exact.get(name, alike[0])
    return found
