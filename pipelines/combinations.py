"""Refuse parts that cannot work together, before any image is read."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from ..data_prep.errors import UserError
from ..data_prep.plugins import is_plugin
from ..methods.backbones.clip import is_clip
from ..methods.backbones.settings import FOR_VECTORS, BackboneSettings
from ..methods.method import MethodSettings
from ..methods.parts.augmenter import AugmenterSettings
from ..methods.parts.composition import find_augmenter, transforms_of
from ..methods.parts.transforms import TRANSFORMS, FeatureSettings
from ..methods.pretraining.settings import Objective
from ..methods.registry import find_method
from ..methods.transfer.aggregate import NEEDS_SEVERAL, Aggregate
from .semantics import Semantics

if TYPE_CHECKING:
    from .recipe import Recipe


def _refuse(impossible: object, message: str) -> None:
    if impossible:
        raise UserError(message)


def check_parts(
    backbone: BackboneSettings,
    features: FeatureSettings,
    augmenter: AugmenterSettings,
    method: MethodSettings,
) -> None:
    """What holds whether or not anything trains."""
    name, kind = method.name, find_method(method.name)
    reading = {f"features.{key}": given for key, given in features.given.items()}
    reading["backbone.others"] = bool(backbone.others)
    making = {"augmenter.name": find_augmenter(augmenter)}
    moving = {"features.transforms": features.transforms}

    def refuse_any(impossible: object, keys: Mapping[str, object], reason: str) -> None:
        if impossible and (key := next(filter(keys.get, keys), None)):
            raise UserError(f"{reason}, so it cannot take {key}. Set {key}=null.")

    adapts = f"{name} adapts the backbone itself and has no fixed features"
    refuse_any(kind.adapts(method), reading | making | moving, adapts)
    refuse_any(kind.needs_maps, reading | making, f"{name} compares the positions of one map")
    widening = {"features.layers": features.layers, "features.upright": features.upright}
    refuse_any(kind.needs_clip, widening | moving, f"{name} needs CLIP's own space")
    others = {"backbone.others": backbone.others}
    refuse_any(kind.needs_clip and not kind.takes_others, others, f"{name} needs CLIP's own space")
    refuse_any(not kind.uses_support, making, f"{name} ignores the support set")
    refuse_any(backbone.name in FOR_VECTORS, reading, f"{backbone.name} takes no images")
    opaque = is_clip(backbone.name) or is_plugin(backbone.name)
    refuse_any(opaque, {"features.layers": features.layers}, f"{backbone.name} shows no blocks")
    _refuse(
        kind.needs_clip and not (is_clip(backbone.name) or backbone.start),
        f"{name} needs CLIP. Set backbone.name=clip:ViT-B-32.openai.",
    )
    _refuse(
        features.views > 1 and not features.augment.active,
        "features.views would all be the same image. Set features.augment.flip=true.",
    )
    _refuse(
        features.upright and features.turns == 1,
        "features.upright says how turns are combined. Set features.turns=8, or leave it out.",
    )
    _refuse(
        augmenter.name == "trinet" and not features.layers,
        "trinet works on several layers. Set features.layers=[1,2,3].",
    )


def check_semantics(
    semantics: Semantics, backbone: BackboneSettings, method: MethodSettings, user: str | None
) -> None:
    """`user` is the part that reads them, if one does."""
    source = semantics.source or backbone.name
    _refuse(
        not user and semantics != Semantics(),
        f"Nothing here reads class semantics: {method.name} does not. Set semantics=null.",
    )
    _refuse(
        user and not (semantics.source or is_clip(backbone.name) or backbone.start),
        f"{user} needs class semantics. Set semantics.source to a table of attributes, a file of "
        "word vectors, or a text encoder such as clip:ViT-B-32.openai.",
    )
    _refuse(
        find_method(method.name).needs_clip and source != backbone.name,
        f"{method.name} reads names with its own text tower. Set semantics.source=null.",
    )
    _refuse(
        semantics.descriptions and not (is_clip(source) or backbone.start),
        "semantics.descriptions need a text encoder. Set semantics.source=clip:ViT-B-32.openai.",
    )


def check_recipe(recipe: "Recipe") -> None:
    check_parts(recipe.backbone, recipe.features, recipe.augmenter, recipe.method)
    check_semantics(recipe.semantics, recipe.backbone, recipe.method, recipe.semantics_user)
    _check_training(recipe)
    _check_pretraining(recipe)


def _check_training(recipe: "Recipe") -> None:
    name, kind, trains = recipe.method.name, recipe.method_type, recipe.train.steps
    transforms, learnt = transforms_of(kind, recipe.features), None
    parts = [(one, TRANSFORMS[one].fitted, TRANSFORMS[one].learnt) for one in transforms]
    if augmenter := find_augmenter(recipe.augmenter):
        parts.append((str(recipe.augmenter.name), augmenter.fitted, False))
    for part, is_fitted, is_learnt in parts:
        _refuse(
            is_fitted and trains and not recipe.frozen,
            f"{part} is fitted to the backbone's features, which training would change. Set "
            "backbone.frozen=true, or train without it and give that model as backbone.start.",
        )
        _refuse(
            is_fitted and learnt,
            f"{part} is fitted before training, and {learnt} would then change what it is given. "
            f"Put {learnt} after it, or leave one out.",
        )
        _refuse(
            is_learnt and not (trains and kind.differentiable),
            f"{part} is learnt in meta-training. Set train.steps, with a method that training can "
            "learn through, such as protonet or r2d2.",
        )
        _refuse(
            is_fitted and "untrained" in recipe.baselines,
            f"The untrained baseline would have {part} unfitted. Set baselines=[].",
        )
        learnt = part if is_learnt else learnt
    _refuse(
        kind.needs_semantics and recipe.frozen and not (learnt or kind.uses_names(recipe.method)),
        f"{name} would train nothing that the test uses. Add the transform adapter, or set "
        "backbone.frozen=false or method.at_test=true.",
    )
    _refuse(
        kind.family == "transfer" and kind.adapts_backbone and recipe.backbone.frozen,
        f"{name} tunes the backbone. Set backbone.frozen=false, and train.steps=0 not to train it.",
    )
    _refuse(
        kind.needs_semantics and kind.differentiable and not trains,
        f"{name} learns what class semantics say about images. Set train.steps.",
    )
    _refuse(
        recipe.backbone.precision != "float32" and kind.adapts_backbone and kind.fixed_ways,
        f"{name} takes gradients of gradients, or small steps. Set backbone.precision=float32.",
    )
    several = recipe.features.layers or recipe.backbone.others or recipe.pretrain.has_columns
    _refuse(
        issubclass(kind, Aggregate) and not (several or recipe.backbone.start),
        NEEDS_SEVERAL,
    )


def _check_pretraining(recipe: "Recipe") -> None:
    given, backbone = recipe.pretrain, recipe.backbone
    changed = [
        k for k, field in Objective.model_fields.items() if getattr(given, k) != field.default
    ]
    if not given.steps:
        if key := next((key for key in changed if key != "label_smoothing"), None):
            raise UserError(f"pretrain.{key} would change nothing. Set pretrain.steps.")
        return
    _refuse(
        not (given.labels or given.rotation or given.contrastive),
        "With pretrain.labels=0 nothing is learnt. Set pretrain.rotation or pretrain.contrastive.",
    )
    _refuse(
        given.distillations and not given.labels,
        "Distillation passes on what a head has learnt from labels. Set pretrain.labels=1.",
    )
    _refuse(
        given.contrastive and not given.augment.active,
        "pretrain.contrastive compares two changed copies of an image. Set pretrain.augment.",
    )
    _refuse(
        given.sharing and len(recipe.data.pairs) < 2,
        "pretrain.sharing makes a task of each source. List two or more in data.source.",
    )
    _refuse(
        given.sharing and (given.mixup or given.cutmix),
        "Mixing would cross the tasks of pretrain.sharing. Leave out pretrain.mixup and cutmix.",
    )
    _refuse(
        given.has_columns
        and (
            backbone.name not in ("conv4", "resnet12") or backbone.start or recipe.features.layers
        ),
        f"pretrain.sharing={given.sharing} copies a new conv4 or resnet12 for each source. Choose "
        "one of those, without backbone.start and features.layers, or set pretrain.sharing=hard.",
    )
    _refuse(
        backbone.name in FOR_VECTORS and (given.rotation or given.mixup or given.cutmix),
        "Feature vectors cannot be turned or mixed as images are. Leave those keys out.",
    )
    _refuse(
        given.rotation and recipe.data.rotations,
        "With data.rotations no turn of an image is the upright one, so pretrain.rotation cannot "
        "be learnt. Set data.rotations=false.",
    )
    idle = {"tie": given.sharing != "soft", "adversary": not given.target}
    idle["temperature"] = not given.distillations
    if key := next(filter(idle.get, changed), None):
        raise UserError(f"pretrain.{key} would change nothing, since its loss is off. Remove it.")
    _refuse(backbone.name == "identity", "identity has no weights. Set pretrain.steps=0.")
