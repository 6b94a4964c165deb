"""A ridge head whose layers and penalty are chosen by cross-validation on the support set."""

from itertools import product

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from ...tasks.episodes import PADDING, Support
from ..method import MethodSettings, cross_entropy
from ..solvers import solve
from .heads import Fitted, Linear

_SHARES, _PENALTIES = (0, 0.5, 0.9), (0.1, 1)
_FEWEST_SHOTS, _MOST_LOGITS = 3, 5_000_000


class AutoSettings(MethodSettings):
    name: str = "auto"
    penalty: PositiveFloat = 0.3
    """Of the first head, for features whose mean squared length is 1."""
    familiar: PositiveFloat = 0.85
    """The spread from which the first head takes the backbone's own features alone."""
    evidence: NonNegativeFloat = 3
    """The log-likelihood by which another head must beat the first."""
    scale: PositiveFloat = 11


class Auto(Fitted):
    """Ridge regression on the layers that suit the support set. It is `predict`'s default."""

    Settings = AutoSettings
    sweep_space = {"method.penalty": {"log_uniform": [0.03, 3]}, "method.evidence": [0, 3, 10]}
    settings: AutoSettings

    @torch.no_grad()
    def adapt(self, support: Support) -> Linear:
        given, real = self.settings, support.mask.to(support.inputs)[..., None]
        members, count = support.members.mT.to(real), real.sum(1, keepdim=True)
        # Every class weighs the same, however many examples it has.
        weights = (members / members.sum(1, keepdim=True)).sum(2, keepdim=True) / support.ways
        mean, roots = weights.mT @ support.inputs, (weights * count).sqrt()
        rows, targets = (support.inputs - mean) * roots, (members - 1 / support.ways) * roots
        variances = rows.square().sum(1, keepdim=True) / (count - 1)
        share = self._first_share(variances, weights.mT @ support.inputs.square())
        # Fitted on validation classes: there, few familiar examples left the head too unsure.
        boost = given.scale * (1 + (1 - share).square() * support.ways / count)

        scales = self._scales(variances, share)
        head, leverage = _ridge(rows * scales, targets, given.penalty)
        best = head.mT * scales
        testable = (support.members.mT & (support.shots >= _FEWEST_SHOTS)[:, None]).any(2)
        if not testable.any() or targets[0].numel() > _MOST_LOGITS:
            return Linear(boost * best, boost * -mean @ best.mT)

        def loss(scales: Tensor, head: Tensor, leverage: Tensor) -> Tensor:
            """Exactly that of each example under the head that is fitted without it."""
            left_out = targets - (targets - rows * scales @ head) / (1 - leverage - weights)
            logits = given.scale * left_out / roots.clamp(min=1e-12)
            mean_loss = cross_entropy(logits, support.labels.where(testable, PADDING))
            return (mean_loss * testable.sum(1))[:, None, None]

        least = loss(scales, head, leverage) - given.evidence
        mixes = len(self.backbone.parts) > 1 or self.backbone.preprocessing.vectors
        for other, penalty in product(_SHARES if mixes else (0,), _PENALTIES):
            scales = self._scales(variances, torch.full_like(share, other))
            head, leverage = _ridge(rows * scales, targets, penalty)
            better = (found := loss(scales, head, leverage)) < least
            best, least = (head.mT * scales).where(better, best), found.where(better, least)
        return Linear(boost * best, boost * -mean @ best.mT)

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
        others = len(parts := self.backbone.parts) - 1
        shares = torch.cat([1 - share * bool(others), *[share / (others or 1)] * others], dim=-1)
        widths = torch.tensor(parts, device=variances.device)
        return (shares / self._by_piece(variances)).sqrt().repeat_interleave(widths, dim=-1)


def _ridge(rows: Tensor, targets: Tensor, penalty: float) -> tuple[Tensor, Tensor]:
    """The head [task, width, way], and each row's leverage [task, example, 1]."""
    dual = rows.shape[1] < rows.shape[2]
    products = rows @ rows.mT if dual else rows.mT @ rows
    products.diagonal(dim1=1, dim2=2).add_(penalty)
    solved = solve(products, rows) if dual else solve(products, rows.mT).mT
    return solved.mT @ targets, (solved * rows).sum(-1, keepdim=True)
