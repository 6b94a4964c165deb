"""The head of `predict`'s default model, which cross-validation on the support set chooses."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from ...tasks.episodes import PADDING, Support
from ..method import MethodSettings, cross_entropy
from ..solvers import ridge_and_leverage, squared_distances
from .heads import Fitted, Linear

_SHARES, _PENALTIES = (0, 0.5, 0.9), (0.05, 1)
MOST_LOGITS = 5_000_000
"""Past so many examples times classes, holding each example out takes too long."""
_FEWEST_SHOTS = 3
_FAMILIAR_SHARE, _COSINE_SCALE = 0.15, 20


class AutoSettings(MethodSettings):
    name: str = "auto"
    penalty: PositiveFloat = 0.1
    """Of the first head, for features whose mean squared length is 1."""
    familiar: PositiveFloat = 0.85
    """The spread from which the first head takes the backbone's own features alone."""
    evidence: NonNegativeFloat = 3
    """By how much another head must win: in log-likelihood, or against the centroid in answers."""
    scale: PositiveFloat = 11


class _Tried(NamedTuple):
    head: Linear
    left_out: Tensor
    """[task, example, way]: each example's logits, from a fit without it."""


def _either(chosen: Tensor, ones: Sequence[Tensor], others: Sequence[Tensor]) -> list[Tensor]:
    return [one.where(chosen, other) for one, other in zip(ones, others, strict=True)]


def _right(tried: _Tried, held: Tensor) -> Tensor:
    return (tried.left_out.argmax(-1) == held).sum(1)


