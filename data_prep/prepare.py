"""Turn a source into a store, once."""

import socket
from collections.abc import Sequence
from typing import cast

from .cluster import ray_scope
from .datasets import Dataset, origin_of, write_dataset
from .downloads import BENCHMARKS, fetch
from .errors import UserError, some
from .files import Place, locked, place, scratch, staged_folder
from .image_store import write_images
from .images import RESIZE
from .labelling import RULES
from .progress import Report, silent
from .reading import UNLABELLED, labelled_images
from .schema import fingerprint
from .sources import signature
from .splits import check_split, published, resolve_split
from .store import (
    LARGEST_SIZE,
    MANIFEST,
    SHARDS,
    SMALLEST_SIZE,
    Origin,
    Store,
    is_store,
)
from .vectors import read_vectors, write_vectors

DEFAULT_SIZE = 84
_GLYPH_SIZE = 28


def prepare(
    source: str | Place | Dataset,
    store: str | Place,
    size: int | None = None,
    split: str | None = None,
    report: Report = silent,
) -> Store:
    """Decode a folder, an archive, a table, a benchmark or a torch dataset into the folder `store`.

    Nothing is decoded if `store` already holds this source, unchanged, at this size. `split` is a
    published split's name or a file; without one the classes get the seeded default.
    """
    if size is not None and not SMALLEST_SIZE <= size <= LARGEST_SIZE:
        raise UserError(f"The size must be from {SMALLEST_SIZE} to {LARGEST_SIZE}, not {size}.")
    if split is not None:
        check_split(split, overlap=False)
    path = None
    if isinstance(source, str | Place):
        path, split = locate(source, split)
        if is_store(path):
            raise UserError(f"{path} is a store already. Use it as it is: data.source={path}")
    target, size = place(store), size or usual_size(source if path else None, split)
    with locked(target):
        if path:
            prepared = current_store(path, target, size, split, report)
        else:
            prepared = _dataset_store(cast(Dataset, source), target, size, report)
        manifest = prepared.manifest
        chosen = manifest.default_split or manifest.split
        if split is not None:
            chosen = resolve_split(split, manifest.classes, prepared.class_sizes())
        if chosen != manifest.split:
            prepared.manifest = manifest.model_copy(update={"split": chosen})
            prepared.manifest.write(target)
    return prepared


def usual_size(*names: object) -> int:
    sizes = {name: split["size"] for name, split in published().items() if "size" in split}
    sizes["glyphs"] = _GLYPH_SIZE
    return next((sizes[name] for name in map(str, names) if name in sizes), DEFAULT_SIZE)


def locate(source: str | Place | None, split: str | None) -> tuple[Place, str | None]:
    """The source on disk, downloaded if it names a benchmark, and the split that it implies."""
    if split is not None:
        check_split(split)
    if source is not None and place(source).exists():
        return place(source), split
    name = str(source or split)
    if name in BENCHMARKS:
        return fetch(name), split or (name if name in published() else None)
    if name in published():
        raise UserError(
            f"metashot cannot download {name}. Give your copy: data.source=PATH data.split={name}."
        )
    absent = f"The source '{source}' does not exist, as seen from {socket.gethostname()}"
    problem = absent if source else "There is no data.source"
    raise UserError(
        f"{problem}. Give a folder of class folders, a zip or tar archive, a table, a store, "
        f"or one of {', '.join(BENCHMARKS)}."
    )


def current_store(
    source: Place,
    target: Place,
    size: int,
    split: str | None,
    report: Report,
    labelled: bool = True,
    columns: Sequence[str] = (),
) -> Store:
    """Built if it is missing or outdated. Unless `labelled`, all is in one class."""
    # Only parsing a table shows that it holds vectors, which a store of them can spare.
    last = Store(target) if is_store(target) else None
    if (
        last
        and (held := last.manifest.columns)
        and last.manifest.origin == _origin(source, size, held)
    ):
        return last
    vectors = read_vectors(source, columns)
    if vectors and not labelled:
        entries = [entry._replace(label=UNLABELLED, part="") for entry in vectors.entries]
        vectors = vectors._replace(entries=entries)
    origin = _origin(source, size, vectors.columns if vectors else [])
    if last and last.manifest.origin == origin:
        return last
    _check_target(target, origin.source)
    with staged_folder(target) as staging, scratch() as spare, ray_scope():
        if vectors:
            write_vectors(vectors, staging, origin)
        else:
            images, layout = labelled_images(source, spare / "spool", report, labelled)
            write_images(images, layout, staging, origin, split, report)
    return Store(target)


def _origin(source: Place, size: int, columns: list[str]) -> Origin:
    """Of a table of vectors, if it has such `columns`."""
    stamp = fingerprint(signature(source, alone=bool(columns)), RULES)
    size, resize = (len(columns), "") if columns else (size, RESIZE)
    return Origin(source=str(source), signature=stamp, size=size, resize=resize)


def _dataset_store(dataset: Dataset, target: Place, size: int, report: Report) -> Store:
    _check_target(target, origin_of(dataset, size).source)
    with staged_folder(target) as staging:
        write_dataset(dataset, staging, size, report)
    return Store(target)


def _check_target(target: Place, source: str) -> None:
    """Refuse a target that holds anything but a store of this source."""
    # On S3, an interrupted build leaves shards.
    ours = {shard.name for shard in target.glob(SHARDS)}
    if is_store(target):
        if (other := Store(target).manifest.origin.source) != source:
            raise UserError(
                f"{target} is the store of another source, {other}. "
                "Choose another folder, or delete that one."
            )
        ours.add(MANIFEST)
    if target.is_file():
        raise UserError(f"{target} is a file. A store needs a new or empty folder.")
    if foreign := {entry.name for entry in target.glob("*")} - ours - {".DS_Store"}:
        raise UserError(
            f"{target} holds files that are no part of a store: {some(foreign)}. "
            "Choose a new or empty folder."
        )
