"""What a job needs beside its images, in a form that is cheap to send to workers."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..data_prep.files import Place
from .model import Card
from .semantics import Meanings


class Start(NamedTuple):
    """The model of `backbone.start`."""

    folder: Place
    card: Card
    seen_images: np.ndarray
    fingerprint: str


@dataclass(frozen=True)
class Extras:
    meanings: Meanings = field(default_factory=dict)
    target: Place | None = None
    """The store of `pretrain.target`."""
    start: Start | None = None

    @property
    def semantic_width(self) -> int:
        return len(next(iter(self.meanings.values()), ()))
