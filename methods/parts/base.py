"""The training classes' features, which parts are fitted to."""

from typing import NamedTuple

from torch import Tensor


class Base(NamedTuple):
    features: Tensor
    """[class, example, width]"""
    semantics: Tensor | None = None
    """[class, semantic width]"""


class Shapes(NamedTuple):
    """What a part must know before it is fitted, so that saved weights can be loaded into it."""

    parts: list[int]
    """The widths of the features' pieces."""
    classes: int
    examples: int
    semantic_width: int

    @property
    def width(self) -> int:
        return sum(self.parts)
