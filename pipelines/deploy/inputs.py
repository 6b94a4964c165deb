"""Whatever a user hands to a classifier, as a list of named items."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ...data_prep.errors import UserError, some
from ...data_prep.files import place, scratch
from ...data_prep.progress import Report
from ...data_prep.reading import labelled_images
from ...data_prep.sources import SourceFile, is_source, is_table
from ...data_prep.store import is_store
from ...data_prep.text import composed
from ...data_prep.vectors import Vectors, labelled_rows, read_vectors
from ...methods.backbones.backbone import Preprocessing

Input = Any
"""A path, a file's bytes, a PIL image, or an array: an image, or a vector for a model of those."""
Labelled = str | Path | Mapping[Any, Input | Sequence[Input]]
"""A source with labels, or inputs by class."""


class Item(NamedTuple):
    name: str
    content: Any
    """A `SourceFile`, an `Input` that is no path, or why it is `Skipped`."""
    label: str = ""


def vector_columns(support: Labelled) -> list[str]:
    """If these are feature vectors and no images, their columns."""
    if isinstance(support, str | os.PathLike):
        vectors = read_vectors(place(os.fspath(support)))
        return vectors.columns if vectors else []
    first: Any = next(iter(_by_class(support).values()), None)
    if isinstance(first, list | tuple) and first and not isinstance(first[0], Image.Image):
        shape = np.shape(first[0])
    elif len(shape := tuple(getattr(first, "shape", ()))) != 2 or "uint8" in str(first.dtype):
        return []
    elif shape[0] == shape[1] and 0 <= first.min() <= first.max() <= 1:
        raise UserError(
            "A square array in 0..1 could be one grey image or a class's feature vectors. Give "
            "the image as [array], or the vectors as list(array)."
        )
    else:
        shape = shape[1:]
    return [str(number) for number in range(shape[0])] if len(shape) == 1 else []


def _by_class(support: Any) -> Mapping[Any, Any]:
    if not isinstance(support, Mapping):
        raise UserError("The support must be one path, or a dictionary of examples by class.")
    return support


def into_classes(item: Item, classes: set[str]) -> Item:
    """A folder that holds only Greek/alpha reads as the class alpha. This puts that right."""
    folders = composed(item.name).split("/")[:-1]
    longer = ("/".join(folders[start:]) for start in range(len(folders)))
    found = (name for name in longer if name in classes and name.endswith(f"/{item.label}"))
    return item._replace(label=next(found, item.label))


def check_paths(inputs: Any) -> None:
    """So that a mistyped one is found before a model is loaded."""
    for one in inputs if isinstance(inputs, list | tuple) else [inputs]:
        if isinstance(one, str | os.PathLike) and not place(os.fspath(one)).exists():
            raise UserError(f"'{one}' does not exist. Check the path.")


@contextmanager
def labelled_items(support: Labelled, given: Preprocessing, report: Report) -> Iterator[list[Item]]:
    with _Lister(given, report) as lister:
        if isinstance(support, str | os.PathLike):
            yield lister.source(support, labelled=True)
            return
        found = []
        for label, each in _by_class(support).items():
            if not (composed(label) and (items := lister.items(each, f"{label}/"))):
                raise UserError(f"The class '{label}' needs a name and at least one example.")
            found += [item._replace(label=composed(label)) for item in items]
        yield found


@contextmanager
def unlabelled_items(inputs: Any, given: Preprocessing, report: Report) -> Iterator[list[Item]]:
    with _Lister(given, report) as lister:
        yield lister.items(inputs)


class _Lister(ExitStack):
    """Archives stay unpacked until it is closed."""

    def __init__(self, given: Preprocessing, report: Report) -> None:
        super().__init__()
        self._given, self._report = given, report

    def items(self, inputs: Any, prefix: str = "") -> list[Item]:
        if hasattr(inputs, "columns"):
            raise UserError("Give a data frame's numbers as an array, or save it as a table.")
        found = []
        for number, one in enumerate([inputs] if self._is_one(inputs) else inputs):
            is_path = isinstance(one, str | os.PathLike)
            found += self.source(one) if is_path else [Item(f"{prefix}#{number}", one)]
        return found

    def source(self, text: Any, labelled: bool = False) -> list[Item]:
        source, columns = place(os.fspath(text)), self._given.columns
        check_paths(text)
        if is_store(source):
            raise UserError(f"{text} is a store. Give the images that it was prepared from.")
        if vectors := read_vectors(source, () if labelled else columns):
            return self._rows(vectors, text, labelled)
        if columns:
            raise UserError(f"This model takes a table of {some(columns)}, and {text} is none.")
        if not (labelled or is_source(source)):
            return [Item(str(text), SourceFile.of(source, str(text)))]
        spool = self.enter_context(scratch()) / "spool"
        images, layout = labelled_images(source, spool, self._report, labelled)
        # A file's name should lead to it from the working directory, as the user's path does.
        folder = "" if labelled else os.path.dirname(text) if is_table(source) else text  # noqa: PTH120
        named = partial(os.path.join, folder)
        found = [Item(named(one.name), one, layout.class_of[one.name]) for one in images]
        return found + [Item(named(entry.path), entry) for entry in layout.skipped]

    def _rows(self, vectors: Vectors, table: object, labelled: bool) -> list[Item]:
        if not self._given.columns:
            raise UserError(f"This model takes images, and {table} holds feature vectors.")
        values = vectors.ordered(self._given.columns, table)
        rows, _, skipped = labelled_rows(vectors) if labelled else (range(len(values)), {}, [])
        found = [
            Item(vectors.entries[n].path, values[n], vectors.entries[n].label or "") for n in rows
        ]
        if labelled:
            found.sort(key=lambda item: item.label)
        return found + [Item(entry.path, entry) for entry in skipped]

    def _is_one(self, inputs: Any) -> bool:
        if isinstance(inputs, str | bytes | os.PathLike | Image.Image):
            return True
        shape = tuple(getattr(inputs, "shape", ()))
        if self._given.columns:
            is_list = isinstance(inputs, list | tuple) and inputs
            return isinstance(inputs[0], int | float) if is_list else len(shape) == 1
        return len(shape) == 2 or (len(shape) == 3 and (shape[-1] <= 4 or shape[0] in (1, 3)))
