"""Features from several layers, several backbones, or several views of an image."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...data_prep.errors import UserError
from ...tasks.augment import Augment
from .backbone import Backbone
from .convnets import BLOCKS, Plain


class _Members(nn.Module):
    def __init__(
        self, members: list[Backbone], layers: list[int], views: int, augment: Augment
    ) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.layers, self.views, self.augment = layers, views, augment

    def extra_repr(self) -> str:
        """It enters the fingerprint of cached features."""
        inputs = [member.preprocessing for member in self.members]
        return f"{self.layers}, {self.views} views by {self.augment}, {inputs}"

    def pieces(self, images: Tensor) -> list[Tensor]:
        """The first backbone's own output comes first."""
        first: Any
        first, *others = self.members
        found = _from_layers(first, images, self.layers) if self.layers else [first(images)]
        found += [other(images) for other in others]
        return [F.normalize(piece, dim=1) for piece in found] if len(found) > 1 else found

    def forward(self, images: Tensor) -> Tensor:
        views = [images] if self.training else self._views(images)
        return torch.stack([torch.cat(self.pieces(view), dim=1) for view in views]).mean(0)

    def _views(self, images: Tensor) -> list[Tensor]:
        """Every image gets the same changes, so its features depend on nothing else."""
        draws = np.random.default_rng(0).random((self.views - 1, Augment.DRAWS))
        draws[:, Augment.MIRROR] = np.arange(len(draws)) % 2
        each = (torch.tensor(draw).expand(images.shape[0], -1) for draw in draws)
        return [images, *(self.augment(images, uniform) for uniform in each)]


class Readout(Backbone):
    """Several pieces are each scaled to unit length, and laid end to end."""

    network: _Members

    def __init__(
        self, members: list[Backbone], layers: list[int], views: int, augment: Augment
    ) -> None:
        frozen = [member.frozen for member in members]
        super().__init__(_Members(members, layers, views, augment), members[0].preprocessing)
        with torch.no_grad():
            pieces = self.eval().network.pieces(self.blank())
        self.parts = [piece.shape[1] for piece in pieces] if len(pieces) > 1 else self.core.parts
        self.train(not all(frozen))

    @property
    def members(self) -> list[Any]:
        return list(self.network.members)

    def _outputs(self, images: Tensor) -> Tensor:
        return self.network(images)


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
