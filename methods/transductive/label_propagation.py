"""Label propagation (Zhou et al., 2004)."""

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from ..solvers import solve
from .inference import Inference, InferenceSettings, Points


class LabelPropagationSettings(InferenceSettings):
    name: str = "label-propagation"
    neighbours: PositiveInt = 20
    alpha: float = Field(0.7, gt=0, lt=1)
    sharpness: PositiveFloat = Field(3, le=20)
    """An edge weighs exp(-sharpness * squared distance)."""


class LabelPropagation(Inference):
    """TPN's inference on fixed features, with one length scale for all points."""

    Settings = LabelPropagationSettings
    sweep_space = {
        "method.alpha": {"uniform": [0.1, 0.99]},
        "method.sharpness": {"log_uniform": [1, 20]},
    }
    settings: LabelPropagationSettings

    def infer(self, points: Points) -> Tensor:
        settings, features = self.settings, points.features
        affinity = (2 * settings.sharpness * (features @ features.mT - 1)).exp()
        scores = propagate(affinity, points.members, settings.neighbours, settings.alpha)
        return scores[:, points.given :].clamp(min=1e-30).log().mT


def propagate(affinity: Tensor, members: Tensor, neighbours: int, alpha: float) -> Tensor:
    """Scores [task, point, way], from `affinity` [task, point, point] and `Support.members`."""
    count, eye = affinity.shape[-1], torch.eye(affinity.shape[-1]).to(affinity)
    labels = F.pad(members.to(affinity), (0, count - members.shape[-1])).mT
    real = F.pad(members.sum(1).to(affinity), (0, count - members.shape[-1]), value=1)
    weights = affinity * real[:, None] * real[..., None]
    kept = torch.zeros_like(weights).scatter_(2, weights.topk(min(neighbours, count)).indices, 1)
    weights = weights * kept.maximum(kept.mT)
    scales = (weights.sum(-1) + 1e-12).rsqrt()
    return solve(eye - alpha * weights * scales[:, None] * scales[..., None], labels)
