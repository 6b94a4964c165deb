"""Find what a test would share with training, and stop unless that is intended."""

from collections import Counter
from collections.abc import Iterable
from itertools import combinations
from typing import Literal, NamedTuple

import numpy as np

from ..data_prep.errors import UserError, some
from ..data_prep.layout import loosely
from ..data_prep.several import Source, source_and_class, sources_of
from ..data_prep.splits import PARTS, benchmark_of, published
from .families import folder_of, keeps_to_alphabets
from .sampler import EpisodeSampler

Policy = Literal["stop", "drop", "allow"]
"""`drop` leaves an image out of the earlier of two parts, and stops for any other leak."""


class Leak(NamedTuple):
    what: str
    droppable: bool = False


def settle(leaks: Iterable[Leak], policy: Policy) -> list[str]:
    """What to stamp on the scores."""
    left = [leak for leak in leaks if not (leak.droppable and policy == "drop")]
    if left and policy != "allow":
        remedy = "Give a data.split that keeps them apart."
        if all(leak.droppable for leak in left):
            remedy = "Remove the copies, or set leaks=drop to use each in the later part alone."
        raise UserError(
            f"Leak: {'; '.join(leak.what for leak in left)}. {remedy} If this is intended, "
            "set leaks=allow, which is stamped on the score."
        )
    return [leak.what for leak in left]


def split_leaks(source: Source, policy: Policy) -> list[Leak]:
    """Classes and identical images that are in two parts."""
    store, split = source
    homonyms = _homonyms(source)
    leaks = [
        Leak(f"{first} and {second} share {_counted(shared, 'class')}: {some(shared)}")
        for first, second in combinations(PARTS, 2)
        if (shared := _same_classes(getattr(split, first), getattr(split, second), homonyms))
    ]
    if not len(early := np.flatnonzero(store.leaks(split))):
        return leaks
    # For each copy, the row that keeps the image: a test row if there is one.
    val, test = (store.positions(getattr(split, part)) >= 0 for part in PARTS[1:])
    later = np.flatnonzero((val | test) & np.isin(store.hashes, store.hashes[early]))
    keeper = {store.hashes[row]: row for row in later[np.argsort(test[later], kind="stable")]}
    pairs = np.array([(row, keeper[store.hashes[row]]) for row in early])
    pairs = pairs[store.labels[pairs[:, 0]] != store.labels[pairs[:, 1]]]  # Or it is the class.
    if policy != "allow":
        pairs = pairs[~_published_copies(source, pairs)]
    if len(pairs):
        shown = zip(*(store.paths(rows) for rows in pairs[:3].T), strict=True)
        listed = ", ".join(f"'{one}' = '{other}'" for one, other in shown)
        more = f" and {len(pairs) - 3} more" if len(pairs) > 3 else ""
        leaks.append(Leak(f"two parts share {_counted(pairs, 'image')}: {listed}{more}", True))
    return leaks


def model_leaks(classes: list[str], images: np.ndarray, test: EpisodeSampler) -> list[Leak]:
    """What a model that was trained or validated on `classes` and `images` (ids) has seen."""
    pool, leaks = test.pool, []
    verb = "the model was trained or validated on"
    if shared := _same_classes(classes, pool.classes, _homonyms(Source(pool.store, pool.split))):
        leaks.append(Leak(f"{verb} {_counted(shared, 'test class')}, by name: {some(shared)}"))
    if len(rows := pool.rows[np.isin(pool.image_ids(), images)]):
        holders = {
            pool.store.manifest.classes[label] for label in np.unique(pool.store.labels[rows])
        }
        example = pool.store.paths(rows[:1])[0]
        leaks.append(
            Leak(f"{verb} {_counted(rows, 'test image')}, such as '{example}', of {some(holders)}")
        )
    return leaks or alphabet_leaks(classes, test)


def alphabet_leaks(classes: list[str], test: EpisodeSampler) -> list[Leak]:
    """Episodes within an alphabet ask for new alphabets, not only for new characters."""
    if not keeps_to_alphabets(test.protocol, benchmark_of(test.pool.split)):
        return []
    tested = {folder_of(test.pool.classes[position]) for position in test.families.classes}
    shared = tested & set(map(folder_of, classes)) - {""}
    what = f"training or validation saw {_counted(shared, 'test alphabet')}: {some(shared)}"
    return [Leak(what)] if shared else []


def _same_classes(seen: list[str], tested: list[str], homonyms: set[str]) -> list[str]:
    """Those of `tested` that have the name of one in `seen`, whatever its case and spacing."""
    exact = {source_and_class(name)[1] for name in seen}
    loose = {loosely(name) for name in exact - homonyms}
    leaves = {name.rpartition("/")[2] for name in loose}

    def is_seen(name: str) -> bool:
        folder, _, leaf = loosely(name).rpartition("/")
        # people/girl is girl, but greek/alpha is not coptic/alpha.
        alike = {loosely(name), leaf} & loose if folder else leaf in leaves
        return name in exact or (name not in homonyms and bool(alike))

    return [name for name in tested if is_seen(source_and_class(name)[1])]


def _definitions(source: Source) -> list[dict]:
    names = (benchmark_of(each.split) for each in sources_of(*source).values())
    return [published()[name] for name in names if name]


def _homonyms(source: Source) -> set[str]:
    return {name for each in _definitions(source) for name in each.get("homonyms", "").split()}


def _published_copies(source: Source, pairs: np.ndarray) -> np.ndarray:
    """[pair]: whether a benchmark is known to hold it. It knows their number, too."""
    known = {k: v for each in _definitions(source) for k, v in each.get("copies", {}).items()}
    names = [source_and_class(name)[1].rpartition("/")[2] for name in source.store.manifest.classes]
    keys = [" ".join(sorted(names[label] for label in pair)) for pair in source.store.labels[pairs]]
    found = Counter(keys)
    return np.array([found[key] <= known.get(key, 0) for key in keys], bool)


def _counted(things: list[str] | set[str] | np.ndarray, noun: str) -> str:
    plural = noun + ("es" if noun.endswith("s") else "s")
    return f"{len(things)} {noun if len(things) == 1 else plural}"
