"""Zero-shot Prototypical Networks (Snell, Swersky and Zemel, 2017)."""

import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from ...tasks.episodes import Support
from ..method import Method, MethodSettings
from ..solvers import squared_distances


class ZeroShotSettings(MethodSettings):
    name: str = "zero-shot-protonet"
    width: int = Field(1024, ge=1, le=16_384)
    """Of the space that images and classes are mapped to."""


class ZeroShotProtoNet(Method):
    """A class's prototype comes from its semantic vector. The support images are not used."""

    Settings = ZeroShotSettings
    family = "semantic"
    needs_semantics, uses_support = True, False

    def expect_semantics(self, width: int) -> None:
        self.of_images = nn.Linear(self.backbone.width, self.settings.width)
        self.of_classes = nn.Linear(width, self.settings.width)

    def adapt(self, support: Support) -> Tensor:
        # Attribute tables come as shares, percentages or counts, so only the direction is used.
        return F.normalize(self.of_classes(F.normalize(support.meanings, dim=-1)), dim=-1)

    def predict(self, state: Tensor, query: Tensor) -> Tensor:
        return -squared_distances(self.of_images(query), state)
