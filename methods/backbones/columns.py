"""A network for each of several training tasks, side by side."""

from copy import deepcopy

import torch
from torch import Tensor, nn

from .convnets import BLOCKS

_OWN_SHARE = 0.9


class CrossStitch(nn.Module):
    """Mixes the columns' maps with a learnt matrix for each channel (Misra et al., 2016)."""

    rate_factor = 10.0

    def __init__(self, columns: int, channels: int) -> None:
        super().__init__()
        others = (1 - _OWN_SHARE) / (columns - 1)
        start = torch.full((columns, columns), others).fill_diagonal_(_OWN_SHARE)
        # Flat, since only matrices and filters are decayed.
        self.shares = nn.Parameter(start[..., None].repeat(1, 1, channels).flatten())

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        shares = self.shares.view(len(maps), len(maps), -1, 1, 1).to(maps[0])
        return [sum(map(torch.mul, maps[1:], row[1:]), maps[0] * row[0]) for row in shares]


class Columns(nn.Module):
    """Copies of a Conv4 or a ResNet-12. A new domain has no column, so it gets them all."""

    def __init__(self, network: nn.Sequential, count: int, stitched: bool) -> None:
        super().__init__()
        self.columns = nn.ModuleList(deepcopy(network) for _ in range(count))
        widths = (
            [layer for layer in block.modules() if isinstance(layer, nn.Conv2d)][-1].out_channels
            for block in list(network)[:BLOCKS]
        )
        self.stitches = nn.ModuleList(
            CrossStitch(count, width) if stitched else nn.Identity() for width in widths
        )

    def forward_features(self, images: Tensor) -> Tensor:
        return torch.cat(self._through(images, BLOCKS), dim=1)

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat(self._through(images, None), dim=1)

    def _through(self, images: Tensor, depth: int | None) -> list[Tensor]:
        maps = [images] * len(self.columns)
        layers = zip(*(column.children() for column in self.columns), strict=True)
        for number, row in enumerate(list(layers)[:depth]):
            maps = [layer(own) for layer, own in zip(row, maps, strict=True)]
            if number < BLOCKS:
                maps = self.stitches[number](maps)
        return maps

    def disagreement(self) -> Tensor:
        """The squared distances of the columns' filters from their mean, summed."""
        alike = zip(*(column.parameters() for column in self.columns), strict=True)
        stacks = [torch.stack(weights) for weights in alike if weights[0].ndim > 1]
        return torch.stack([(stack - stack.mean(0)).square().sum() for stack in stacks]).sum()
