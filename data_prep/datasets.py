"""Store a torch dataset, such as torchvision's or learn2learn's."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, Protocol

import numpy as np
from PIL import Image

from .errors import UserError
from .files import Place
from .images import RESIZE, fitted
from .progress import Event, Report
from .splits import default_split
from .store import (
    HASH_BYTES,
    Manifest,
    Origin,
    content_fingerprint,
    pixel_hashes,
    rows_per_shard,
    write_shard,
)


class Dataset(Protocol):
    """Each item is (image, label)."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Any: ...


def origin_of(dataset: Dataset, size: int) -> Origin:
    return Origin(source=type(dataset).__name__, signature="", size=size, resize=RESIZE)


def write_dataset(dataset: Dataset, folder: Place, size: int, report: Report) -> None:
    """In this process, since a dataset need not survive being sent to another."""
    numbers: dict[str, int] = {}
    shards, labels = list[str](), list[int]()
    items, hashes, channels = _items(dataset, size), [], 1
    while chunk := list(islice(items, rows_per_shard((size, size, 3), 1))):
        names, pixels = zip(*chunk, strict=True)
        paths = [f"{name}/item {number}" for number, name in enumerate(names, len(labels))]
        own = [numbers.setdefault(name, len(numbers)) for name in names]
        rows = np.stack(np.broadcast_arrays(*pixels))
        hashes.append(pixel_hashes(pixels))
        shards.append(write_shard(folder, len(shards), rows, own, paths, hashes[-1]))
        labels += own
        channels = max(channels, rows.shape[-1])
        report(Event("prepare", len(labels), len(dataset)))
    if not shards:
        raise UserError("The dataset is empty.")
    classes, every = list(numbers), np.concatenate(hashes).view(f"S{HASH_BYTES}")[:, 0]
    split = default_split(classes, {})
    Manifest(
        kind="pixels",
        fingerprint=content_fingerprint(classes, np.array(labels), every),
        shape=(size, size, channels),
        shards=shards,
        classes=classes,
        split=split,
        default_split=split,
        origin=origin_of(dataset, size),
    ).write(folder)


def _items(dataset: Dataset, size: int) -> Iterator[tuple[str, np.ndarray]]:
    names = getattr(dataset, "classes", None)
    if names is not None and len(set(map(str, names))) < len(names):
        names = [f"{number} {name}" for number, name in enumerate(names)]  # As ImageNet's cranes.
    for index in range(len(dataset)):
        item = dataset[index]
        try:
            image, label = item[:2]
            yield _name(label, names), fitted(as_image(image), size)
        except (TypeError, ValueError, IndexError, RuntimeError) as error:
            raise UserError(
                f"Item {index} of the dataset cannot be used: {error}. Each must be (image, "
                "label), with a PIL image, or an array or tensor of bytes or of floats in 0..1."
            ) from error


def _name(label: Any, names: Sequence[Any] | None) -> str:
    if isinstance(label, str):
        return label
    # A label may be a tensor, and learn2learn keeps some as floats.
    if (number := int(label)) != label or number < 0:
        raise ValueError(f"its label {label} is not a class's number")
    return str(number if names is None else names[number])


def as_image(image: Any) -> Image.Image:
    if isinstance(image, Image.Image):
        return image
    pixels = np.asarray(image)
    if pixels.ndim == 3 and pixels.shape[0] in (1, 3) and pixels.shape[-1] not in (1, 3):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.dtype == np.uint16:
        pixels = pixels / 65535
    if pixels.dtype != np.uint8:
        # learn2learn's miniImageNet holds bytes as floats.
        scale = 1 if pixels.max() > 1 and (pixels == pixels.round()).all() else 255
        if not 0 <= pixels.min() <= scale * pixels.max() <= 255.01:
            raise ValueError("its values lie outside 0..1, so leave out Normalize")
        pixels = (scale * pixels).round().astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
