"""Decode a source's images into a store's shards, and write its manifest."""

import numpy as np

from .cluster import need_ray
from .errors import UserError
from .files import Place
from .labelling import Labelling
from .progress import Report
from .schema import fingerprint
from .sources import SourceFile
from .splits import default_split, resolve_split
from .store import HASH_BYTES, Manifest, Origin, content_fingerprint


def write_images(
    images: list[SourceFile],
    layout: Labelling,
    folder: Place,
    origin: Origin,
    split: str | None,
    report: Report,
) -> None:
    classes = sorted(set(layout.class_of.values()))
    if split:
        resolve_split(split, classes)  # A split that does not fit is refused before decoding.
    number = {name: position for position, name in enumerate(classes)}
    labels = [(number[layout.class_of[i.name]], layout.group_of.get(i.name, "")) for i in images]

    need_ray()
    from .sharding import write_shards  # Ray Data takes seconds to import.

    shards = write_shards(images, labels, origin.size, folder, report)
    skipped = [entry for shard in shards for entry in shard.skipped]
    if not (written := [shard for shard in shards if shard.name]):
        raise UserError(
            f"No image in {origin.source} could be read. {skipped[0].path}: {skipped[0].reason}."
        )
    skipped += layout.skipped
    kept = np.concatenate([shard.labels for shard in written])
    hashes = np.frombuffer(b"".join(shard.hashes for shard in written), f"S{HASH_BYTES}")
    content, own = content_fingerprint(classes, kept, hashes), default_split(classes, layout.parts)
    Manifest(
        kind="pixels",
        fingerprint=fingerprint(content, layout.group_of) if layout.group_of else content,
        shape=(origin.size, origin.size, max(shard.channels for shard in written)),
        shards=[shard.name for shard in written],
        classes=classes,
        split=own,
        default_split=own,
        origin=origin,
        skipped=sorted(skipped, key=lambda entry: entry.path),
        tables=layout.tables,
    ).write(folder)
