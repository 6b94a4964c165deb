"""Augment a batch of images at once, on whichever device holds it."""

import math
from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt
from torch import Tensor

from ..data_prep.schema import Schema


def to_grey(images: Tensor) -> Tensor:
    """[..., 1 or 3, height, width] -> [..., 1, height, width], with the ITU-R 601 weights."""
    if images.shape[-3] == 1:
        return images
    red, green, blue = images.split(1, dim=-3)
    return 0.299 * red + 0.587 * green + 0.114 * blue


class Augment(Schema):
    """Each image gets its own draw of every change. Edge pixels fill what a move uncovers."""

    crop: NonNegativeInt = 0
    """Pad by this many pixels and crop back at random."""
    flip: bool | Literal["classes"] = False
    """Mirror half of the images, left to right, or half of a task's classes, each as a whole."""
    rotate: float = Field(0, ge=0, le=180)
    """Turn by up to this many degrees."""
    stretch: float = Field(0, ge=0, lt=1)
    """Scale each axis, and shear, by up to this fraction."""
    jitter: float = Field(0, ge=0, le=1)
    """Scale brightness, contrast and saturation by up to this fraction."""

    DRAWS: ClassVar[int] = 10
    MIRROR: ClassVar[int] = 2
    """The draw that flips an image if it is under a half."""

    @property
    def active(self) -> bool:
        return self._moves or self.jitter > 0

    @property
    def _moves(self) -> bool:
        return bool(self.crop or self.flip or self.rotate or self.stretch)

    def __call__(self, images: Tensor, uniform: Tensor) -> Tensor:
        """Change `images` [image, channel, side, side] by `uniform` [image, DRAWS] in 0..1."""
        uniform = uniform.to(images)
        if self._moves:
            images = self._move(images, uniform[:, :7])
        if self.jitter:
            factors = 1 + self.jitter * (2 * uniform[:, 7:, None, None] - 1)
            brightness, contrast, saturation = factors.split(1, dim=1)
            images = (images * brightness).clamp_(0, 1)
            images = to_grey(images).mean((2, 3), keepdim=True).lerp(images, contrast).clamp_(0, 1)
            images = to_grey(images).lerp(images, saturation).clamp_(0, 1)
        return images

    def _move(self, images: Tensor, uniform: Tensor) -> Tensor:
        """Crop, flip, turn and stretch as one affine map, so that pixels are resampled once."""
        # Whole pixels, so that a crop or a flip alone blurs nothing.
        pixels = (uniform[:, :2] * (2 * self.crop + 1)).floor().clamp(max=2 * self.crop) - self.crop
        x, y = (pixels * 2 / images.shape[-1]).unbind(1)
        mirror = 1 - 2 * bool(self.flip) * (uniform[:, self.MIRROR] < 0.5)
        angle = math.radians(self.rotate) * (2 * uniform[:, 3] - 1)
        wide, tall, shear = (self.stretch * (2 * uniform[:, 4:] - 1)).unbind(1)
        wide, tall, cos, sin = mirror * (1 + wide), 1 + tall, angle.cos(), angle.sin()
        maps = torch.stack([wide * cos, shear - tall * sin, x, wide * sin, tall * cos, y], dim=1)
        grid = F.affine_grid(maps.view(-1, 2, 3), list(images.shape), align_corners=False)
        return F.grid_sample(images, grid, padding_mode="border", align_corners=False)
