"""Classifiers that are fitted to each support set, on a frozen backbone."""

from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor

from ...tasks.episodes import Support
from ..method import Method, MethodSettings
from .softmax_head import Problem, minimise

_TOLERANCE, _MOST_MOMENTUM = 1e-6, 0.98


class Linear(NamedTuple):
    weights: Tensor
    """[task, way, width]"""
    biases: Tensor
    """[task, 1, way]"""

    def __call__(self, features: Tensor) -> Tensor:
        return torch.baddbmm(self.biases, features, self.weights.mT)


class Fitted(Method):
    family = "transfer"
    needs_frozen_backbone = True
    differentiable = False

    def predict(self, state: Linear, query: Tensor) -> Tensor:
        return state(query)


class _Descending(MethodSettings):
    steps: int = Field(200, ge=0, le=100_000)
    lr: PositiveFloat = 0.003
    weight_decay: NonNegativeFloat = 1e-3


class BaselineSettings(_Descending):
    name: str = "baseline"


class Baseline(Fitted):
    """Trains a new linear head on the support set (Chen, Liu, Kira, Wang and Huang, 2019)."""

    Settings: ClassVar[type[MethodSettings]] = BaselineSettings
    sweep_space = {"method.lr": {"log_uniform": [1e-4, 1]}}

    @torch.no_grad()
    def adapt(self, support: Support) -> Linear:
        given, problem = self.settings, Problem.of(support, support.inputs)
        rows = F.pad(problem.rows, (0, 1), value=1)
        columns = rows.mT.contiguous()

        def slope(head: Tensor) -> Tensor:
            return torch.baddbmm(
                head, problem.errors(head @ columns), rows, beta=given.weight_decay
            )

        head = minimise(slope, torch.zeros_like(problem.targets @ rows), given.steps, given.lr)
        return Linear(problem.widened(head[..., :-1]), head[..., -1:].mT)


class BaselinePlusSettings(_Descending):
    name: str = "baseline++"
    scale: PositiveFloat = 2


class BaselinePlus(Baseline):
    """Baseline with a cosine head, in pre-training and on the support set."""

    Settings = BaselinePlusSettings
    default_head = "cosine"
    sweep_space = Baseline.sweep_space | {"method.scale": {"log_uniform": [2, 30]}}

    @torch.no_grad()
    def adapt(self, support: Support) -> Linear:
        """A class's direction starts at its prototype, and its length, the last number, at 1."""
        given, problem = self.settings, Problem.of(support, F.normalize(support.inputs, dim=-1))
        rows = given.scale * problem.rows
        columns = rows.mT.contiguous()

        def slope(head: Tensor) -> Tensor:
            lengths = torch.linalg.vector_norm(head[..., :-1], dim=-1, keepdim=True)
            units, gains = head[..., :-1] / lengths, head[..., -1:]
            pull = problem.errors((units * gains) @ columns) @ rows
            along = (pull * units).sum(-1, keepdim=True)
            across = pull.addcmul_(units, along, value=-1).mul_(gains / lengths)
            return torch.cat([across, along], dim=-1).add_(head, alpha=given.weight_decay)

        start = F.pad(F.normalize(problem.targets @ rows, dim=-1), (0, 1), value=1)
        head = minimise(slope, start, given.steps, given.lr)
        weights = given.scale * head[..., -1:] * F.normalize(head[..., :-1], dim=-1)
        return Linear(problem.widened(weights), torch.zeros_like(head[..., -1:].mT))

    def predict(self, state: Linear, query: Tensor) -> Tensor:
        return state(F.normalize(query, dim=-1))


class RFSSettings(MethodSettings):
    name: str = "rfs"
    c: PositiveFloat = 1
    """scikit-learn's C: the weight of the summed loss against half the squared weights."""
    steps: int = Field(1000, ge=1, le=100_000)
    """At most. It stops once it has converged."""


class RFS(Fitted):
    """Logistic regression on unit features (Tian, Wang, Krishnan, Tenenbaum and Isola, 2020)."""

    Settings = RFSSettings
    default_transforms = ("l2",)
    sweep_space: ClassVar[dict[str, Any]] = {"method.c": {"log_uniform": [0.1, 100]}}

    @torch.no_grad()
    def adapt(self, support: Support) -> Linear:
        # The biases are not penalised, so centring changes no logit. It frees them of the rest.
        real = support.mask.to(support.inputs)[:, None]
        count = real.sum(-1, keepdim=True)
        mean = real @ support.inputs / count
        problem = Problem.of(support, support.inputs - mean)
        rows = F.pad(problem.rows, (0, 1), value=1)
        penalty = F.pad(torch.ones_like(problem.rows[:, :1]), (0, 1)) / (self.settings.c * count)
        # In these coordinates the curvature is at most 1 (Böhning, 1992), whatever the features.
        bound = (rows.mT * problem.shares) @ rows / 2 + torch.diag_embed(penalty[:, 0])
        root = torch.linalg.inv_ex(torch.linalg.cholesky_ex(bound.double()).L).inverse.to(rows)
        rows, decay = rows @ root.mT, (root * penalty) @ root.mT
        columns = rows.mT.contiguous()

        def slope(head: Tensor) -> Tensor:
            return torch.baddbmm(head @ decay, problem.errors(head @ columns), rows)

        start = torch.zeros_like(problem.targets @ rows)
        head = minimise(slope, start, self.settings.steps, 1, _MOST_MOMENTUM, _TOLERANCE) @ root
        weights = problem.widened(head[..., :-1])
        return Linear(weights, head[..., -1:].mT - mean @ weights.mT)