class Auto(Fitted):
    """Nearest centroid, or ridge regression on several layers, as suits the support set."""

    Settings = AutoSettings
    sweep_space = {"method.penalty": {"log_uniform": [0.03, 3]}, "method.evidence": [0, 3, 10]}
    settings: AutoSettings

    @torch.no_grad()
    def adapt(self, support: Support) -> Linear:
        testable = (support.members.mT & (support.shots >= _FEWEST_SHOTS)[:, None]).any(2)
        testable &= support.labels.shape[1] * support.ways <= MOST_LOGITS
        held = support.labels.where(testable, PADDING)
        ridge, share = self._best_ridge(support, held)
        # Among few columns, regression masks the classes that lie between others.
        vectors = self.backbone.preprocessing.vectors
        centroid = self._nearest_mean(support, share) if vectors else self._centroid(support)
        gained = (_right(ridge, held) - _right(centroid, held))[:, None, None]
        stays = ((share < _FAMILIAR_SHARE) | vectors) & (gained < self.settings.evidence)
        return Linear(*_either(stays, centroid.head, ridge.head))

    def _nearest_mean(self, support: Support, share: Tensor) -> _Tried:
        """By distance, on columns that are standardised as for the first ridge head."""
        members = support.members.to(support.inputs)
        real, shots = members.sum(1)[..., None], members.sum(2, keepdim=True)
        centre = (members @ support.inputs / shots).mean(1, keepdim=True)
        rows = (support.inputs - centre) * real
        scales = self._scales(rows.square().sum(1, True) / real.sum(1, True), share)
        means = members @ (rows * scales) / shots
        distances = squared_distances(rows * scales, means)
        # The fewer the shots, the less sure the means.
        sharpness = self.settings.scale / (1 + 1 / shots.mean(1, keepdim=True))
        weights = 2 * sharpness * means * scales
        biases = -centre @ weights.mT - sharpness * means.square().sum(2)[:, None]
        further = (shots / (shots - 1).clamp(min=1)).square().mT
        return _Tried(Linear(weights, biases), -distances.lerp(distances * further, members.mT))

    def _centroid(self, support: Support) -> _Tried:
        """By cosine, on the backbone's own features."""
        own, members = (
            support.inputs[..., : self.backbone.parts[0]],
            support.members.to(support.inputs),
        )
        units = F.normalize(own, dim=-1)
        sums = members @ units
        means = F.normalize(sums, dim=-1)
        without = F.normalize(members.mT @ sums - units, dim=-1)
        left_out = (units @ means.mT).lerp((units * without).sum(-1, True), members.mT)
        length = (members @ own.norm(dim=-1, keepdim=True)).sum(1, True) / members.sum((1, 2), True)
        weights = F.pad(_COSINE_SCALE * means / length, (0, self.backbone.width - own.shape[-1]))
        return _Tried(Linear(weights, torch.zeros_like(weights[..., :1].mT)), left_out)

    def _best_ridge(self, support: Support, held: Tensor) -> tuple[_Tried, Tensor]:
        """The head that does best on the labels `held`, and the first one's share."""
        given, members = self.settings, support.members.mT.to(support.inputs)
        # Every class weighs the same, however many examples it has.
        weights = (members / members.sum(1, keepdim=True)).sum(2, keepdim=True) / support.ways
        count, tested = members.sum((1, 2), keepdim=True), (held != PADDING).sum(1)
        mean, roots = weights.mT @ support.inputs, (weights * count).sqrt()
        rows, targets = (support.inputs - mean) * roots, (members - 1 / support.ways) * roots
        variances = rows.square().sum(1, keepdim=True) / (count - 1)
        share = self._first_share(variances, weights.mT @ support.inputs.square())

        def fitted(share: Tensor, penalty: float) -> list[Tensor]:
            """The head's weights, each example's logits from a fit without it, and their loss."""
            scales = self._scales(variances, share)
            head, leverage = ridge_and_leverage(rows * scales, targets, penalty)
            left_out, loss = targets, torch.zeros_like(share)
            if tested.any():
                errors = (targets - rows * scales @ head) / (1 - leverage - weights)
                left_out = given.scale * (targets - errors) / roots.clamp(min=1e-12)
                loss = (cross_entropy(left_out, held) * tested)[:, None, None]
            return [given.scale * head.mT * scales, left_out, loss]

        head, left_out, loss = fitted(share, given.penalty)
        loss -= given.evidence
        mixes = len(self.backbone.parts) > 1 or self.backbone.preprocessing.vectors
        rivals = product(_SHARES if mixes else (0,), _PENALTIES)
        for other, penalty in rivals if tested.any() else ():
            rival = fitted(torch.full_like(share, other), penalty)
            head, left_out, loss = _either(rival[-1] < loss, rival, (head, left_out, loss))
        return _Tried(Linear(head, -mean @ head.mT), left_out), share

    def _first_share(self, variances: Tensor, squares: Tensor) -> Tensor:
        """[task, 1, 1], from each feature's variance and mean square [task, 1, width]."""
        if self.backbone.preprocessing.vectors:
            # A column with most of the variance is in other units than the rest.
            return (2 * variances.amax(-1, True) > variances.sum(-1, True)).to(variances)
        # A backbone maps images from far outside its training to nearly one direction, and then
        # its earlier layers tell them apart better.
        spread, length = (self._by_piece(each)[..., :1] for each in (variances, squares))
        return (1 - spread / length / self.settings.familiar).clamp(min=0)

    def _by_piece(self, values: Tensor) -> Tensor:
        pieces = values.split(self.backbone.parts, -1)
        return torch.stack([piece.sum(-1) for piece in pieces], -1).clamp(min=1e-12)

    def _scales(self, variances: Tensor, share: Tensor) -> Tensor:
        """[task, 1, width], for a total variance of 1.

        The later pieces together get `share` of it. A table's columns are standardised so far.
        """
        if self.backbone.preprocessing.vectors:
            scales = variances.where(variances > 1e-12 * variances.amax(-1, True), 1) ** (
                -share / 2
            )
            return scales * self._by_piece(variances * scales.square()).rsqrt()
        others = len(self.backbone.parts) - 1
        share = share if others else torch.zeros_like(share)
        shares = torch.cat([1 - share, *(share / others for _ in range(others))], dim=-1)
        return self.backbone.by_feature((shares / self._by_piece(variances)).sqrt())
