"""The recipe: every setting of a run. docs/recipes.md describes the keys."""

from typing import Any, Literal, Self

from pydantic import (
    Field,
    model_validator,
)

from ..data_prep.errors import UserError
from ..data_prep.schema import Schema
from ..methods.backbones.settings import BackboneSettings
from ..methods.method import Method, MethodSettings
from ..methods.metric.protonet import ProtoNetSettings
from ..methods.parts.augmenter import AugmenterSettings
from ..methods.parts.composition import find_augmenter
from ..methods.parts.transforms import FeatureSettings
from ..methods.registry import AnyMethodSettings, find_method
from ..tasks.leaks import Policy
from ..tasks.protocol import ONLY_FOR_TESTING, Protocol
from .combinations import check_recipe
from .data_settings import Data
from .semantics import Semantics
from .stage_settings import Pretrain, Train
from .sweep_settings import Sweep

_UNLABELLED = 5  # For each class in training, as Ren et al. have it.
# The other protocols change only the test. These change what there is to learn from.
_TRAINED_AS_TESTED = ("uneven", "meta-dataset", "semi-supervised")


def check_ways(method: MethodSettings, *protocols: Protocol) -> None:
    changing = [each.name for each in protocols if each.variable or (each.sessions or 1) > 1]
    if changing and find_method(method.name).fixed_ways:
        raise UserError(
            f"{method.name} classifies among a fixed number of ways, and the protocol "
            f"{changing[0]} changes it. Choose another protocol, or method.name=protonet."
        )


Baseline = Literal["untrained", "centroid", "cosine-centroid"]


class Recipe(Schema):
    name: str = Field("", max_length=200)
    """Running a name again resumes it."""
    seed: int = Field(0, ge=0, lt=2**63)
    data: Data = Data()
    backbone: BackboneSettings = BackboneSettings()
    features: FeatureSettings = FeatureSettings()
    augmenter: AugmenterSettings = AugmenterSettings()
    semantics: Semantics = Semantics()
    method: AnyMethodSettings = ProtoNetSettings()
    pretrain: Pretrain = Pretrain()
    train: Train = Train()
    protocol: Protocol = Protocol()
    baselines: list[Baseline] = []
    """What else to score on the test episodes. A run that trains adds both centroids."""
    leaks: Policy = "stop"
    report: bool = True
    sweep: Sweep = Field(Sweep(), exclude_if=lambda sweep: sweep == Sweep())

    def replacing(self, section: str, **values: object) -> Self:
        """A copy with other `values` in one section. They are not validated."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})

    @property
    def method_type(self) -> type[Method]:
        return find_method(self.method.name)

    def without_sweep(self) -> Self:
        return self.model_copy(update={"sweep": Sweep()})

    def code_names(self) -> list[str]:
        """The methods and backbones that it names, those in `sweep.space` too."""
        swept = (self.sweep.space.get(f"{part}.name", {}) for part in ("method", "backbone"))
        listed = [str(name) for each in swept for names in each.values() for name in names]
        return [self.method.name, self.backbone.name, *listed]

    @property
    def frozen(self) -> bool:
        return self.backbone.frozen or self.method_type.needs_frozen_backbone

    @property
    def pretraining_head(self) -> str:
        return self.pretrain.head or self.method_type.default_head

    @property
    def semantics_user(self) -> str | None:
        """The part that reads class semantics, if one does."""
        if self.method_type.needs_semantics:
            return self.method.name
        augmenter = find_augmenter(self.augmenter)
        return self.augmenter.name if augmenter and augmenter.needs_semantics else None

    @property
    def train_shape(self) -> Protocol:
        tested = self.protocol.name if self.protocol.name in _TRAINED_AS_TESTED else "standard"
        own = self.train.model_dump(include={"ways", "shots", "queries", "unlabelled"})
        given = self._as(self.train.protocol or tested)
        if given["name"] == "semi-supervised":
            given["unlabelled"] = min(given.get("unlabelled", _UNLABELLED), _UNLABELLED)
        elif self.train.unlabelled:
            raise UserError("train.unlabelled needs train.protocol=semi-supervised.")
        return Protocol(**given | {key: value for key, value in own.items() if value is not None})

    @property
    def val_shape(self) -> Protocol:
        name = self.protocol.name
        return Protocol(**self._as("standard" if name in ONLY_FOR_TESTING else name))

    def _as(self, name: str) -> dict[str, Any]:
        """The protocol's keys that mean the same in the protocol `name`."""
        given = self.protocol.each()[0].model_dump()
        if name == self.protocol.name:
            return given
        sizes = () if "meta-dataset" in (name, self.protocol.name) else ("ways", "shots", "queries")
        return {"name": name} | {key: given[key] for key in ("groups", *sizes)}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        name, method = self.method.name, self.method_type
        check_ways(self.method, self.protocol, self.train_shape)
        if method.fixed_ways and self.train_shape.ways != self.protocol.ways:
            raise UserError(
                f"{name} classifies among as many ways as it trains on, but train.ways is "
                f"{self.train.ways} and protocol.ways is {self.protocol.ways}. "
                "Set train.ways=null."
            )
        if self.frozen and self.backbone.needs_training and not self.pretrain.steps:
            raise UserError(
                f"{name} would run on a frozen backbone with random weights. "
                "Set pretrain.steps, or choose a pretrained backbone.name such as timm:resnet18."
            )
        augments = self.train.steps and self.train.augment.active
        if self.frozen and augments and not method.adapts_backbone:
            raise UserError(
                "A frozen backbone's features are computed once, so train.augment would do "
                "nothing. Set train.augment=null."
            )
        check_recipe(self)
        return self
