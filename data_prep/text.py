"""Compare users' names, and put them on a terminal or in a spreadsheet."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from rich.cells import cell_len


def composed(name: object) -> str:
    """With its accents in one form. macOS writes file names in the other."""
    return unicodedata.normalize("NFC", str(name))


def printable(text: str) -> str:
    """With line breaks and a terminal's control codes spelt out."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def no_formula(cell: object) -> object:
    """So that a spreadsheet shows it as text."""
    return re.sub(r"^(?=\s*[=+\-@])", "'", printable(cell)) if isinstance(cell, str) else cell


def aligned(rows: Iterable[Sequence[str]]) -> str:
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    padded = (
        [cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        for row in cells
    )
    return "\n".join("  ".join(row).rstrip() for row in padded)
