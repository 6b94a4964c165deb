"""Episodes as a pure function of seed, split and index."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from ..data_prep.errors import UserError, some
from ..data_prep.several import sources_of
from .counts import fewest_classes, shots_and_queries
from .draws import Draw, Sampler, distinct, uniforms
from .episodes import PADDING
from .families import Families, families_of, folder_of
from .picking import pick_apart
from .pool import Pool
from .protocol import Protocol

_TRIES = 20


class ProtocolSampler(Sampler):
    """Draws a protocol's episodes, at its first number of shots."""

    def __init__(self, pool: Pool, protocol: Protocol, seed: int, stream: str) -> None:
        super().__init__(pool, seed, stream)
        self.protocol, self.padded = protocol.each()[0], protocol.fewest_shots is not None

    def batch(self, wanted: int) -> int:
        """How many tasks one call may take. Those of a call have one shape."""
        return 1 if self.protocol.variable else wanted


class EpisodeSampler(ProtocolSampler):
    """Independent episodes. `keys` is the section of the recipe that shapes them."""

    def __init__(self, pool: Pool, protocol: Protocol, seed: int, keys: str = "protocol") -> None:
        super().__init__(pool, protocol, seed, pool.part)
        self._keys = keys
        self.labelled = pool.labelled(protocol.labelled_share)
        self.groups = pool.groups if protocol.groups else None
        sources = families_of(pool, protocol)
        self.families = Families(sources, protocol, pool.turns)
        names = " and ".join(sources_of(pool.store, pool.split))
        self._where = f"the {pool.part} split ({pool.split.name}) of {names}"
        self._check_classes(sources)
        self._check_images()
        if self.groups is not None:
            self._check_groups()

    @property
    def fewest_images(self) -> tuple[int, int]:
        """The support and the queries that every class must be able to give."""
        protocol = self.protocol
        return (1, 1) if protocol.variable else (protocol.first_shots, protocol.queries)

    def draw(self, indices: Sequence[int]) -> Draw:
        randoms = self.generators("items", indices)
        if self.groups is not None:
            return Draw.joined(map(self._grouped, randoms))
        seeds, classes = uniforms(randoms), self.families.choose(randoms)
        owners = classes // self.pool.turns
        shots, queries = shots_and_queries(self.protocol, randoms, self.labelled[owners])
        picks = self._pick_at_once(randoms, owners, shots, queries)
        sizes = self.labelled[owners, None]
        wanted = uniforms(randoms, owners.shape[1], self.protocol.unlabelled or 0)
        others = distinct(wanted, self.pool.counts[owners, None] - sizes)
        unlabelled = self.pool.starts[owners, None] + sizes + others
        return self._arrange(classes, shots, queries, picks, unlabelled, seeds)

    def _grouped(self, random: Generator) -> Draw:
        for _ in range(_TRIES):  # Groups that span classes can make some of them a bad match.
            if draw := self.deal(random, classes := self.families.choose([random])):
                return draw
        raise self._inseparable(classes[0] // self.pool.turns)

    def deal(
        self, random: Generator, classes: np.ndarray, free: np.ndarray | None = None
    ) -> Draw | None:
        """One task of `classes` [1, class], from the images that are `free`, if those suffice."""
        pool, owners = self.pool, classes // self.pool.turns
        sizes = self.labelled[owners]
        shots, queries = shots_and_queries(self.protocol, [random], sizes)

        def images(firsts: np.ndarray, counts: np.ndarray) -> list[np.ndarray]:
            each = (np.arange(a, a + n) for a, n in zip(firsts[0], counts[0], strict=True))
            return [one if free is None else one[free[one]] for one in each]

        members = images(pool.starts[owners], sizes)
        if (list(map(len, members)) < np.minimum(shots + queries, sizes)).any():
            return None
        if (picks := self._pick(random, members, shots[0], queries[0])) is None:
            return None
        others = images(pool.starts[owners] + sizes, pool.counts[owners] - sizes)
        unlabelled = np.array(
            [[random.permutation(o)[: self.protocol.unlabelled or 0] for o in others]]
        )
        return self._arrange(classes, shots, queries, picks[None], unlabelled, uniforms([random]))

    def _slots(self, shots: np.ndarray, queries: np.ndarray) -> int:
        """The most images that a class can need, whichever other tasks are in the batch."""
        protocol = self.protocol
        if protocol.variable:
            return int((shots + queries).max())
        sharing = protocol.ways if protocol.concentration else 1
        return protocol.first_shots + protocol.queries * sharing

    def _pick_at_once(
        self, randoms: list[Generator], owners: np.ndarray, shots: np.ndarray, queries: np.ndarray
    ) -> np.ndarray:
        """Images [task, class, slot]: the class's support, and then its queries."""
        uniform = uniforms(randoms, owners.shape[1], self._slots(shots, queries))
        sizes, slots = self.labelled[owners, None], np.arange((shots + queries).max())
        picks = distinct(uniform[..., : len(slots)], sizes)
        if sizes.min() < len(slots):  # In a class that runs out a query repeats, never a support.
            first = shots[..., None]
            again = np.where(slots < sizes, slots, first + (slots - first) % (sizes - first))
            picks = np.take_along_axis(picks, again, axis=-1)
        return self.pool.starts[owners, None] + picks

    def _pick(
        self, random: Generator, members: list[np.ndarray], shots: np.ndarray, queries: np.ndarray
    ) -> np.ndarray | None:
        """One task's images [class, slot] from `members`, if they suffice. It may lower `shots`."""
        spare = (np.array(list(map(len, members))) - shots).clip(1, self.protocol.queries)
        needed, variable = np.minimum(queries, spare), self.protocol.variable
        if not (found := pick_apart(random, members, self.groups, shots, needed, variable)):
            return None
        picks = np.zeros((len(members), (shots + queries).max()), np.int64)
        for way, (support, askable) in enumerate(found):
            shots[way] = len(support)
            picks[way] = np.append(support, np.resize(askable, picks.shape[1] - len(support)))
        return picks

    def _arrange(
        self,
        classes: np.ndarray,
        shots: np.ndarray,
        queries: np.ndarray,
        picks: np.ndarray,
        unlabelled: np.ndarray,
        seeds: np.ndarray,
    ) -> Draw:
        """Lay out images `picks` and `unlabelled` [task, class, slot] as each task's items."""
        protocol, turns, tasks = self.protocol, self.pool.turns, len(classes)
        ways = classes.shape[1] if protocol.variable else protocol.known_classes
        items, unlabelled = (i * turns + classes[..., None] % turns for i in (picks, unlabelled))
        numbers = np.arange(classes.shape[1])[:, None]
        labels = np.broadcast_to(np.where(numbers < ways, numbers, PADDING), items.shape)
        slots = np.arange(items.shape[-1])
        supports = slots < shots[..., None]
        asks = ~supports & (slots < (shots + queries)[..., None])
        support, given = items[supports], labels[supports]
        if self.padded:
            real = np.arange(protocol.first_shots) < shots[..., None]
            support = np.repeat(items[..., :1], protocol.first_shots, axis=-1)
            support[real], given = items[supports], np.where(real, numbers, PADDING)
        parts = support, given, items[asks], labels[asks], unlabelled
        support, given, query, answers, unlabelled = (part.reshape(tasks, -1) for part in parts)
        return Draw(classes[:, :ways], support, given, query, answers, unlabelled, seeds)

    def _check_classes(self, sources: list[list[np.ndarray]]) -> None:
        if self.protocol.name == "within-alphabet" and not all(map(folder_of, self.pool.classes)):
            raise UserError(
                f"within-alphabet needs classes in parent folders, such as Greek/alpha, and "
                f"{self._where} has {some(self.pool.classes, 2)}. Choose another protocol."
            )
        if sources and all(self.families.sources):
            return
        short = next(
            (s for s, kept in zip(sources, self.families.sources, strict=True) if not kept), []
        )
        most = max(map(len, short), default=0) * self.pool.turns
        within = " in its largest alphabet" if len(short) > 1 else ""
        if len(sources) > 1:
            within += f" of the source of '{self.pool.classes[short[0][0]]}'"
        protocol, ways = self.protocol, f"{self.protocol.ways}-way"
        kind = ways if protocol.name == "standard" else f"{ways} {protocol.name}"
        remedy = f"Lower {self._keys}.ways, or give a data.split with more."
        if most < 2:
            remedy = "Add classes or give a data.split. `metashot predict` needs no training."
        raise UserError(
            f"Too few classes: {self._where} has {most}{within}, and {kind} episodes "
            f"need {fewest_classes(protocol)}. {remedy}"
        )

    def _check_images(self) -> None:
        pool, keys, used = self.pool, self._keys, self.families.classes
        (shots, queries), share = self.fewest_images, self.protocol.labelled_share
        sizes, needed = self.labelled[used], shots + queries
        # Copies may leave a class short, as in Omniglot. Then a query repeats.
        enough = ((sizes if share else pool.counts_with_copies[used]) >= needed) & (sizes > shots)
        if short := int((~enough).sum()):
            smallest = int(np.where(enough, needed, sizes).argmin())
            others = f" ({short - 1} more classes fall short too)" if short > 1 else ""
            raise UserError(
                f"Too few images: class '{pool.classes[used[smallest]]}' in {self._where} has "
                f"{sizes[smallest]} distinct {'labelled ' if share else ''}images, and episodes "
                f"need {needed}: {shots} support and {queries} query{others}. "
                f"Lower {keys}.shots or {keys}.queries, or "
                + ("raise protocol.labelled_share." if share else "add images.")
            )
        if (spare := pool.counts[used] - sizes).min() < (self.protocol.unlabelled or 0):
            raise UserError(
                f"Too few images: class '{pool.classes[used[spare.argmin()]]}' in {self._where} "
                f"has {spare.min()} unlabelled images, and episodes need "
                f"{self.protocol.unlabelled}. Lower {keys}.unlabelled or protocol.labelled_share."
            )

    def _check_groups(self) -> None:
        random = np.random.default_rng(0)
        for owner in self.families.classes:
            shots, queries = np.array(self.fewest_images)[:, None]
            members = self.pool.starts[owner] + np.arange(self.labelled[owner])
            if self._pick(random, [members], shots, queries) is None:
                raise self._inseparable(np.array([owner]))
        self.draw(range(self.batch(_TRIES)))

    def _inseparable(self, owners: np.ndarray) -> UserError:
        return UserError(
            f"Too few groups: in {self._where}, {some(self.pool.classes[o] for o in owners)} "
            "cannot give a support set and queries that share no group. "
            f"Lower {self._keys}.shots or {self._keys}.queries, or set protocol.groups=false."
        )
