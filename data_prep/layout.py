"""Work out each image's class from the folders that it lies in."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from .split_files import PART_NAMES
from .text import composed

Folder = tuple[str, ...]

# Words that mark a top folder as a division of the data, not as part of a class's name.
_DIVISIONS = {*PART_NAMES, "background", "eval", "evaluation", "holdout"}
_CONTAINERS = {*_DIVISIONS, "image", "images", "img", "imgs", "input"}
# CUB, EuroSAT and PlantVillage come with other renderings of their images, beside the main folder.
_RENDERINGS = {
    "segmentations": "images",
    "images_cropped": "images",
    "EuroSATallBands": "EuroSAT",
    "EuroSAT_MS": "EuroSAT_RGB",
    "grayscale": "color",
    "segmented": "color",
}


class Layout(NamedTuple):
    class_of: dict[str, str]
    """By image name. Images that lie beside the class folders are absent."""
    parts: dict[str, set[str]]
    """For each class, which of the train, val and test folders hold it."""


def find_layout(names: Iterable[str]) -> Layout:
    """A class is the path of an image's folder, less wrapper folders and `train/`-like ones."""
    folder_of = {name: tuple(name.split("/")[:-1]) for name in names}
    paths = _unwrap({folder: folder for folder in _main(set(folder_of.values()))})
    division: dict[Folder, str] = {}
    nested = {folder: path for folder, path in paths.items() if len(path) > 1}
    marked = {path[0]: _division(path[0]) for path in nested.values()}
    count = sum(map(bool, marked.values()))
    # Beside train/ and test/, an extra/ is a division too. A lone train/ beside bus/ is not.
    beside = sum(len(path) == 1 and not _division(path[0]) for path in paths.values())
    if (count == len(marked) == 1 and beside < 2) or count >= max(2, len(marked) / 2):
        division = {folder: marked[path[0]] for folder, path in nested.items()}
        paths = _unwrap({folder: _below(path) for folder, path in nested.items()})
    classes = {f: composed("/".join(path)) for f, path in paths.items()}
    parts = defaultdict(set)
    for folder, name in classes.items():
        if part := PART_NAMES.get(division.get(folder, "")):
            parts[name].add(part)
    return Layout({n: classes[f] for n, f in folder_of.items() if f in classes}, dict(parts))


def holds_no_class(folders: set[str], alone: bool = True) -> bool:
    """Whether these are only places to keep images in, such as images_001 or train.

    With `alone` there are no others, so a single one is no class either.
    """
    return (alone and len(folders) < 2) or all(
        _CONTAINERS & set(_words(name)) for name in folders - {""}
    )


def loosely(name: str) -> str:
    """What is left of a class's name without its case and spacing. A letter keeps its case."""
    words = re.sub(r"[\s_-]+", " ", name).strip()
    return words.casefold() if len(name.rpartition("/")[2]) > 2 else name


def _main(folders: set[Folder]) -> set[Folder]:
    """Without the class folders that repeat a main folder's in another rendering."""
    mains = {folder[-2:] for folder in folders if len(folder) > 1}
    return {
        folder
        for folder in folders
        if len(folder) < 2 or (_RENDERINGS.get(folder[-2]), folder[-1]) not in mains
    }


def _words(name: str) -> list[str]:
    return [word.casefold() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def _division(name: str) -> str:
    """The word that marks `name` as a division, as in seg_train or TestSet, or nothing."""
    return next((word for word in _words(name) if word in _DIVISIONS), "")


def _below(path: Folder) -> Folder:
    """Without the division's folder, which unpacking an archive often doubles."""
    return path[2:] if len(path) > 2 and path[0] == path[1] else path[1:]


def _unwrap(paths: dict[Folder, Folder]) -> dict[Folder, Folder]:
    """Drop the leading folders that all paths share, and the paths that this uses up."""
    paths = {folder: path for folder, path in paths.items() if path}
    if len({path[0] for path in paths.values()}) == 1 and max(map(len, paths.values())) > 1:
        return _unwrap({folder: path[1:] for folder, path in paths.items()})
    return paths
