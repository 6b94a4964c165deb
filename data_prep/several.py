"""Several stores, read as one."""

from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np

from .errors import UserError
from .schema import fingerprint
from .splits import PARTS, Split, benchmark_of
from .store import Store

_SEPARATOR = "::"


class Source(NamedTuple):
    store: Store
    split: Split

    @property
    def name(self) -> str:
        """The benchmark, or else the file or folder that the images came from."""
        return benchmark_of(self.split) or PurePosixPath(self.store.manifest.origin.source).name


class Joined(Store):
    """The rows of stores of one image size, end to end. A class is named SOURCE::CLASS."""

    def __init__(self, sources: list[Source]) -> None:
        names, stores = [source.name for source in sources], [source.store for source in sources]
        if len(set(names)) < len(sources):
            names = [f"{number} {name}" for number, name in enumerate(names, 1)]
        self.sources = dict(zip(names, sources, strict=True))

        def named(each: list[list[str]]) -> list[str]:
            pairs = zip(names, each, strict=True)
            return [f"{name}{_SEPARATOR}{one}" for name, classes in pairs for one in classes]

        parts = {part: named([getattr(s.split, part) for s in sources]) for part in PARTS}
        split = Split.model_validate({"name": " + ".join(s.split.name for s in sources), **parts})
        manifests = [store.manifest for store in stores]
        if any(manifest.columns != manifests[0].columns for manifest in manifests):
            raise UserError("Sources must all be images, or all be tables with the same columns.")
        joined = {
            "fingerprint": fingerprint(*(manifest.fingerprint for manifest in manifests)),
            "shape": max(manifest.shape for manifest in manifests),
            "classes": named([manifest.classes for manifest in manifests]),
            "split": split,
            "skipped": [entry for manifest in manifests for entry in manifest.skipped],
        }
        self.folder, self.manifest = stores[0].folder, manifests[0].model_copy(update=joined)
        self._take([shard for store in stores for shard in store.shards])

        sizes = list(map(len, stores))
        firsts = np.cumsum([0, *(len(manifest.classes) for manifest in manifests[:-1])])
        self.labels += np.repeat(firsts, sizes).astype(self.labels.dtype)
        if self.groups is not None:  # One source's patient 7 is not another's.
            self.groups += np.repeat(np.arange(len(stores)), sizes) * 2 * len(self)


def join(sources: list[Source]) -> Source:
    if len(sources) == 1:
        return sources[0]
    joined = Joined(sources)
    return Source(joined, joined.manifest.split)


def sources_of(store: Store, split: Split) -> dict[str, Source]:
    """By name."""
    whole = Source(store, split)
    return store.sources if isinstance(store, Joined) else {whole.name: whole}


def source_and_class(name: str) -> tuple[str, str]:
    """The two halves of a joined store's class. Any other has no source."""
    source, _, own = name.rpartition(_SEPARATOR)
    return source, own
