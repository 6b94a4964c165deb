"""Decode a classifier's inputs into the arrays that its model takes."""

import os
from collections.abc import Iterator
from functools import partial

import numpy as np
from PIL import ImageOps

from ...data_prep.datasets import as_image
from ...data_prep.images import decode, fitted
from ...data_prep.reading import ahead, pixels_of
from ...data_prep.sources import SourceFile
from ...data_prep.store import Skipped
from ...methods.backbones.backbone import Preprocessing
from .inputs import Input, Item

_MOST_THREADS = 8


def arrays_of(items: list[Item], given: Preprocessing) -> Iterator[np.ndarray | Skipped]:
    """For each: uint8 [size, size, 1 or 3], or float32 [width]."""
    return ahead(partial(_array, given=given), items, min(os.cpu_count() or 1, _MOST_THREADS))


def _array(item: Item, given: Preprocessing) -> np.ndarray | Skipped:
    content = item.content
    if isinstance(content, SourceFile):
        content = pixels_of(content, given.size)
    elif not isinstance(content, Skipped):
        try:
            content = (_vector if given.columns else _pixels)(content, given.size)
        except Exception as error:  # Pillow's decoders fail in many types.
            content = Skipped(path="", reason=str(error) or type(error).__name__)
    return (
        Skipped(path=item.name, reason=content.reason) if isinstance(content, Skipped) else content
    )


def _pixels(image: Input, size: int) -> np.ndarray:
    if isinstance(image, bytes):
        return decode(image, size)
    return fitted(ImageOps.exif_transpose(as_image(image)), size)


def _vector(values: Input, width: int) -> np.ndarray:
    if (vector := np.asarray_chkfinite(values, np.float32)).shape != (width,):
        raise ValueError(f"its shape is {vector.shape}, and the model takes {width} numbers")
    return vector
