"""A saved or a published model, with the changes that need no training."""

from dataclasses import dataclass
from typing import Any

from pydantic import Field

from ..data_prep.errors import UserError, some
from ..data_prep.files import Place
from ..data_prep.schema import Schema
from ..data_prep.splits import Split
from ..methods.backbones.backbone import Precision, Preprocessing
from ..methods.backbones.clip import CLIP
from ..methods.backbones.settings import TIMM, BackboneSettings
from ..methods.method import Method
from ..methods.parts.augmenter import AugmenterSettings
from ..methods.parts.composition import own_weights, transforms_of
from ..methods.parts.transforms import FeatureSettings
from ..methods.registry import AnyMethodSettings, find_method
from ..tasks.protocol import Protocol
from .combinations import check_parts, check_semantics
from .lookup import model_folder
from .model import Card, Model
from .overrides import Settings, apply, flatten
from .semantics import Meanings, Semantics, meanings_of

DEFAULT = "default"
_DEFAULT_BACKBONE = "timm:vit_small_patch14_dinov2.lvd142m"
_DEFAULT_KEYS = {"features.layers": [6, 9, 12], "backbone.others": ["timm:resnet18.a1_in1k"]}
_FIXED_BY_TRAINING = {"backbone.input_size", "features.examples", "augmenter.steps", "augmenter.lr"}
_CHANGEABLE = {"name", "method", "features", "augmenter", "semantics"}


class BackboneChanges(Schema):
    input_size: int | None = Field(None, ge=8, le=1024)
    """Of a published model alone."""
    precision: Precision = "float32"
    others: list[str] = []


class Variation(Schema):
    """Its keys default to the model's own."""

    name: str
    backbone: BackboneChanges = BackboneChanges()
    features: FeatureSettings = FeatureSettings()
    augmenter: AugmenterSettings = AugmenterSettings()
    semantics: Semantics = Semantics()
    method: AnyMethodSettings


@dataclass(frozen=True)
class Named:
    """What a user's name for a model stands for."""

    name: str
    backbone: BackboneSettings
    saved: Model | None = None

    @classmethod
    def of(cls, model: str | Place, vectors: bool = False) -> "Named":
        """With `vectors`, the default model takes ready features as they are."""
        if model == DEFAULT:
            return cls(DEFAULT, BackboneSettings(name="identity" if vectors else _DEFAULT_BACKBONE))
        if str(model).startswith((TIMM, CLIP)):
            return cls(str(model), BackboneSettings(name=str(model)))
        saved = Model.load(folder := model_folder(model))
        return cls(str(folder), saved.card.backbone, saved)

    def settings(
        self, schema: type[Settings], more: dict[str, Any], changes: dict[str, Any]
    ) -> Settings:
        """`schema` is a `Variation`, and `more` has defaults for what it adds."""
        own: dict[str, Any] = {"name": self.name, "method.normalize": True}
        if self.saved:
            own = flatten(self.saved.card.model_dump(include=_CHANGEABLE))
            own |= flatten(self.backbone.model_dump(include={"others", "precision"}), "backbone.")
        elif self.name == DEFAULT:
            own = {"name": DEFAULT, "method.name": "auto"}
            own |= {} if self.backbone.name == "identity" else _DEFAULT_KEYS
        settings: Any = apply(schema, own | more, changes)
        unused = {f"method.{key}" for key in find_method(settings.method.name).training_settings}
        unused |= _FIXED_BY_TRAINING if self.saved else set()
        if unused := unused & changes.keys():
            raise UserError(f"{some(unused)} cannot change after training. Use `metashot run`.")
        backbone = self.backbone_for(settings)
        check_parts(backbone, settings.features, settings.augmenter, settings.method)
        if find_method(settings.method.name).uses_names(settings.method):
            check_semantics(settings.semantics, backbone, settings.method, settings.method.name)
        return settings

    def backbone_for(self, settings: Variation) -> BackboneSettings:
        changes = settings.backbone.model_dump(exclude_none=True) | {"start": None}
        changes |= {"poolings": self.saved.card.poolings} if self.saved else {}
        return BackboneSettings(**dict(self.backbone) | changes)

    def card(self, settings: Variation, protocol: Protocol, inputs: Preprocessing) -> Card:
        """`inputs` are those of a published model. A saved one has its own."""
        changed = {key: getattr(settings, key) for key in _CHANGEABLE}
        changed |= {"backbone": self.backbone_for(settings), "protocol": protocol}
        if not self.saved:
            untrained = {"training_classes": [], "validation_classes": [], "data_fingerprint": ""}
            nothing: dict[str, Any] = {"rotations": False, "split": Split(name="none"), **untrained}
            return Card(**changed, **nothing, preprocessing=inputs)
        card, name = self.saved.card, settings.method.name
        check_fixed_ways(card.model_copy(update={"method": settings.method}), protocol.ways)
        if card.meta_trained and card.method.name != name:
            changed["history"] = [*card.history, f"meta-trained as {card.method.name}"]
        if (_front(card), card.method) != (
            _front(card.model_copy(update=changed)),
            settings.method,
        ):
            changed["temperature"] = 1
        return card.model_copy(update=changed)

    def method(self, card: Card) -> Method:
        """That of `card`, with the saved weights that it needs, ready to classify."""
        saved = self.saved
        method = card.build(download=not saved or card.backbone.others != self.backbone.others)
        needed = own_weights(method)
        weights = own_weights(saved.method) if saved and _front(saved.card) == _front(card) else {}
        if saved and saved.card.augmenter.name != card.augmenter.name:
            weights = {key: w for key, w in weights.items() if not key.startswith("augmenter.")}
        if any(key not in weights or weights[key].shape != needed[key].shape for key in needed):
            raise UserError(
                f"With these settings {card.method.name} needs trained weights that this model "
                "does not have. Train it with `metashot run`, where backbone.start names a model."
            )
        for key, tensor in needed.items():
            tensor.copy_(weights[key])
        if saved:
            old, new = saved.method.backbone.members, method.backbone.members
            alike = card.backbone.others == self.backbone.others
            for source, target in zip(old, new if alike else new[:1], strict=False):
                target.load_state_dict(source.state_dict())
        if not method.adapts_backbone:
            method.backbone.freeze()  # Its features can then be cached.
        return method.eval()


def check_fixed_ways(card: Card, ways: int) -> None:
    if find_method(name := card.method.name).fixed_ways and ways != card.protocol.ways:
        raise UserError(
            f"This {name} model classifies among {card.protocol.ways} ways, not {ways}: its head "
            f"has an output for each. Train one with protocol.ways={ways}, or classify by its "
            "features with method.name=protonet."
        )


def _front(card: Card) -> object:
    """All that decides which features the parts and the method were trained on."""
    transforms = transforms_of(find_method(card.method.name), card.features)
    shaping = card.features.model_dump(include={"layers", "power", "shrinkage"})
    joined = card.features.turns if card.features.upright else 1
    return transforms, shaping, joined, card.backbone.others


def meanings_for(card: Card, classes: list[str]) -> Meanings:
    """Of classes to test. None unless the method uses them."""
    kind = find_method(card.method.name)
    if not kind.uses_names(card.method):
        return {}
    found = meanings_of(card.semantics, card.backbone.name, classes, tokens=kind.reads_tokens)
    if card.semantic_width not in (0, width := len(found[classes[0]])) and not kind.needs_clip:
        raise UserError(
            f"The model learnt from class vectors of {card.semantic_width} numbers, and "
            f"{card.semantics.source} has {width}. Give semantics of the same kind."
        )
    return found
