"""Meta-Baseline (Chen, Liu, Xu, Darrell and Wang, 2021)."""

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from ...tasks.episodes import Support
from ..backbones.backbone import Backbone
from ..method import Method, MethodSettings
from ..solvers import cosines


class MetaBaselineSettings(MethodSettings):
    name: str = "meta-baseline"
    scale: PositiveFloat = 10
    """It is learnt, from here."""


class MetaBaseline(Method):
    """Meta-trains a pre-trained backbone on cosines to the class means (Chen et al., 2021)."""

    Settings = MetaBaselineSettings
    family = "transfer"
    training_settings = ("scale",)

    def __init__(self, backbone: Backbone, settings: MetaBaselineSettings, ways: int) -> None:
        super().__init__(backbone, settings, ways)
        self.scale = nn.Parameter(torch.tensor(float(settings.scale)))

    def adapt(self, support: Support) -> Tensor:
        return support.class_means(support.inputs)

    def predict(self, state: Tensor, query: Tensor) -> Tensor:
        return self.scale * cosines(query, state)
