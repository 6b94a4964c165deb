"""A saved model: a folder with the weights and a card that says how to use them."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from safetensors.torch import load

from ..data_prep.files import Place, place, staged_folder, write_file
from ..data_prep.schema import Schema
from ..data_prep.several import source_and_class
from ..data_prep.splits import Split
from ..data_prep.stored import explaining_damage, read_versioned
from ..methods.backbones.backbone import Preprocessing
from ..methods.backbones.factory import make_backbone, other_backbones
from ..methods.backbones.readout import read_out
from ..methods.backbones.settings import BackboneSettings
from ..methods.method import Method
from ..methods.parts.augmenter import AugmenterSettings
from ..methods.parts.composition import compose
from ..methods.parts.transforms import FeatureSettings
from ..methods.randomness import seeded
from ..methods.registry import AnyMethodSettings, find_method
from ..tasks.protocol import Protocol
from .checkpoints import write_tensors
from .semantics import Semantics

FORMAT_VERSION = 3
CARD, WEIGHTS = "model.json", "weights.safetensors"
NO_IMAGES = np.zeros(0, np.int64)
_SEEN = "seen_images"


class Card(Schema):
    format_version: int = FORMAT_VERSION
    name: str
    backbone: BackboneSettings
    columns: int = 1
    """The copies of the network, one for each training source."""
    stitched: bool = False
    features: FeatureSettings = FeatureSettings()
    augmenter: AugmenterSettings = AugmenterSettings()
    semantics: Semantics = Semantics()
    semantic_width: int = 0
    method: AnyMethodSettings
    preprocessing: Preprocessing
    protocol: Protocol
    rotations: bool
    split: Split
    split_names: dict[str, str] = {}
    """By source."""
    data_fingerprint: str
    training_classes: list[str]
    validation_classes: list[str]
    """The classes that chose the checkpoint."""
    meta_trained: bool = False
    pretrained_here: bool = False
    """Whether the recipe had a `pretrain` stage."""
    labelled_share: float = 1
    """Of each training class's images."""
    drops_copies: bool = False
    """Whether the recipe said leaks=drop."""
    train_seconds: float = 0
    earlier_classes: list[str] = []
    """Those that the model of `backbone.start` had trained or validated on."""
    earlier_splits: list[str] = []
    """Those that it had trained on."""
    history: list[str] = []
    """What else the weights have learnt from, in words."""
    temperature: float = 1
    """It divides the logits, and was fitted on validation classes."""

    @property
    def seen_classes(self) -> list[str]:
        return [*self.training_classes, *self.validation_classes, *self.earlier_classes]

    @property
    def training_splits(self) -> set[str]:
        sources = {source_and_class(name)[0] for name in self.training_classes}
        return {*(self.split_names.get(s, self.split.name) for s in sources), *self.earlier_splits}

    @property
    def poolings(self) -> int:
        side = self.preprocessing.input_size
        return self.backbone.poolings or find_method(self.method.name).poolings(side)

    @property
    def class_count(self) -> int:
        return len(self.training_classes) * (4 if self.rotations else 1)

    def passed_on(self, own: dict[str, Any]) -> dict[str, Any]:
        """The fields `own` of a model whose backbone starts as this one's."""
        stages = [f"meta-trained as {self.method.name}"] if self.meta_trained else []
        return own | {
            "columns": self.columns,
            "stitched": self.stitched,
            "earlier_classes": sorted(set(self.seen_classes)),
            "earlier_splits": sorted(self.training_splits),
            "pretrained_here": self.pretrained_here or own["pretrained_here"],
            "labelled_share": max(self.labelled_share, own["labelled_share"]),
            "history": [*self.history, *stages, *own["history"]],
        }

    def build(self, seed: int = 0, download: bool = True) -> Method:
        """The method before any training. `download` fetches published weights."""
        pretrained = self.backbone.pretrained and download and not self.backbone.start
        kind, features = find_method(self.method.name), self.features
        settings = self.backbone.model_copy(
            update={"pretrained": pretrained, "poolings": self.poolings}
        )
        with seeded(seed, torch.device("cpu")):
            backbone = make_backbone(settings, self.preprocessing, self.columns, self.stitched)
            others = other_backbones(settings, self.preprocessing.size, download)
            backbone = read_out([backbone, *others], features)
            if settings.frozen:
                backbone.freeze()
            method = kind(backbone, self.method, self.protocol.ways)
            return compose(method, features, self.augmenter, self.class_count, self.semantic_width)


@dataclass(frozen=True)
class Model:
    card: Card
    method: Method
    seen_images: np.ndarray = field(default_factory=NO_IMAGES.copy)
    """The ids of the training and validation images, which outlast a renamed folder."""

    def save(self, folder: Place) -> None:
        with staged_folder(folder) as staging:
            seen = {_SEEN: torch.from_numpy(self.seen_images)}
            write_tensors(staging / WEIGHTS, self.method.state_dict() | seen)
            write_file(staging / CARD, self.card.model_dump_json(indent=1))

    @classmethod
    def load(cls, folder: str | Place) -> "Model":
        """Open a model folder, in evaluation mode. Nothing is downloaded or unpickled."""
        remedy = f"Give a folder that holds a run's {CARD} and {WEIGHTS}."
        with explaining_damage(what := f"The model {folder}", remedy):
            card = read_versioned(place(folder) / CARD, Card, what)
            method = card.build(download=False)
            tensors = load((place(folder) / WEIGHTS).read_bytes())
            seen = tensors.pop(_SEEN).numpy()
            method.load_state_dict(tensors)
        return cls(card, method.eval(), seen)
