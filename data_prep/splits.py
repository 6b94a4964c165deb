"""Which classes train, which validate and which test."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib.resources import files
from typing import Any, Literal

import yaml

from .errors import UserError, some
from .files import expanded
from .layout import loosely
from .schema import Schema, fingerprint
from .split_files import read_split_file

Part = Literal["train", "val", "test"]
PARTS: tuple[Part, ...] = ("train", "val", "test")
DEFAULT = "default"
ALL = "all"
"""The split in which every class is a test class."""


class Split(Schema):
    """Three lists of class names. A class in none of them is never used."""

    name: str
    train: list[str] = []
    val: list[str] = []
    test: list[str] = []

    @classmethod
    def of(cls, name: str, parts: Mapping[str, str | None]) -> "Split":
        """Build a split from each class's part."""
        members = {part: sorted(c for c in parts if parts[c] == part) for part in PARTS}
        return cls.model_validate({"name": name, **members})

    def sizes(self) -> dict[str, int]:
        return {part: len(getattr(self, part)) for part in PARTS}


@cache
def published() -> dict[str, Any]:
    """The published splits' definitions, by name."""
    return yaml.safe_load(files(__package__).joinpath("published_splits.yaml").read_bytes())


def is_named(split: str) -> bool:
    """Whether `split` is one of metashot's own, and so no file."""
    return split == ALL or split in published()


def check_split(split: str, overlap: bool = True) -> None:
    """Refuse a split that names nothing, before any image is decoded."""
    if is_named(split):
        return
    if not expanded(split).is_file():
        raise UserError(
            f"The split '{split}' is neither a file nor one of {', '.join(published())}, {ALL}."
        )
    read_split_file(expanded(split), overlap)


def resolve_split(split: str, classes: list[str], images: Sequence[int] | None = None) -> Split:
    """Apply a published split or a split file to a source's classes, which have so many `images`.

    A file may put a class in two parts. The leak check decides whether a run goes on with that.
    """
    check_split(split)
    if split == ALL:
        return Split(name=ALL, test=classes)
    if split in published():
        return _published_split(split, classes, images)
    file = expanded(split)
    parts = read_split_file(file, overlap=True)
    if missing := parts.keys() - set(classes):
        raise UserError(
            f"{file} lists classes that the source lacks: {some(missing)}. "
            f"The source has {some(classes)}. Correct the names or remove those rows."
        )
    members = {part: sorted(name for name in parts if part in parts[name]) for part in PARTS}
    return Split.model_validate({"name": file.name, **members})


def default_split(classes: list[str], folders: Mapping[str, set[str]]) -> Split:
    """The source's own train, val and test folders if no class is in two; else 64:16:20.

    `folders` gives the parts whose folders hold each class.
    """
    # Sorting by hash is a shuffle that no library upgrade can change.
    shuffled = sorted(classes, key=fingerprint)

    def held_out(share: float, total: int) -> int:
        return max(round(share * total), min(5, total // 3))  # Room for 5-way episodes.

    found = set().union(*folders.values())
    if {"train", "test"} <= found and all(len(folders.get(c, ())) == 1 for c in classes):
        parts = {name: min(folders[name]) for name in classes}
        if "val" not in found:
            train = [name for name in shuffled if parts[name] == "train"]
            parts |= dict.fromkeys(train[: held_out(0.2, len(train))], "val")
        return Split.of("folders", parts)
    test, val = held_out(0.2, len(classes)), held_out(0.16, len(classes))
    order = ["test"] * test + ["val"] * val + ["train"] * (len(classes) - test - val)
    return Split.of(DEFAULT, dict(zip(shuffled, order, strict=True)))


def _published_split(name: str, classes: list[str], images: Sequence[int] | None) -> Split:
    def key(entry: str) -> str:
        return loosely(entry).casefold()

    definition = published()[name]
    listed = {key(entry): part for part in PARTS for entry in definition.get(part, "").split()}

    def part_of(class_name: str) -> str | None:
        folder, _, own = class_name.rpartition("/")
        if name == "cub":
            number = re.match(r"(\d{3})\.", own)
            return ("test", "train", "val", "train")[int(number[1]) % 4] if number else None
        if name == "crop-diseases":
            return "test" if "___" in own else None
        # Omniglot's classes go by their alphabet, and FC100's may lie under their superclass.
        return next(filter(None, (listed.get(key(k)) for k in (class_name, folder, own))), None)

    parts = {class_name: part_of(class_name) for class_name in classes}
    _refuse_doubles(name, [one for one in classes if parts[one]])
    split = Split.of(name, parts)
    sizes = list(split.sizes().values())
    if not any(sizes):
        raise UserError(
            f"None of the source's classes ({some(classes)}) is in the split '{name}'. "
            "For other data, give a split file, or data.split=null for the seeded default."
        )
    # A score on part of a benchmark, or on more, must not pass for a score on the benchmark.
    found, expected = sizes, definition["sizes"]
    if images is not None and "images" in definition:
        held = sum(count for one, count in zip(classes, images, strict=True) if parts[one])
        found, expected = [*found, held], [*expected, definition["images"]]
    if found == expected:
        return split
    fewer = all(ours <= theirs for ours, theirs in zip(found, expected, strict=True))
    return split.model_copy(update={"name": f"{name} ({'subset' if fewer else 'other images'})"})


def _refuse_doubles(name: str, classes: list[str]) -> None:
    """Two folders of one class would be two ways of an episode."""
    depth, first = 2 if name.startswith("omniglot") else 1, dict[str, str]()
    for one in classes:
        if (other := first.setdefault(loosely("/".join(one.split("/")[-depth:])), one)) != one:
            raise UserError(
                f"'{other}' and '{one}' are one class of {name}. Give as the source the one "
                "folder that holds each class once."
            )


def benchmark_of(split: Split) -> str | None:
    """The published split that this is, whole or not."""
    name = re.sub(r" \((subset|other images)\)$", "", split.name)
    return name if name in published() else None


def all_classes(classes: list[str], images: Sequence[int]) -> Split:
    """Every class as a test class, under the name of the test set that they are, if any."""
    for name, definition in published().items():
        if definition["sizes"] == [0, 0, len(classes)]:
            with suppress(UserError):
                if (split := _published_split(name, classes, images)).test == classes:
                    return split
    return Split(name=ALL, test=classes)
