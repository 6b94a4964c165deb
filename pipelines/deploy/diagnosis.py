"""What cross-validation on a support set says about its classifier."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from scipy.special import betaincinv, stdtrit
from torch import Tensor

from ...data_prep.schema import Schema
from ...methods.calibration import fit_temperature
from ...methods.solvers import squared_distances
from ...methods.transfer.auto import MOST_LOGITS
from .examples import Examples

_FOLDS = 5
_TRUST = 4
"""The precision of the prior on the temperature's logarithm."""
_MOST_FOR_TEMPERATURE = 1000
_COPY = 1e-4
_DOUBTED = 0.1
"""A label that the other examples give less than this share of their favourite's probability."""
_KNOWN_KEPT = 0.95
_SHARE_OF_THE_GAP = 0.95
"""With one example of each class, only the distances between classes are known."""
Holdout = Callable[[Tensor, Tensor], Tensor]
"""The positions to adapt to and those to classify -> logits [example, way]."""


class Suspect(Schema):
    path: str
    label: str
    looks_like: str
    probability: float


class Diagnosis(Schema):
    temperature: float
    """It divides the logits."""
    farthest: float
    """A query that is farther than this from every class is none of them."""
    held_out: int = 0
    """The examples whose class has another."""
    held_out_classes: int = 0
    expected_accuracy: float | None = None
    """The mean over their classes, each fold being adapted without it."""
    interval: tuple[float, float] | None = None
    """Jeffreys's, at 95%."""
    suspects: list[Suspect] = []


class Centres(NamedTuple):
    means: Tensor
    """[way, width]"""
    spreads: Tensor
    """[way]: the mean squared distance of its examples from that."""

    @classmethod
    def of(cls, points: Tensor, labels: Tensor) -> "Centres":
        shots = labels.bincount()[:, None]
        means = points.new_zeros(len(shots), points.shape[1]).index_add_(0, labels, points) / shots
        gaps = (points - means[labels]).square().sum(1)
        return cls(means, gaps.new_zeros(len(shots)).index_add_(0, labels, gaps) / shots[:, 0])

    def distances(self, points: Tensor) -> Tensor:
        """[point, way]: the mean squared distance to the class's examples, however many."""
        return squared_distances(points, self.means) + self.spreads


def diagnose(
    holdout: Holdout,
    points: Tensor,
    labels: Tensor,
    examples: Examples,
    usual: float,
) -> Diagnosis:
    """The examples lie at `points` [example, width], and `usual` is the model's temperature."""
    names, classes, suspects = examples.names, examples.classes, _copies(examples)
    shots, order = labels.bincount(), labels.argsort(stable=True)
    within = torch.empty_like(labels)
    within[order] = torch.arange(len(labels)) - (shots.cumsum(0) - shots)[labels[order]]
    folds = (within % _FOLDS).masked_fill(shots[labels] < 2, -1)
    held = [(folds == fold).nonzero()[:, 0] for fold in folds.unique().tolist() if fold >= 0]
    if len(labels) * len(classes) > MOST_LOGITS:  # One fold of a sample stands for all.
        held = [own[:: 1 + len(own) // _MOST_FOR_TEMPERATURE] for own in held[:1]]
    if not held:
        between = Centres.of(points, labels).distances(points[order]).fill_diagonal_(torch.inf)
        gaps = between.masked_fill(between < _COPY * points.square().mean(), torch.inf).amin(1)
        farthest = _SHARE_OF_THE_GAP * gaps.nan_to_num(posinf=0).mean()
        return Diagnosis(temperature=usual, farthest=farthest, suspects=suspects)

    everyone = torch.arange(len(labels))
    kept = [everyone[~torch.isin(everyone, own)] for own in held]
    logits = torch.cat(list(map(holdout, kept, held)))
    pairs = zip(kept, held, strict=True)
    nearest = [Centres.of(points[a], labels[a]).distances(points[b]).amin(1) for a, b in pairs]
    rows = torch.cat(held)
    truth, some = labels[rows], slice(None, None, 1 + len(rows) // _MOST_FOR_TEMPERATURE)
    temperature = fit_temperature(logits[some], truth[some], usual, _TRUST)

    best, guesses = (probabilities := (logits / temperature).softmax(1)).max(1)
    doubted = probabilities.gather(1, truth[:, None])[:, 0] < _DOUBTED * best
    copied = {suspect.path for suspect in suspects}
    suspects += [
        Suspect(
            path=names[rows[n]],
            label=classes[truth[n]],
            looks_like=classes[guesses[n]],
            probability=best[n],
        )
        for n in doubted.nonzero()[:, 0].tolist()
        if names[rows[n]] not in copied
    ]
    weights = 1 / truth.bincount()[truth].double()
    accuracy = float((weights * (guesses == truth)).sum() / weights.sum())
    count = float(weights.sum() ** 2 / weights.square().sum())  # What unequal classes are worth.
    ends = betaincinv(accuracy * count + 0.5, (1 - accuracy) * count + 0.5, [0.025, 0.975])
    return Diagnosis(
        temperature=temperature,
        farthest=_upper_bound(torch.cat(nearest)),
        held_out=len(rows),
        held_out_classes=len(truth.unique()),
        expected_accuracy=accuracy,
        interval=(min(ends[0], accuracy), max(ends[1], accuracy)),
        suspects=sorted(suspects, key=lambda suspect: -suspect.probability),
    )


def _copies(examples: Examples) -> list[Suspect]:
    """Examples that another class holds too."""
    first: dict[str, str] = {}
    rows = zip(examples.names, examples.labels, examples.hashes, strict=True)
    return [
        Suspect(path=name, label=label, looks_like=other, probability=1)
        for name, label, content in rows
        if (other := first.setdefault(content, label)) != label
    ]


def _upper_bound(distances: Tensor) -> float:
    """What the next distance of a known class should stay under."""
    count = len(distances)
    reach = stdtrit(count - 1, _KNOWN_KEPT) * (1 + 1 / count) ** 0.5
    return float(distances.mean() + reach * distances.std())
