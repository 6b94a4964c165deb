"""Find the image that a table's row names."""

import posixpath
from collections import defaultdict
from functools import cached_property

from .errors import UserError
from .images import looks_like_image
from .label_tables import Entry
from .sources import SourceFile
from .text import composed


def _key(path: str) -> str:
    return composed(posixpath.normpath(path))


def _stem(path: str) -> str:
    return posixpath.splitext(path)[0] if looks_like_image(path) else path


class Matcher:
    """By its path from the table; or else where one path ends in the other, extension or not."""

    def __init__(self, images: list[SourceFile]) -> None:
        self._images = images

    @cached_property
    def _by_path(self) -> dict[str, SourceFile]:
        return {_key(image.name): image for image in self._images}

    @cached_property
    def _by_ending(self) -> dict[str, list[str]]:
        """By the last part of the path, and by the last two. Many folders may hold a 1.jpg."""
        found = defaultdict(list)
        for path in self._by_path:
            parts = _stem(path).split("/")
            for ending in {parts[-1], "/".join(parts[-2:])}:
                found[ending].append(path)
        return found

    def names(self, table: str, entry: Entry) -> list[str]:
        """Several only if they are copies: downloads often hold a folder twice."""
        # train.csv may mean the images in train/.
        for folder in (posixpath.dirname(table), posixpath.splitext(table)[0]):
            if image := self._by_path.get(_key(posixpath.join(folder, entry.path))):
                return [image.name]
        wanted = _key(entry.path)
        parts, bare = _stem(wanted).split("/"), not looks_like_image(wanted)
        near = self._by_ending.get("/".join(parts[-2:])) or self._by_ending.get(parts[-1], [])
        found = sorted(
            self._by_path[path] for path in near if _fit(_stem(path) if bare else path, wanted)
        )
        if other := next((each for each in found[1:] if each.read() != found[0].read()), None):
            raise UserError(
                f"{entry.where}: '{entry.path}' could be '{found[0].name}' or '{other.name}'. "
                f"Write its path from the table's folder{', with its extension' if bare else ''}."
            )
        return [image.name for image in found]


def _fit(one: str, other: str) -> bool:
    return f"/{one}".endswith(f"/{other}") or other.endswith(f"/{one}")
