"""Make a backbone from its name."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from pydantic import Field, field_validator
from torch import nn

from ...data_prep.errors import UserError, did_you_mean, some
from ...data_prep.images import RESIZE
from ...data_prep.plugins import is_plugin, load_plugin
from ...data_prep.schema import Schema
from ...data_prep.store import Store
from ...tasks.pool import Pool
from ..solvers import mlp
from .backbone import Backbone, Precision, Preprocessing
from .cached import cached_weights
from .clip import CLIP, Towers, clip_config, is_clip
from .columns import Columns
from .convnets import SMALLEST_INPUT, conv4, resnet10, resnet12

TIMM = "timm:"
_OWN: dict[str, Callable[..., nn.Module]] = {
    "conv4": conv4,
    "resnet10": resnet10,
    "resnet12": resnet12,
}
FOR_VECTORS = ("identity", "mlp")
_LARGEST_DEFAULT_INPUT = 224
_IMAGES_FOR_STATISTICS = 1024


class BackboneSettings(Schema):
    name: str = "conv4"
    """One of the own networks, timm:NAME, clip:NAME, or MODULE:CLASS, which takes `channels`."""
    width: int = Field(64, ge=2, le=4096)
    """The filters in the first block of conv4 and the resnets."""
    poolings: int | None = Field(None, ge=1, le=4)
    """How many blocks of conv4 and resnet12 halve the map. Default: what the method asks for."""
    pretrained: bool = True
    """Start a timm model from its published weights."""
    frozen: bool = False
    """Leave the backbone as it is after pre-training, and train on its cached features."""
    input_size: int | None = Field(None, ge=8, le=1024)
    """Default: a pretrained model's own size, at most 224; for other backbones, data.size."""
    growth: float = Field(1, ge=1, le=4)
    """Each block of conv4 has this many times the filters of the last."""
    average: bool = False
    """Average conv4's last map over its positions, where the default flattens it."""
    precision: Precision = "float32"
    start: str | None = None
    """A model whose backbone this one starts as."""
    others: list[str] = Field([], max_length=16)
    """Pretrained backbones, always frozen, whose features are added to this one's."""

    @field_validator("name")
    @classmethod
    def _known(cls, name: str) -> str:
        if name in _OWN or name in FOR_VECTORS:
            return name
        if is_plugin(name):
            found = load_plugin(name)
            # A model's card names this too, so it must not be able to call just any function.
            if not (isinstance(found, type) and issubclass(found, nn.Module)):
                raise UserError(f"The backbone '{name}' is not a subclass of torch.nn.Module.")
            return name
        return _published_name(name)

    @field_validator("others")
    @classmethod
    def _all_published(cls, names: list[str]) -> list[str]:
        return list(map(_published_name, names))

    @property
    def downloads(self) -> bool:
        """Whether the backbone starts from published weights."""
        return self.pretrained and is_published(self.name)

    @property
    def published(self) -> list[str]:
        """The names of all the published weights in it."""
        return [self.name] * self.downloads + self.others


def is_published(name: str) -> bool:
    return name.startswith(TIMM) or is_clip(name)


def _published_name(name: str) -> str:
    if name.startswith(CLIP):
        clip_config(name)
        return name
    import timm  # It takes a second to import, which the project's own networks are spared.

    bare = name.removeprefix(TIMM)
    if not timm.is_model(bare):
        choices = [*_OWN, *FOR_VECTORS, *(TIMM + model for model in timm.list_models())]
        raise UserError(f"There is no backbone '{name}'. {did_you_mean(name, choices)}")
    try:
        timm.models.get_pretrained_cfg(bare)
    except RuntimeError:
        tagged = timm.list_pretrained(bare.partition(".")[0] + ".*")
        raise UserError(f"timm has no weights '{bare}'. {did_you_mean(bare, tagged)}") from None
    return TIMM + bare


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
    if settings.name in _OWN and side < SMALLEST_INPUT:
        raise UserError(
            f"{settings.name} needs images of at least {SMALLEST_INPUT} px, not {side}. "
            "Raise data.size."
        )
    return Preprocessing(
        size=origin.size, resize=origin.resize, input_size=side, mean=mean, std=std
    )


def make_backbone(
    settings: BackboneSettings,
    preprocessing: Preprocessing,
    columns: int = 1,
    stitched: bool = False,
) -> Backbone:
    """Without `settings.others`."""
    if is_published(settings.name):
        with explaining_weights(settings.name, preprocessing.input_size):
            backbone = Backbone(_published_network(settings, preprocessing), preprocessing)
    else:
        network = _own_network(settings, preprocessing)
        network = Columns(network, columns, stitched) if columns > 1 else network
        backbone = Backbone(network, preprocessing)
    backbone.precision = settings.precision
    return backbone


def other_backbones(settings: BackboneSettings, size: int, download: bool) -> list[Backbone]:
    shared = settings.model_dump(include={"input_size", "precision"})
    each = (BackboneSettings(name=name, pretrained=download, **shared) for name in settings.others)
    return [make_backbone(one, published_preprocessing(one, size)).freeze() for one in each]


def _own_network(settings: BackboneSettings, preprocessing: Preprocessing) -> Any:
    name, width, channels = settings.name, settings.width, len(preprocessing.mean)
    if name == "identity":
        return nn.Identity()
    if name == "mlp":
        inputs = preprocessing.size
        return nn.Sequential(nn.BatchNorm1d(inputs), *mlp(inputs, 4 * width, 4 * width, width))
    if is_plugin(name):
        return load_plugin(name)(channels=channels)
    options = [settings.poolings or 4] * (name != "resnet10")
    shape = [settings.growth, settings.average] * (name == "conv4")
    return _OWN[name](channels, width, *options, *shape)


@contextmanager
def explaining_weights(name: str, side: int | None = None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Could not fetch the weights of {name} ({str(error).splitlines()[0]}). "
            "Check the connection. To train without them, set backbone.pretrained=false."
        ) from error
    except (AssertionError, RuntimeError) as error:  # The libraries have no error types.
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise UserError(
            f"{name} cannot be built{f' for {side} px images' * bool(side)} ({error}). "
            "Check backbone.input_size and backbone.pretrained."
        ) from error


def _published_network(settings: BackboneSettings, preprocessing: Preprocessing) -> nn.Module:
    if is_clip(settings.name):
        return Towers(settings.name, settings.pretrained, preprocessing.input_size)
    import timm

    name = settings.name.removeprefix(TIMM)
    config = timm.models.get_pretrained_cfg(name)
    fixed = getattr(config, "fixed_input_size", False)
    cached = cached_weights(config.hf_hub_id, config.hf_hub_filename or "model.safetensors")
    return timm.create_model(
        name,
        pretrained=settings.pretrained,
        pretrained_cfg_overlay={"file": cached, "custom_load": False} if cached else None,
        num_classes=0,
        in_chans=len(preprocessing.mean),
        img_size=preprocessing.input_size if fixed else None,
    )
