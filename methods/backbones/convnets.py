"""The networks that few-shot papers train from scratch."""

from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

from .normalisation import pooled_block

SMALLEST_INPUT = 16
"""Conv4 and ResNet-12 halve their input four times."""
BLOCKS = 4


def _convolution(inputs: int, outputs: int, side: int = 3) -> list[nn.Module]:
    # No bias: the normalisation would subtract it again.
    return [
        nn.Conv2d(inputs, outputs, side, padding=side // 2, bias=False),
        nn.BatchNorm2d(outputs),
    ]


class _Block(nn.Sequential):
    def forward(self, maps: Tensor) -> Tensor:
        return pooled_block(maps, *self)


class Plain(nn.Sequential):
    """A network that draws no random numbers and branches on no value, so it can be batched."""

    def forward_features(self, maps: Tensor) -> Tensor:
        for block in list(self)[:BLOCKS]:
            maps = block(maps)
        return maps


class Conv4(Plain):
    """Its blocks are small enough that compiling them pays."""


def conv4(
    channels: int, width: int, poolings: int = 4, growth: float = 1, average: bool = False
) -> nn.Sequential:
    """Four blocks of `width` filters, flattened (Vinyals et al., 2016)."""
    widths = [round(width * growth**block) for block in range(BLOCKS)]
    layers = [_convolution(*pair) for pair in pairwise([channels, *widths])]
    blocks: list[nn.Module] = [_Block(*each) for each in layers[:poolings]]
    blocks += [nn.Sequential(*each, nn.ReLU()) for each in layers[poolings:]]
    if average:
        blocks.append(nn.AdaptiveAvgPool2d(1))
    return Conv4(*blocks, nn.Flatten())


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, pools: bool) -> None:
        super().__init__()
        self.pool = nn.MaxPool2d(2) if pools else nn.Identity()
        self.body = nn.Sequential(
            *_convolution(inputs, outputs),
            nn.LeakyReLU(0.1),
            *_convolution(outputs, outputs),
            nn.LeakyReLU(0.1),
            *_convolution(outputs, outputs),
        )
        self.shortcut = nn.Sequential(*_convolution(inputs, outputs, 1))

    def forward(self, maps: Tensor) -> Tensor:
        return F.leaky_relu(self.pool(self.body(maps) + self.shortcut(maps)), 0.1)


def resnet12(channels: int, width: int, poolings: int = 4) -> nn.Sequential:
    """Four residual blocks, averaged over positions. Width 64 gives 64-160-320-640 filters."""
    widths = (channels, width, width * 5 // 2, width * 5, width * 10)
    blocks = [_Residual(*pair, n < poolings) for n, pair in enumerate(pairwise(widths))]
    return Plain(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def resnet10(channels: int, width: int) -> nn.Module:
    """The ImageNet ResNet with one basic block to a stage (Chen et al., 2019), for 224 px."""
    from timm.models.resnet import BasicBlock, ResNet

    widths = (width, 2 * width, 4 * width, 8 * width)
    options = {"num_classes": 0, "in_chans": channels, "zero_init_last": False}
    return ResNet(BasicBlock, (1, 1, 1, 1), channels=widths, **options)
