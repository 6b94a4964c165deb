"""Choose how files become a backbone's input."""

import numpy as np

from ...data_prep.errors import UserError, some
from ...data_prep.images import RESIZE
from ...data_prep.store import Store
from ...tasks.pool import Pool
from .backbone import Preprocessing
from .clip import clip_config, is_clip
from .convnets import SMALLEST_INPUT
from .settings import FOR_VECTORS, OWN, TIMM, BackboneSettings

_LARGEST_DEFAULT_INPUT = 224
_IMAGES_FOR_STATISTICS = 1024


def published_preprocessing(settings: BackboneSettings, size: int | None) -> Preprocessing:
    """What the weights were trained with, for images of `size` or else of the network's own."""
    if is_clip(settings.name):
        trained = clip_config(settings.name)
    else:
        import timm

        given = timm.models.get_pretrained_cfg(settings.name.removeprefix(TIMM))
        trained = {"size": given.input_size[-1], "mean": given.mean, "std": given.std}
    side = settings.input_size or min(trained["size"], _LARGEST_DEFAULT_INPUT)
    return Preprocessing(
        size=size or side, resize=RESIZE, input_size=side, mean=trained["mean"], std=trained["std"]
    )


def vector_preprocessing(columns: list[str]) -> Preprocessing:
    wide = len(columns)
    return Preprocessing(size=wide, resize="", input_size=wide, mean=[0], std=[1], columns=columns)


def check_columns(inputs: Preprocessing, store: Store) -> None:
    """Refuse a store that is not what a trained model takes."""
    if inputs.columns != store.manifest.columns:
        takes = f"a table of {some(inputs.columns)}, in their order" if inputs.vectors else "images"
        raise UserError(f"The model takes {takes}. Give data of that kind.")


def choose_preprocessing(settings: BackboneSettings, pool: Pool) -> Preprocessing:
    """What published weights were trained with, or else the statistics of `pool`'s pixels."""
    origin, vectors = pool.store.manifest.origin, pool.store.manifest.kind == "vectors"
    if vectors != (settings.name in FOR_VECTORS):
        raise UserError(
            f"{settings.name} takes {'images' if vectors else 'feature vectors'}, and the source "
            f"holds none. Set backbone.name={'mlp' if vectors else 'conv4'}."
        )
    if vectors:
        return vector_preprocessing(pool.store.manifest.columns)
    if settings.downloads:
        chosen = published_preprocessing(settings, origin.size)
        return chosen.model_copy(update={"resize": origin.resize})
    spread = pool.rows[:: max(1, len(pool.rows) // _IMAGES_FOR_STATISTICS)]
    side, channels = settings.input_size or origin.size, pool.store.manifest.shape[-1]
    # At most 32 x 32 pixels of each image, so that large images cost no more.
    step = max(1, origin.size // 32)
    sample = [pool.store.gather(row)[0, ::step, ::step] for row in spread[:, None]]
    pixels = np.reshape(sample, (-1, channels)) / 255
    mean, std = pixels.mean(0).tolist(), pixels.std(0).clip(min=1 / 255).tolist()
    if settings.name in OWN and side < SMALLEST_INPUT:
        raise UserError(
            f"{settings.name} needs images of at least {SMALLEST_INPUT} px, not {side}. "
            "Raise data.size."
        )
    return Preprocessing(
        size=origin.size, resize=origin.resize, input_size=side, mean=mean, std=std
    )
