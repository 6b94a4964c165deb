"""Read a table's cells as numbers, with a decimal point or a decimal comma."""

import re
from collections.abc import Sequence

import numpy as np

from .errors import UserError
from .tables import Row, Table

_TRUTHS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_GROUPED = re.compile(r"-?[1-9]\d{0,2}([.,]\d{3})+")


def numbers_of(rows: Sequence[Row], columns: list[str], table: Table) -> np.ndarray:
    """float32 [row, column]. Columns without a name, such as a data frame's index, are left out."""
    columns = [column for column in columns if column]
    if not rows:
        raise UserError(f"{table.name} has no rows under its header.")
    found = np.empty((len(rows), len(columns)), np.float32)
    # For each mark, the first row that has it, and whether it must be one of decimals.
    first, decimal = dict[str, str](), {"." if table.separator != ";" else ""}
    for number, (where, row) in enumerate(rows):
        cells = [row[column] for column in columns]
        whole = "".join(cells)
        for mark in (mark for mark in ".," if mark in whole):
            first.setdefault(mark, where)
            if mark not in decimal and any(mark in c and not _GROUPED.fullmatch(c) for c in cells):
                decimal.add(mark)
        try:
            found[number] = np.asarray_chkfinite(cells, np.float32)
        except ValueError:
            found[number] = [_number(row[column], column, where) for column in columns]
    if len(first) > 1 or first.keys() - decimal:
        mark = "comma" if "," in first else "point"
        raise UserError(
            f"{first.get(',') or first['.']}: a {mark} in a number could mark decimals or "
            "thousands. Save it with commas between cells, and no mark between thousands."
        )
    return found


def _number(cell: str, column: str, where: str) -> float:
    text = _TRUTHS.get(cell.casefold(), cell).replace(",", ".").replace("\N{MINUS SIGN}", "-")
    try:
        value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
        if abs(value) <= np.finfo(np.float32).max:
            return value
    except ValueError:
        pass
    raise UserError(
        f"{where}: the column '{column}' holds '{cell}', which is not a finite number. "
        "Correct it, or remove the column."
    )
