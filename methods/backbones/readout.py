"""Features from several layers, several backbones, or several views of an image."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt, field_validator
from torch import Tensor, nn

from ...data_prep.errors import UserError
from ...data_prep.schema import Schema
from ...tasks.augment import Augment
from .backbone import Backbone
from .convnets import BLOCKS, Plain


class ReadoutSettings(Schema):
    layers: list[PositiveInt] = Field([], max_length=64)
    """Blocks of the backbone, from 1, whose mean maps are added to its features."""
    views: int = Field(1, ge=1, le=100)
    """Features are averaged over the image and so many less one copies, changed by `augment`."""
    augment: Augment = Augment(flip=True)
    turns: int = 1
    """Also average them over the image's four quarter turns, or those and their mirror images."""
    upright: bool = False
    """Lay the turns' features end to end instead, for images whose orientation has a meaning."""

    @field_validator("turns")
    @classmethod
    def _whole_sets(cls, turns: int) -> int:
        if turns not in (1, 4, 8):
            raise ValueError("give 1, 4 or 8")
        return turns

    @property
    def given(self) -> dict[str, bool]:
        """By key: whether it asks for more than the backbone's own features."""
        return {"layers": bool(self.layers), "views": self.views > 1, "turns": self.turns > 1}


class _Members(nn.Module):
    def __init__(self, members: list[Backbone], settings: ReadoutSettings) -> None:
        super().__init__()
        self.members, self.settings = nn.ModuleList(members), settings

    def extra_repr(self) -> str:
        """It enters the fingerprint of cached features."""
        inputs = [member.preprocessing for member in self.members]
        return f"{self.settings.model_dump(include=set(ReadoutSettings.model_fields))}, {inputs}"

    def pieces(self, images: Tensor) -> list[Tensor]:
        """The first backbone's own output comes first."""
        first: Any
        first, *others = self.members
        layers = self.settings.layers
        found = _from_layers(first, images, layers) if layers else [first(images)]
        found += [other(images) for other in others]
        return [F.normalize(piece, dim=1) for piece in found] if len(found) > 1 else found

    def forward(self, images: Tensor) -> Tensor:
        given = self.settings
        if self.training:
            # One pass. Repeating its features keeps the width and all angles.
            return torch.cat(self.pieces(images) * (given.turns if given.upright else 1), dim=1)
        turned = [self._averaged(_turned(images, turn)) for turn in range(given.turns)]
        return torch.cat(turned, dim=1) if given.upright else torch.stack(turned).mean(0)

    def _averaged(self, images: Tensor) -> Tensor:
        each = [torch.cat(self.pieces(view), dim=1) for view in self._views(images)]
        return torch.stack(each).mean(0)

    def _views(self, images: Tensor) -> list[Tensor]:
        """Every image gets the same changes, so its features depend on nothing else."""
        draws = np.random.default_rng(0).random((self.settings.views - 1, Augment.DRAWS))
        draws[:, Augment.MIRROR] = np.arange(len(draws)) % 2
        each = (torch.tensor(draw).expand(images.shape[0], -1) for draw in draws)
        return [images, *(self.settings.augment(images, uniform) for uniform in each)]


class Readout(Backbone):
    """Several pieces are each scaled to unit length, and laid end to end."""

    network: _Members

    def __init__(self, members: list[Backbone], settings: ReadoutSettings) -> None:
        frozen = [member.frozen for member in members]
        super().__init__(_Members(members, settings), members[0].preprocessing)
        with torch.no_grad():
            pieces = self.eval().network.pieces(self.blank())
        parts = [piece.shape[1] for piece in pieces] if len(pieces) > 1 else self.core.parts
        self.parts = parts * (settings.turns if settings.upright else 1)
        self.train(not all(frozen))

    @property
    def members(self) -> list[Any]:
        return list(self.network.members)

    def _outputs(self, images: Tensor) -> Tensor:
        return self.network(images)


def read_out(members: list[Backbone], settings: ReadoutSettings) -> Backbone:
    """A lone backbone whose own features are wanted stays as it is."""
    plain = len(members) == 1 and not any(settings.given.values())
    return members[0] if plain else Readout(members, settings)


def _turned(images: Tensor, turn: int) -> Tensor:
    """By so many quarters. From 4 on, the mirror image is turned."""
    images = images.flip(-1) if turn >= 4 else images
    for _ in range(turn % 4):
        images = images.flip(-1).mT  # ONNX has no rot90.
    return images


def _from_layers(backbone: Backbone, images: Tensor, layers: list[int]) -> list[Tensor]:
    """The network's own features, and then the mean over positions of each block's map."""
    network: Any = backbone.network
    with backbone.precise(images):
        maps = backbone.inputs(images)
        if isinstance(network, Plain):
            every = []
            for block in network:
                every.append(maps := block(maps))
            own, blocks = maps, every[:BLOCKS]
        elif not hasattr(network, "forward_intermediates"):
            raise UserError("This backbone does not show its blocks. Set features.layers=null.")
        else:
            last, blocks = network.forward_intermediates(maps, norm=True)
            own = network.forward_head(last)
    if max(layers) > len(blocks):
        raise UserError(f"The backbone has {len(blocks)} blocks. Lower features.layers.")
    means = [blocks[layer - 1].to(images).mean((2, 3)) for layer in layers]
    return [own.to(images), *means]
