"""Open any source, through a store under METASHOT_HOME if it is none itself."""

from collections.abc import Sequence
from pathlib import Path

from .cluster import ray_scope
from .errors import UserError
from .files import Place, home, locked
from .prepare import current_store, locate, usual_size
from .progress import Report, note, silent
from .reading import UNLABELLED
from .schema import fingerprint
from .several import Source, join
from .splits import resolve_split
from .store import (
    Store,
    is_store,
)

_MOST_NAMED = 5


def open_source(
    source: str | Path | None, size: int | None, split: str | None, report: Report = silent
) -> Source:
    """The store for any source, prepared under METASHOT_HOME if need be, and its class split."""
    path, split = locate(source, split)
    if is_store(path):
        store = Store(path)
        if store.manifest.kind == "features":
            raise UserError(f"{path} holds cached features. Give the images that they came from.")
        if store.manifest.kind == "pixels" and size not in (None, store.manifest.origin.size):
            raise UserError(
                f"The store {path} holds {store.manifest.origin.size} px images, and {size} px "
                f"are needed. Prepare the source again with --size {size}."
            )
    else:
        size = size or usual_size(source, split)
        with locked(target := _own_folder(path, size)):
            store = current_store(path, target, size, split, report)
    if skipped := store.manifest.skipped:
        more = f", and {len(skipped) - _MOST_NAMED} more that `metashot prepare` lists"
        named = "; ".join(f"{entry.path!r} ({entry.reason})" for entry in skipped[:_MOST_NAMED])
        report(note(f"Skipped {named}{more if len(skipped) > _MOST_NAMED else ''}."))
    if not split:
        return Source(store, store.manifest.split)
    return Source(store, resolve_split(split, store.manifest.classes, store.class_sizes()))


def open_unlabelled(
    source: str, size: int, columns: Sequence[str] = (), report: Report = silent
) -> Store:
    """All of a source's images whatever their folders, or all its vectors of these `columns`."""
    path, _ = locate(source, None)
    if is_store(path):
        return open_source(str(path), size, None).store
    target = _own_folder(path, size, UNLABELLED)
    with locked(target):
        return current_store(path, target, size, None, report, labelled=False, columns=columns)


def open_sources(
    pairs: Sequence[tuple[str | None, str | None]], size: int | None, report: Report = silent
) -> Source:
    """Each source with its split, all at `size` or else at the first one's, and read as one."""
    for source, split in pairs:
        locate(source, split)  # A mistake in the last costs no decoding of the first.
    opened: list[Source] = []
    with ray_scope():
        for source, split in pairs:
            opened.append(open_source(source, size, split, report))
            size = opened[0].store.manifest.origin.size
    return join(opened)


def _own_folder(source: Place, size: int, *kind: str) -> Place:
    return home() / "stores" / f"{source.name[:40]}-{size}px-{fingerprint(str(source), *kind)[:8]}"
