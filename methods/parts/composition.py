"""Backbone, then feature transforms, then a support augmenter, then any method on features."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ...data_prep.errors import UserError, did_you_mean, some
from ...tasks.episodes import Episodes, Support
from ..backbones.backbone import Backbone
from ..method import Method, Outcome
from ..randomness import TaskNoise, seeded
from .augmenter import SMOTE, Augmenter, AugmenterSettings, DistributionCalibration, GaussianNoise
from .base import Base, Shapes
from .generators import GAN, VAE, DeepSMOTE, DeltaEncoder, Diffusion
from .transforms import TRANSFORMS, FeatureSettings, Transform
from .trinet import DualTriNet

AUGMENTERS: dict[str, type[Augmenter]] = {
    "noise": GaussianNoise,
    "smote": SMOTE,
    "deepsmote": DeepSMOTE,
    "delta-encoder": DeltaEncoder,
    "distribution-calibration": DistributionCalibration,
    "vae": VAE,
    "gan": GAN,
    "diffusion": Diffusion,
    "trinet": DualTriNet,
}
_OWN_STREAM = 0x5EED  # Or an augmenter would draw the same noise as the method.


def find_augmenter(settings: AugmenterSettings) -> type[Augmenter] | None:
    given = settings.model_dump(exclude={"name"}, exclude_none=True).keys()
    if not (name := settings.name):
        if given:
            raise UserError(f"augmenter.{min(given)} needs an augmenter.name, such as noise.")
        return None
    if name not in AUGMENTERS:
        raise UserError(f"There is no augmenter '{name}'. {did_you_mean(name, AUGMENTERS)}")
    if foreign := given - (own := AUGMENTERS[name].defaults.keys()):
        raise UserError(f"{name} has no augmenter.{min(foreign)}. Its keys are {some(own, 9)}.")
    return AUGMENTERS[name]


def transforms_of(kind: type[Method], features: FeatureSettings) -> list[str]:
    return list(kind.default_transforms if features.transforms is None else features.transforms)


def fitted_parts(
    kind: type[Method], features: FeatureSettings, augmenter: AugmenterSettings
) -> list[str]:
    """The names of those that are fitted to the training classes' features."""
    found = [name for name in transforms_of(kind, features) if TRANSFORMS[name].fitted]
    return found + [name for name in [augmenter.name] if name and AUGMENTERS[name].fitted]


class Composed(Method):
    """`method`, on transformed features and an enlarged support set."""

    def __init__(
        self, method: Method, transforms: list[Transform], augmenter: Augmenter | None
    ) -> None:
        nn.Module.__init__(self)
        self.method, self.transforms, self.augmenter = method, nn.ModuleList(transforms), augmenter
        shown = ("settings", "ways", "family", "uses_unlabelled", "fixed_ways", "differentiable")
        vars(self).update({name: getattr(method, name) for name in shown}, progress=0.0)

    @property
    def backbone(self) -> Backbone:  # type: ignore[override]
        return self.method.backbone

    @property
    def transductive(self) -> bool:
        return self.method.transductive

    @property
    def synthetic_examples(self) -> int:
        own = self.augmenter.settings.samples if self.augmenter else 0
        return own + self.method.synthetic_examples

    @property
    def needs_fitting(self) -> bool:
        return any(part and part.fitted for part in (*self.transforms, self.augmenter))

    @torch.no_grad()
    def fit(self, base: Base, seed: int) -> None:
        """Each part in turn, on what the earlier ones make of the features."""
        features, device = self.backbone.local(base.features), base.features.device
        transform: Any
        for transform in self.transforms:
            transform.fit(features.flatten(0, -2))
            features = transform(features)
        if self.augmenter:
            with seeded(seed, torch.device("cpu")), seeded(seed, device):
                self.augmenter.fit(base._replace(features=features.flatten(-2)))

    def embed(self, episodes: Episodes) -> Episodes:
        return self.method.embed(episodes)

    def calibrate(self, batches: Iterable[Tensor]) -> None:
        self.method.calibrate(batches)

    def adapt(self, support: Support) -> Any:
        return self.method.adapt(self._enlarged(self._moved(support)))

    def extend(self, state: Any, support: Support, known: int) -> Any:
        if self.augmenter:
            return self.adapt(support)
        return self.method.extend(state, self._moved(support), known)

    def predict(self, state: Any, query: Tensor) -> Tensor:
        return self.method.predict(state, self._transformed(query))

    def loss(self, episodes: Episodes) -> Outcome:
        self.method.progress = self.progress
        support = self._enlarged(self._moved(episodes.support))
        query = self._transformed(episodes.query)
        return self.method.loss(Episodes(support, query, episodes.answers))

    def synthesised(self, support: Support) -> tuple[Tensor, Tensor] | None:
        moved = self._moved(support)
        if not self.augmenter:
            return self.method.synthesised(moved)
        return moved.inputs, self._made_up(moved)

    def _transformed(self, features: Tensor) -> Tensor:
        """A map's positions are transformed one by one."""
        vectors = self.backbone.local(features)
        for transform in self.transforms:
            vectors = transform(vectors)
        return vectors.flatten(-2)

    def _moved(self, support: Support) -> Support:
        unlabelled = None if support.unlabelled is None else self._transformed(support.unlabelled)
        return replace(support, inputs=self._transformed(support.inputs), unlabelled=unlabelled)

    def _enlarged(self, support: Support) -> Support:
        return support.joined_by(self._made_up(support)) if self.augmenter else support

    def _made_up(self, support: Support) -> Tensor:
        assert self.augmenter
        return self.augmenter(support, TaskNoise(tuple(s + _OWN_STREAM for s in support.seeds)))


def compose(
    method: Method,
    features: FeatureSettings,
    augmenter: AugmenterSettings,
    classes: int,
    semantic_width: int,
) -> Method:
    """A new `method` with its parts, for so many training `classes`."""
    backbone, names = method.backbone, transforms_of(type(method), features)
    method.expect_classes(classes)
    if method.needs_semantics:
        method.expect_semantics(semantic_width)
    kind = find_augmenter(augmenter)
    if not (names or kind):
        return method
    transforms = [TRANSFORMS[name](backbone.map_shape[-1], features) for name in names]
    shapes = Shapes(backbone.parts, classes, features.examples, semantic_width)
    return Composed(method, transforms, kind(shapes, augmenter) if kind else None)


def own_weights(method: Method) -> dict[str, Tensor]:
    """All but the backbone's, under names that do not depend on whether it has parts."""
    named = ((key.removeprefix("method."), value) for key, value in method.state_dict().items())
    return {key: value for key, value in named if not key.startswith("backbone.")}
