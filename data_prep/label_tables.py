"""What the rows of a table say about images: their class, their group and their part."""

import posixpath
from functools import partial
from typing import NamedTuple

from .errors import UserError
from .split_files import PART_NAMES
from .splits import published
from .tables import first_of, read_table
from .text import composed

PATHS = [
    "path",
    *(f"{a}{b}" for a in ("file", "image", "img") for b in ("path", "name", "file", "")),
    *("imageid", "imgid", "imageindex"),
]
LABELS = ("label", "class", "classname", "category", "dx", "findinglabels")
GROUPS = [
    f"{kind}{ending}"
    for kind in ("group", "patient", "subject", "case", "video", "lesion")  # Wider ones first.
    for ending in ("id", "name", "")
    if ending == "id" or kind in ("group", "patient", "video")
]
_NO_GROUP = ("", "na", "n/a", "nan", "null", "none", "unknown", "-", "?")


class Entry(NamedTuple):
    where: str
    """The table and the line."""
    path: str
    label: str | None
    """None if the table has no labels, and empty if it gives this image none."""
    group: str
    part: str


class Listing(NamedTuple):
    name: str
    entries: list[Entry]
    summary: str
    """Which columns were read."""


def read_listing(content: bytes, name: str) -> Listing:
    """It has no entries unless the table has a column of paths, and labels or groups."""
    stem = posixpath.splitext(posixpath.basename(name))[0]
    # Kaggle's sample_submission.csv gives every test image a made-up label.
    if "submission" in stem.casefold() or not (table := read_table(content, name, _is_header)):
        return Listing(name, [], f"{name}: not used")
    path, label = (first_of(names, table.columns) for names in (PATHS, LABELS))
    groups = [column for column in GROUPS if column in table.columns]
    one_hot, findings = _one_hot(table.columns), published()["chestx"]["test"].split()

    def label_of(row: dict[str, str]) -> str | None:
        if label == "findinglabels":  # ChestX keeps the images with exactly one of its findings.
            return row[label] if row[label] in findings else ""
        if label == "dx":  # HAM10000's are ISIC's, in lower case.
            return row[label].upper()
        if label:
            return composed(row[label])
        ones = [name for name in one_hot if row[name.lower()].startswith("1")]
        return (ones[0] if len(ones) == 1 else "") if one_hot else None

    rows = list(table.rows)
    entries = [
        Entry(where, row[path].replace("\\", "/"), label_of(row), group_in(row, groups), part)
        for (where, row), part in zip(rows, parts_in(rows, stem), strict=True)
    ]
    read = [f"labels in '{label}'"] if label else ["ISIC's labels"] if one_hot else []
    read += [f"groups in '{column}'" for column in groups]
    return Listing(name, entries, f"{name}: {len(entries)} rows, {', '.join(read)}")


def parts_in(rows: list[tuple[str, dict[str, str]]], default: str = "") -> list[str]:
    """Each row's, or none. A column `split` that names some parts must name only those."""
    parts = [PART_NAMES.get(row.get("split", default).casefold(), "") for _, row in rows]
    odd = [
        (at, r) for (at, r), part in zip(rows, parts, strict=True) if r.get("split") and not part
    ]
    if odd and any(parts):
        where, row = odd[0]
        raise UserError(
            f"{where}: the split '{row['split']}' is not train, val or test. "
            "Correct it, or rename the column."
        )
    return parts


def group_in(row: dict[str, str], columns: list[str] = GROUPS) -> str:
    """That of the first of `columns` that has a value."""
    known = (column for column in columns if row.get(column, "").casefold() not in _NO_GROUP)
    return next((f"{c.removesuffix('id')} {row[c].removesuffix('.0')}" for c in known), "")


def listed_paths(content: bytes, name: str) -> list[Entry]:
    """Of any table that has a column of them."""
    if not (table := read_table(content, name, partial(first_of, PATHS))):
        raise _no_rows(name)
    column = first_of(PATHS, table.columns)
    return [Entry(at, row[column].replace("\\", "/"), None, "", "") for at, row in table.rows]


def required_listing(content: bytes, name: str) -> Listing:
    found = read_listing(content, name)
    if not found.entries or found.entries[0].label is None:
        raise _no_rows(name)
    return found


def _no_rows(name: str) -> UserError:
    return UserError(
        f"{name} has no rows under a header with the columns 'path' and 'label'. "
        "Add one, and save it as CSV UTF-8."
    )


def _one_hot(columns: list[str]) -> list[str]:
    """ISIC 2018 has a column for each class."""
    classes = published()["isic"]["test"].split()
    return classes if {name.lower() for name in classes} <= set(columns) else []


def _is_header(columns: list[str]) -> bool:
    says = first_of((*LABELS, *GROUPS), columns) or _one_hot(columns)
    predicted = {"probability", "error"} <= set(columns)  # What `metashot predict` writes.
    return bool(first_of(PATHS, columns) and says and not predicted)
