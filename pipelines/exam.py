"""The test: every source and number of shots, with the baselines on the same episodes."""

import time
from collections.abc import Mapping
from functools import partial

import numpy as np

from ..data_prep.files import Place
from ..data_prep.progress import Event, Report, silent
from ..data_prep.schema import Schema
from ..data_prep.several import Source, sources_of
from ..methods.backbones.backbone import Backbone
from ..methods.method import Method
from ..tasks.draws import Fetch
from ..tasks.leaks import Policy, alphabet_leaks, model_leaks, settle, split_leaks
from ..tasks.no_reuse import NoReuse
from ..tasks.pool import Pool
from ..tasks.protocol import Protocol
from ..tasks.sampler import EpisodeSampler, ProtocolSampler
from ..tasks.scores import NoReuseScore, Score, half_width
from ..tasks.tally import Tally
from .episode_files import EpisodeFile, episode_file
from .exhibits import EPISODES_TO_DRAW, Exhibits, collect_exhibits
from .features import Features, feature_fetch
from .group import Group
from .model import Card
from .results import EPISODES, BaselineScore, Measured, Stamps
from .scoring import tally
from .stamps import stamps_for


class Marks(Schema):
    """Only the leading worker has any."""

    scores: list[Measured] = []
    exhibits: Exhibits | None = None


class Exam:
    """Making one refuses a split that leaks, and too few classes or images. Then call `admit`.

    Unless something `trains` on them together, each source's split is checked on its own.
    """

    def __init__(
        self,
        source: Source,
        protocol: Protocol,
        rotations: bool,
        leaks: Policy,
        trains: bool = True,
    ) -> None:
        self.source, self.protocol, self._policy = source, protocol, leaks
        self.leaky = leaks == "allow"
        tested = [(name, one) for name, one in sources_of(*source).items() if one.split.test]
        self._names, self._leaks = dict[Pool, str](), dict[Pool, list[str]]()
        together = settle(split_leaks(source, leaks), leaks) if trains else []
        for name, one in tested or [("", source)]:
            found = together if trains else settle(split_leaks(one, leaks), leaks)
            pool = Pool(*one, "test", rotations)
            self._names[pool], self._leaks[pool] = name, found
        self.pools = list(self._names)
        self.samplers = [
            EpisodeSampler(pool, one, protocol.seed)
            for pool in self.pools
            for one in protocol.each()
        ]
        self.stamps: dict[Pool, Stamps] = {}

    def admit(self, card: Card, seen_images: np.ndarray | None = None) -> None:
        """Refuse a model that has seen the test. Without images, it is to train on this split."""
        seen = card.seen_classes
        for pool, test in {sampler.pool: sampler for sampler in self.samplers}.items():
            if seen_images is None:
                found = alphabet_leaks(seen, test)
            else:
                found = model_leaks(seen, seen_images, test)
            leaks = self._leaks[pool] + settle(found, self._policy)
            self.stamps[pool] = stamps_for(card, test, self.protocol, leaks)

    def sit(
        self,
        method: Method,
        baselines: Mapping[str, Method],
        folder: Place,
        group: Group,
        report: Report = silent,
        exhibits: bool = True,
        fork: bool = False,
    ) -> Marks:
        """Score them all, and save each episode's result in `folder`. All workers call this."""
        scores: list[Measured] = []
        shown = None
        with episode_file(folder / EPISODES, list(baselines), group.leads) as file:
            for pool, name in self._names.items():
                tests = [sampler for sampler in self.samplers if sampler.pool is pool]
                sitting = _Sitting(tests, method, baselines, group, report, fork)
                for test in tests:
                    words = [name] if len(self.pools) > 1 else []
                    words += [f"{test.protocol.shots}-shot"] if len(tests) > 1 else []
                    found, measured = sitting.mark(test, words, name, self.stamps[pool], file)
                    scores.append(measured)
                    if exhibits and test is self.samplers[0]:
                        shown = sitting.exhibits(test, found)
        return Marks(scores=scores, exhibits=shown) if group.leads else Marks()


