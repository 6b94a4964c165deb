"""What published weights were trained on, and what of a test set that is known to include."""

import re

from ...tasks.pool import Pool
from .clip import is_clip
from .settings import TIMM

# A word of a timm tag -> the data, and the part of ImageNet that it includes.
_DATA = {
    "in1k": ("ImageNet-1k", "imagenet-1k"),
    "in12k": ("ImageNet-12k", "imagenet-12k"),
    "in21k": ("ImageNet-21k", "imagenet-22k"),
    "in22k": ("ImageNet-22k", "imagenet-22k"),
    "dino": ("ImageNet-1k", "imagenet-1k"),
    "mae": ("ImageNet-1k", "imagenet-1k"),
    "lvd142m": ("LVD-142M, which includes ImageNet", "imagenet-22k"),
    "openai": ("OpenAI's unpublished image-text pairs", None),
    "laion2b": ("LAION-2B", None),
}


def _tag(backbone: str) -> str:
    if is_clip(backbone):
        return backbone.rpartition(".")[2]
    import timm

    return timm.models.get_pretrained_cfg(backbone.removeprefix(TIMM)).tag or ""


def _data(backbone: str) -> list[tuple[str, str | None]]:
    return list(dict.fromkeys(_DATA[word] for word in _tag(backbone).split("_") if word in _DATA))


def training_data(backbone: str) -> str:
    names = ", then ".join(name for name, _ in _data(backbone))
    # A tag can also name data that is not listed here, such as JFT.
    return f"{names or 'unknown data'} ({_tag(backbone)})"


def known_overlap(backbone: str, pool: Pool) -> str | None:
    """None means that none is known, not that there is none."""
    from timm.data import ImageNetInfo

    if not (subsets := {subset for _, subset in _data(backbone) if subset}):
        return None
    if all(re.search(r"(^|/)\d{3}\.[A-Z]", name) for name in pool.classes):
        return "CUB shares images and bird species with ImageNet, which the weights were trained on"
    if not (ids := [m[0] for name in pool.classes if (m := re.search(r"n\d{8}", name))]):
        return None
    seen = {name for subset in subsets for name in ImageNetInfo(subset).label_names()}
    count = sum(name in seen for name in ids)
    what = f"{count} of the {len(pool.classes)} test classes are ImageNet classes"
    return f"{what} that the weights were trained on" if count else None
