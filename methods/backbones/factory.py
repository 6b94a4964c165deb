"""Make a backbone from its name."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ...data_prep.errors import UserError, first_line
from ...data_prep.plugins import is_plugin, load_plugin
from ..layers import mlp
from .backbone import Backbone, Preprocessing
from .cached import cached_weights
from .clip import Towers, is_clip
from .columns import Columns
from .convnets import BLOCKS
from .preprocessing import published_preprocessing
from .settings import OWN, TIMM, BackboneSettings, is_published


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
    network, poolings = OWN[name], settings.poolings or BLOCKS
    if name == "conv4":
        return network(channels, width, poolings, settings.growth, settings.average)
    return network(channels, width) if name == "resnet10" else network(channels, width, poolings)


@contextmanager
def explaining_weights(name: str, side: int | None = None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Could not fetch the weights of {name} ({first_line(error)}). "
            "Check the connection. To train without them, set backbone.pretrained=false."
        ) from error
    except (AssertionError, RuntimeError) as error:  # The libraries have no error types.
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise UserError(
            f"{name} cannot be built{f' for {side} px images' if side else ''} ({error}). "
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
