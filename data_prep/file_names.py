"""Which of a source's files are read, by their names."""

import os

from .images import looks_like_image
from .parquet import looks_like_parquet
from .tables import looks_like_table


def is_data(name: str) -> bool:
    return looks_like_table(name) or looks_like_parquet(name)


def is_wanted(name: str) -> bool:
    return looks_like_image(name) or is_data(name)


def is_hidden(part: str) -> bool:
    return part.startswith(".") or part == "__MACOSX"


def printable_name(name: str) -> str:
    return os.fsencode(name).decode(errors="backslashreplace")


def wanted_name(member: str) -> str | None:
    parts = [
        p for p in printable_name(member).replace("\\", "/").split("/") if p not in ("", ".", "..")
    ]
    wanted = parts and is_wanted(parts[-1]) and not any(map(is_hidden, parts))
    return "/".join(parts) if wanted else None
