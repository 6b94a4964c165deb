"""A classifier's support set, in the form that its model takes. No file is needed after this."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from ...data_prep.errors import UserError, did_you_mean
from ...data_prep.progress import Event, Report
from ...data_prep.store import Skipped, pixel_hashes
from ...data_prep.text import composed
from ...methods.method import Method
from ..features import images_at_once
from .arrays import arrays_of
from .inputs import Item


@dataclass(frozen=True)
class Examples:
    names: list[str]
    labels: list[str]
    hashes: list[str]
    inputs: Tensor
    """[example, ...]: features, or pixels as bytes for a method that adapts its backbone."""

    @cached_property
    def classes(self) -> list[str]:
        return list(dict.fromkeys(self.labels))

    def __add__(self, other: "Examples") -> "Examples":
        """Copies within a class count once, and a name that is taken gets the hash added."""
        taken, pairs = set(self.names), zip(other.names, other.hashes, strict=True)
        names = self.names + [f"{n} ({own[:8]})" if n in taken else n for n, own in pairs]
        labels, hashes = self.labels + other.labels, self.hashes + other.hashes
        parts = [each.inputs for each in (self, other) if each.names] or [self.inputs]
        first = {pair: n for n, pair in reversed(list(enumerate(zip(labels, hashes, strict=True))))}
        return Examples(names, labels, hashes, torch.cat(parts)).only(sorted(first.values()))

    def without(self, names: Iterable[str]) -> "Examples":
        """Each of `names` is a class or an example."""
        unwanted, own = set(map(composed, names)), list(map(composed, self.names))
        for name in sorted(unwanted - {*own, *self.labels}):
            hint = did_you_mean(name, [*self.classes, *own])
            raise UserError(f"The classifier has no class or example '{name}'. {hint}")
        pairs = enumerate(zip(own, self.labels, strict=True))
        return self.only([number for number, pair in pairs if unwanted.isdisjoint(pair)])

    def only(self, positions: list[int]) -> "Examples":
        names, labels, hashes = (
            [one[n] for n in positions] for one in (self.names, self.labels, self.hashes)
        )
        return Examples(names, labels, hashes, self.inputs[positions])


NO_EXAMPLES = Examples([], [], [], torch.zeros(0))


def device_of(method: Method) -> torch.device:
    return method.backbone.mean.device


def as_images(inputs: Tensor) -> Tensor:
    """Bytes [image, side, side, channel] as a backbone takes them. Anything else is ready."""
    return inputs.movedim(-1, 1) / 255 if inputs.dtype == torch.uint8 else inputs


def batches_of(
    items: list[Item], method: Method, stage: str, report: Report
) -> Iterator[tuple[list[Item | Skipped], list[np.ndarray], Tensor]]:
    """A few at a time: what became of each, the arrays that were read, and their `inputs`."""
    backbone, device = method.backbone, device_of(method)
    pairs, done = zip(items, arrays_of(items, backbone.preprocessing), strict=True), 0
    report(Event(stage, 0, len(items)))
    while chunk := list(islice(pairs, images_at_once(backbone, device))):
        arrays = [array for _, array in chunk if not isinstance(array, Skipped)]
        inputs = _stacked(arrays) if arrays else torch.zeros(0)
        if arrays and not method.adapts_backbone:
            with torch.no_grad():
                inputs = backbone(as_images(inputs.to(device))).cpu()
        yield (
            [array if isinstance(array, Skipped) else item for item, array in chunk],
            arrays,
            inputs,
        )
        report(Event(stage, done := done + len(chunk), len(items)))


def _stacked(arrays: Iterable[np.ndarray]) -> Tensor:
    """Grey images get three channels, so that any two batches have one shape."""
    each = [a.repeat(3, axis=-1) if a.shape[2:] == (1,) else a for a in arrays]
    return torch.from_numpy(np.stack(each))


def read_examples(
    items: list[Item], method: Method, report: Report
) -> tuple[Examples, list[Skipped]]:
    outcomes, hashes, inputs = list[Item | Skipped](), list[str](), []
    for batch, arrays, made in batches_of(items, method, "support", report):
        outcomes += batch
        hashes += [digest.tobytes().hex() for digest in pixel_hashes(arrays)]
        if arrays:
            inputs.append(made)
    kept = [each for each in outcomes if isinstance(each, Item)]
    names, labels = [item.name for item in kept], [item.label for item in kept]
    examples = Examples(names, labels, hashes, torch.cat(inputs or [NO_EXAMPLES.inputs]))
    return examples, [each for each in outcomes if isinstance(each, Skipped)]
