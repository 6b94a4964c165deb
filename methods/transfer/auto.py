"""A ridge head whose layers and penalty are chosen by cross-validation on the support set."""

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from ...tasks.episodes import Support
from ..method import MethodSettings, cross_entropy
from ..solvers import solve
from .heads import Fitted, Linear

_SHARES, _PENALTIES = (0, 0.5, 0.9), (0.1, 1)
_FEWEST_SHOTS = 3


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
        spreads = self._by_piece(rows.square().sum(1, keepdim=True) / (count - 1)).clamp(min=1e-12)

        # A backbone maps images from far outside its training to nearly one direction, and then
        # its earlier layers tell them apart better.
        own = self._by_piece(weights.mT @ support.inputs.square())[..., :1].clamp(min=1e-12)
        share = (1 - spreads[..., :1] / own / given.familiar).clamp(min=0)
        tried = _SHARES if len(self.backbone.parts) > 1 else (0,)
        heads = [(share, given.penalty)]
        # Fitted on validation classes: there, few familiar examples left the head too unsure.
        boost = 1 + (1 - share).square() * support.ways / count
        testable = (support.members.mT & (support.shots >= _FEWEST_SHOTS)[:, None]).any(2)
        if testable.any():
            heads += [(share * 0 + one, penalty) for one in tried for penalty in _PENALTIES]

        best = least = None
        for number, (share, penalty) in enumerate(heads):
            scales = self._scales(spreads, share)
            head, leverage = _ridge(rows * scales, targets, penalty)
            # Exactly what the head would say of each example without it.
            left_out = targets - (targets - rows * scales @ head) / (1 - leverage - weights)
            labels = support.labels.where(testable, -1)
            logits = given.scale * left_out / roots.clamp(min=1e-12)
            loss = (cross_entropy(logits, labels) * testable.sum(1)).nan_to_num()[:, None, None]
            loss, head = loss + given.evidence * bool(number), given.scale * head.mT * scales
            if best is None or least is None:
                best, least = head, loss
            best, least = head.where(loss < least, best), loss.minimum(least)
        assert best is not None
        return Linear(best * boost, -mean @ best.mT * boost)

    def _by_piece(self, values: Tensor) -> Tensor:
        return torch.stack([one.sum(-1) for one in values.split(self.backbone.parts, -1)], -1)

    def _scales(self, spreads: Tensor, share: Tensor) -> Tensor:
        """[task, 1, width]: it gives the later pieces together this `share` of the variance."""
        others = len(parts := self.backbone.parts) - 1
        shares = torch.cat([1 - share * bool(others), *[share / (others or 1)] * others], dim=-1)
        widths = torch.tensor(parts, device=spreads.device)
        return (shares / spreads).sqrt().repeat_interleave(widths, dim=-1)


def _ridge(rows: Tensor, targets: Tensor, penalty: float) -> tuple[Tensor, Tensor]:
    """The head [task, width, way], and each row's leverage [task, example, 1]."""
    dual = rows.shape[1] < rows.shape[2]
    products = rows @ rows.mT if dual else rows.mT @ rows
    products.diagonal(dim1=1, dim2=2).add_(penalty)
    solved = solve(products, rows) if dual else solve(products, rows.mT).mT
    return solved.mT @ targets, (solved * rows).sum(-1, keepdim=True)
