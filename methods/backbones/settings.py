"""The recipe's `backbone` section."""

from collections.abc import Callable

from pydantic import Field, field_validator
from torch import nn

from ...data_prep.errors import UserError, did_you_mean
from ...data_prep.plugins import is_plugin, load_plugin
from ...data_prep.schema import Schema
from .backbone import Precision
from .clip import CLIP, clip_config, is_clip
from .convnets import conv4, resnet10, resnet12

TIMM = "timm:"
OWN: dict[str, Callable[..., nn.Module]] = {
    "conv4": conv4,
    "resnet10": resnet10,
    "resnet12": resnet12,
}
FOR_VECTORS = ("identity", "mlp")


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
        if name in OWN or name in FOR_VECTORS:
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
    def needs_training(self) -> bool:
        """Whether it starts with random weights."""
        return not (self.downloads or self.start or self.name == "identity")

    @property
    def published(self) -> list[str]:
        """The names of all the published weights in it."""
        return [self.name, *self.others] if self.downloads else self.others


def is_published(name: str) -> bool:
    return name.startswith(TIMM) or is_clip(name)


def _published_name(name: str) -> str:
    if name.startswith(CLIP):
        clip_config(name)
        return name
    import timm  # It takes a second to import, which the project's own networks are spared.

    bare = name.removeprefix(TIMM)
    if not timm.is_model(bare):
        choices = [*OWN, *FOR_VECTORS, *(TIMM + model for model in timm.list_models())]
        raise UserError(f"There is no backbone '{name}'. {did_you_mean(name, choices)}")
    try:
        timm.models.get_pretrained_cfg(bare)
    except RuntimeError:
        tagged = timm.list_pretrained(bare.partition(".")[0] + ".*")
        raise UserError(f"timm has no weights '{bare}'. {did_you_mean(bare, tagged)}") from None
    return TIMM + bare
