"""What the report shows beyond the scores. A worker collects it, while it has the features."""

import numpy as np
import torch
from torch import Tensor

from ..data_prep.errors import UserError
from ..data_prep.schema import Schema
from ..methods.method import Method
from ..methods.metric.protonet import ProtoNet, ProtoNetSettings
from ..tasks.devices import upload
from ..tasks.draws import Fetch
from ..tasks.episodes import PADDING, Support
from ..tasks.protocol import Protocol
from ..tasks.sampler import EpisodeSampler
from ..tasks.tally import Tally
from .features import Features
from .group import Group
from .scoring import answer, tally

EPISODES_TO_DRAW = 4
"""If nothing else needs features, the map is of so many episodes' images."""
_MAP_CLASSES, _MAP_IMAGES, _MAP_WIDTH = 10, 30, 30
_MAP_SYNTHETIC = 10
_CONFUSED_CLASSES = 20
_HARDEST = 3
_SHOTS = (1, 2, 3, 5, 10, 20)
_CURVE_EPISODES = 300


class Exhibits(Schema):
    points: dict[int, list[list[float]]]
    """By the pool's class number: some images' features, on their first principal axes."""
    synthetic: dict[int, list[list[float]]] = {}
    """The same for features that the method made up, from one episode's worth of support."""
    confused: list[int]
    """Positions in the pool's classes: those with the worst confusions."""
    confusions: list[list[float]]
    """Among `confused`: the share of the row's queries that were taken for the column."""
    reliability: list[list[float]]
    hardest: dict[int, list[int]]
    """By episode: the way that each query was taken for."""
    centroid_by_shots: dict[int, float]


def collect_exhibits(
    method: Method,
    test: EpisodeSampler,
    found: Tally,
    fetch: Fetch,
    features: Features,
    alone: Group,
) -> Exhibits:
    confused, confusions = _confusions(found)
    points, synthetic = _points(method, test, features)
    hardest = np.argsort(found.accuracy, kind="stable")[:_HARDEST].tolist()
    return Exhibits(
        points=points,
        synthetic=synthetic,
        confused=confused,
        confusions=confusions.tolist(),
        reliability=found.reliability().tolist(),
        hardest={
            number: answer(method, test, test.draw([number]), fetch)[-1].guesses[0].tolist()
            for number in hardest
        },
        centroid_by_shots=_centroid_by_shots(method, test, features, alone),
    )


def _points(method: Method, test: EpisodeSampler, features: Features) -> list[dict[int, list]]:
    """The real ones and the synthetic ones."""
    classes = test.pool.class_of(features.items)
    counts = np.bincount(classes).clip(max=_MAP_IMAGES)
    order = np.random.default_rng(0).permutation(np.flatnonzero(counts))
    chosen = np.sort(order[np.argsort(-counts[order], kind="stable")][:_MAP_CLASSES])
    items = np.concatenate([features.items[classes == one][:_MAP_IMAGES] for one in chosen])
    real, made = _with_synthetic(method, test, features(items[None]), chosen, counts[chosen])
    values = torch.cat([real, made.flatten(0, 1)]).cpu().double().nan_to_num(0, 0, 0)
    left, lengths, _ = torch.linalg.svd(values - values.mean(0), full_matrices=False)
    sizes = [*counts[chosen].tolist(), *[made.shape[1]] * len(chosen)]
    parts = [part.tolist() for part in (left * lengths)[:, :_MAP_WIDTH].split(sizes)]
    halves = parts[: len(chosen)], parts[len(chosen) :]
    return [dict(zip(chosen.tolist(), half, strict=True)) for half in halves]


@torch.no_grad()
def _with_synthetic(
    method: Method, test: EpisodeSampler, features: Tensor, classes: np.ndarray, counts: np.ndarray
) -> tuple[Tensor, Tensor]:
    """`features` [1, example, width] as the method sees them, and [way, sample, width] of its own.

    Each class's first examples are its support, and the others count as padding.
    """
    within = np.concatenate(list(map(np.arange, counts)))
    ways = np.arange(len(classes)).repeat(counts)
    labels = upload(np.where(within < test.protocol.first_shots, ways, PADDING), features.device)
    semantics, pool = None, test.pool
    if pool.meanings is not None:
        semantics = upload(pool.meanings[classes // pool.turns], features.device).to(features)[None]
    support = Support(features, labels[None], len(classes), (0,), semantics=semantics)
    none = features.new_zeros(1, len(classes), 0, features.shape[-1])
    real, made = method.synthesised(support) or (features, none)
    return real[0], made[0, :, :: max(1, made.shape[2] // _MAP_SYNTHETIC)]


def _confusions(found: Tally) -> tuple[list[int], np.ndarray]:
    right, asked = found.by_class.T
    shares = {
        divmod(k, len(asked)): n / asked[k // len(asked)] for k, n in found.confusions.items()
    }
    # Two turns of one character are one class here.
    worst = sorted((pair for pair in shares if pair[0] != pair[1]), key=lambda p: (-shares[p], p))
    chosen = sorted(list(dict.fromkeys(one for pair in worst for one in pair))[:_CONFUSED_CLASSES])
    table = np.array([[shares.get((row, column), 0.0) for column in chosen] for row in chosen])
    table = table.reshape(len(chosen), len(chosen))
    np.fill_diagonal(table, right[chosen] / asked[chosen].clip(min=1))
    return chosen, table


def _centroid_by_shots(
    method: Method, test: EpisodeSampler, features: Features, alone: Group
) -> dict[int, float]:
    """For as many shots as the classes allow, if every image has been embedded anyway."""
    given, curve = test.protocol, {}
    if len(features.items) < test.pool.item_count or given.variable or given.sessions:
        return {}
    centroid = ProtoNet(method.backbone, ProtoNetSettings(normalize=True), given.ways)
    name = "within-alphabet" if given.name == "within-alphabet" else "standard"
    queries, episodes = min(given.queries, 5), min(given.episodes, _CURVE_EPISODES)
    for shots in sorted({*_SHOTS, given.first_shots}):
        shape = Protocol(
            name=name, ways=given.ways, shots=shots, queries=queries, groups=given.groups
        )
        try:
            sampler = EpisodeSampler(test.pool, shape, given.seed)
            curve[shots] = float(
                tally(centroid, sampler, episodes, features, alone).accuracy.mean()
            )
        except UserError:
            break
    return curve
