"""Read a user's table of class and split."""

from collections import defaultdict
from pathlib import Path

from .errors import UserError
from .tables import read_table_file
from .text import composed

PART_NAMES = {
    **dict.fromkeys(["train", "training", "base"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing", "novel"], "test"),
}


def read_split_file(file: Path, overlap: bool = False) -> dict[str, set[str]]:
    """Each listed class's parts, of train, val and test. Only with `overlap` may it have two."""
    table = read_table_file(file, {"class", "split"}.issubset)
    if not table:
        raise UserError(
            f"{file} has no header row with the columns 'class' and 'split'. "
            "Add one, and save it as CSV UTF-8."
        )
    parts: dict[str, set[str]] = defaultdict(set)
    for where, row in table.rows:
        name = composed(row["class"]).replace("\\", "/").strip("/")
        part = PART_NAMES.get(row["split"].casefold())
        if not name or part is None:
            raise UserError(
                f"{where}: expected a class and one of train, val or test, "
                f"but found '{row['class']}' and '{row['split']}'."
            )
        if not overlap and (other := parts[name] - {part}):
            raise UserError(
                f"{where}: the class '{name}' is in both {min(other)} and {part}. "
                "Keep one of the two rows."
            )
        parts[name].add(part)
    if not parts:
        raise UserError(f"{file} lists no classes under its header.")
    return dict(parts)
