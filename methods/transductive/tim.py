"""Transductive Information Maximisation (Boudiaf et al., 2020; Veilleux et al., 2021)."""

from collections.abc import Callable
from typing import ClassVar, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor

from ..adam import Adam
from ..method import MethodSettings
from .inference import Inference, InferenceSettings, Points, nearness


class _Settings(InferenceSettings):
    steps: int = Field(150, ge=0, le=10_000)
    lr: PositiveFloat = 1e-3
    """Of Adam."""
    temperature: PositiveFloat = 15
    support_weight: PositiveFloat = 0.1
    marginal_weight: NonNegativeFloat = 1
    conditional_weight: NonNegativeFloat = 0.1


class TIMSettings(_Settings):
    name: str = "tim"
    solver: Literal["alternating", "adam"] = "alternating"
    """The paper's TIM-ADM and TIM-GD."""


class TIM(Inference):
    """Fits the prototypes to the support, and to confident, evenly spread query labels."""

    Settings: ClassVar[type[MethodSettings]] = TIMSettings
    sweep_space = {
        "method.temperature": {"log_uniform": [5, 50]},
        "method.support_weight": {"log_uniform": [0.05, 2]},
        "method.conditional_weight": {"uniform": [0, 1]},
    }

    def infer(self, points: Points) -> Tensor:
        adam = self.settings.solver == "adam"
        return (self._by_adam if adam else self._alternating)(points)[..., points.given :]

    def _alternating(self, points: Points) -> Tensor:
        """Each prototype stays a mixture of the points, so only their products are needed."""
        settings, given, queries = self.settings, points.given, points.queries.shape[1]
        gram, mixtures = points.features @ points.features.mT, points.mixtures()
        real = points.members.sum(1, keepdim=True)
        labelled = real * settings.support_weight / (1 + settings.conditional_weight)
        weights = torch.cat(
            [labelled / real.sum(-1, True), real.new_full((len(real), 1, queries), 1 / queries)], -1
        )
        evenness = settings.marginal_weight / (1 + settings.marginal_weight)
        for _ in range(settings.steps):
            found = nearness(mixtures, gram).mul_(settings.temperature / 2).log_softmax(1)
            # In logarithms, since a class that has no queries would round to none at all.
            wanted = found[..., given:] * (1 + settings.conditional_weight)
            wanted = wanted.sub_(wanted.logsumexp(-1, keepdim=True), alpha=evenness).softmax(1)
            wanted, found = torch.cat([points.members, wanted], dim=-1), found.exp_()
            wanted, found = wanted.mul_(weights), found.mul_(weights)
            moved = (wanted - found).addcmul_(mixtures, found.sum(-1, keepdim=True))
            mixtures = moved.div_(wanted.sum(-1, keepdim=True))
        return nearness(mixtures, gram) * (settings.temperature / 2)

    def _by_adam(self, points: Points) -> Tensor:
        """The gradient is written out, since autograd's bookkeeping would cost more."""
        settings, given, features = self.settings, points.given, points.features
        prototypes, real = points.prototypes(), points.members.sum(1, keepdim=True)
        labelled = settings.support_weight * real / real.sum(-1, keepdim=True)
        optimizer = Adam([prototypes], settings.lr)
        slope = self._slope(points)

        def logits() -> Tensor:
            lengths = prototypes.square().sum(-1, keepdim=True)
            scale = settings.temperature
            return torch.baddbmm(lengths, prototypes, features.mT, beta=-scale / 2, alpha=scale)

        for _ in range(settings.steps):
            found = logits().softmax(1)
            asked = found[..., given:]
            pull = settings.marginal_weight * slope(asked.mean(-1, keepdim=True))
            pull = (pull - settings.conditional_weight * slope(asked)).mul_(asked / asked.shape[-1])
            by_query = pull - asked * pull.sum(1, keepdim=True)
            slopes = torch.cat([(found[..., :given] - points.members) * labelled, by_query], -1)
            slopes *= settings.temperature
            totals = slopes.sum(-1, keepdim=True)
            optimizer.step([(slopes @ features).addcmul_(prototypes, totals, value=-1)])
        return logits()

    def _slope(self, points: Points) -> Callable[[Tensor], Tensor]:
        """Of minus the entropy in the probabilities, less a constant that a softmax ignores."""
        return lambda probabilities: probabilities.clamp(min=1e-30).log()


class AlphaTIMSettings(_Settings):
    name: str = "alpha-tim"
    alpha: float | None = Field(None, gt=1)
    """Default: from 2 at one shot to 7 at five or more, as in the paper."""
    support_weight: PositiveFloat = 1
    conditional_weight: NonNegativeFloat = 1


class AlphaTIM(TIM):
    """TIM with Tsallis's entropy, which lets the queries' classes be of unequal sizes."""

    Settings = AlphaTIMSettings
    sweep_space = {"method.alpha": {"uniform": [2, 10]}, "method.lr": {"log_uniform": [1e-4, 1e-2]}}

    def infer(self, points: Points) -> Tensor:
        return self._by_adam(points)[..., points.given :]

    def _slope(self, points: Points) -> Callable[[Tensor], Tensor]:
        shots = points.members.sum(2, keepdim=True).mean(1, keepdim=True)
        alpha = self.settings.alpha or (2 + 1.25 * (shots - 1)).clamp(max=7)
        return lambda probabilities: probabilities.pow(alpha - 1) * (alpha / (alpha - 1))
