"""Read a table's cells as numbers, with a decimal point or a decimal comma."""

import re
from collections.abc import Sequence

import numpy as np

from .errors import UserError
from .tables import Row, Table

_TRUTHS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_GROUPED = re.compile(r"-?[1-9]\d{0,2}(,\d{3})+")


def numbers_of(rows: Sequence[Row], columns: list[str], table: Table) -> np.ndarray:
    """float32 [row, column]. Columns without a name, such as a data frame's index, are left out."""
    columns = [column for column in columns if column]
    if not rows:
        raise UserError(f"{table.name} has no rows under its header.")
    found = np.empty((len(rows), len(columns)), np.float32)
    # The first cell with a point, with a comma, and with a comma that cannot part thousands.
    marks: dict[str, str] = {}
    for number, (where, row) in enumerate(rows):
        cells = [row[column] for column in columns]
        if "." in (whole := "".join(cells)):
            marks.setdefault("point", where)
        if "," in whole:
            marks.setdefault("comma", where)
            if any("," in cell and not _GROUPED.fullmatch(cell) for cell in cells):
                marks.setdefault("decimal", where)
        try:
            found[number] = np.asarray_chkfinite(cells, np.float32)
        except ValueError:
            found[number] = [_number(row[column], column, where) for column in columns]
    if "comma" in marks and ("point" in marks or "decimal" not in marks):
        raise UserError(
            f"{marks['comma']}: a comma in a number could mark decimals or thousands. "
            "Write the numbers with a decimal point, and no mark between thousands."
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