class _Sitting:
    """One pool's tests. A backbone embeds the images once for all of them."""

    def __init__(
        self,
        tests: list[EpisodeSampler],
        method: Method,
        baselines: Mapping[str, Method],
        group: Group,
        report: Report,
        fork: bool,
    ) -> None:
        self._method, self._baselines, self._group = method, baselines, group
        self._pool, self._report, self._fork = tests[0].pool, report, fork
        for each in (method, *baselines.values()):
            each.to(group.device).eval()
        self._fresh = {test: NoReuse(test) for test in tests}
        self._demands: dict[ProtocolSampler, int] = {t: t.protocol.episodes for t in tests}
        self._demands |= {fresh: fresh.count for fresh in self._fresh.values()}
        self._features: dict[Backbone, Features] = {}
        began = time.perf_counter()
        self._fetch(method)
        self._embedding_seconds = time.perf_counter() - began

    def _fetch(self, method: Method) -> Fetch:
        if method.adapts_backbone:
            return partial(self._pool.images, device=self._group.device)
        if (backbone := method.backbone) not in self._features:
            found = feature_fetch(backbone, self._demands, self._group, self._report)
            self._features[backbone] = found
        return self._features[backbone]

    def _tally(self, method: Method, sampler: ProtocolSampler, words: list[str]) -> Tally:
        stage = f"test ({', '.join(words)})" if words else "test"

        def report(event: Event) -> None:
            self._report(Event(stage, event.done, event.total))

        episodes, fetch = self._demands[sampler], self._fetch(method)
        return tally(method, sampler, episodes, fetch, self._group, report, self._fork)

    def mark(
        self, test: EpisodeSampler, words: list[str], data: str, stamps: Stamps, file: EpisodeFile
    ) -> tuple[Tally, Measured]:
        pool, protocol, fresh = self._pool, test.protocol, self._fresh[test]
        began = time.perf_counter()
        found = self._tally(self._method, test, words)
        seconds = self._embedding_seconds + time.perf_counter() - began
        others = {
            name: self._tally(baseline, test, [*words, name]).accuracy
            for name, baseline in self._baselines.items()
        }
        columns = {"accuracy": found.accuracy, **others}
        file.begin(pool)
        file.write(test, columns | ({"auroc": found.auroc} if protocol.unknown else {}))
        no_reuse = None
        if fresh.count > 1:
            accuracies = self._tally(self._method, fresh, [*words, "no reuse"]).accuracy
            file.write(fresh, {"accuracy": accuracies})
            no_reuse = NoReuseScore.of(accuracies)

        overall, counts = Score.of(found.accuracy), found.by_class.tolist()
        sessions = [*found.sessions.mean(0).tolist(), overall.accuracy]
        return found, Measured(
            **dict(overall),
            **dict(stamps),
            no_reuse=no_reuse,
            calibration_error=found.calibration_error(),
            auroc=found.auroc.mean() if protocol.unknown else None,
            auroc_ci95=half_width(found.auroc) if protocol.unknown else None,
            sessions=sessions if protocol.sessions else None,
            baselines={name: _baseline(found.accuracy, each) for name, each in others.items()},
            protocol=protocol,
            data=data,
            split=pool.split.name,
            size=pool.store.manifest.origin.size,
            rotations=pool.turns > 1,
            grouped=test.groups is not None,
            test_classes=len(test.families.classes),
            test_images=pool.counts[test.families.classes].sum(),
            protocol_fingerprint=protocol.fingerprint(),
            test_fingerprint=pool.fingerprint(),
            episodes_fingerprint=file.fingerprint(),
            test_seconds=seconds,
            by_shots=found.accuracy_by_shots(),
            by_class={
                name: right / asked
                for name, (right, asked) in zip(pool.classes, counts, strict=True)
                if asked
            },
        )

    def exhibits(self, test: EpisodeSampler, found: Tally) -> Exhibits | None:
        backbone, few = self._method.backbone, {test: EPISODES_TO_DRAW}
        features = self._features.get(backbone) or feature_fetch(backbone, few, self._group, silent)
        if not self._group.leads:
            return None
        alone = Group(device=self._group.device)
        return collect_exhibits(
            self._method, test, found, self._fetch(self._method), features, alone
        )


def _baseline(ours: np.ndarray, theirs: np.ndarray) -> BaselineScore:
    gain = Score.of(ours - theirs)
    return BaselineScore(**dict(Score.of(theirs)), gain=gain.accuracy, gain_ci95=gain.ci95)
