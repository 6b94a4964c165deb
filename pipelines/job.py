"""What the workers do for a recipe: train, save and test."""

from typing import Any

import numpy as np

from ..data_prep.errors import UserError
from ..data_prep.files import Place
from ..data_prep.progress import Report, silent
from ..data_prep.schema import Schema
from ..data_prep.several import Source, sources_of
from ..data_prep.splits import Split
from ..data_prep.store import Store
from ..methods.backbones.preprocessing import check_columns, choose_preprocessing
from ..methods.method import Method
from ..methods.metric.protonet import ProtoNet, ProtoNetSettings
from ..methods.parts.composition import fitted_parts
from ..tasks.batches import BatchSampler, TargetSampler
from ..tasks.pool import Pool
from ..tasks.sampler import EpisodeSampler
from .checkpoints import Position
from .exam import Exam, Marks
from .extras import Extras
from .group import Group
from .memory import explaining_memory
from .model import NO_IMAGES, Card, Model
from .recipe import Baseline, Recipe
from .scoring import score, validation_temperature
from .stages import Stages
from .stamps import TARGET_IMAGES, subject_of

_CALIBRATION_TASKS = 32
_ON_THE_CARD = ("name", "backbone", "features", "augmenter", "semantics", "method", "protocol")
_CENTROIDS: tuple[Baseline, ...] = ("centroid", "cosine-centroid")


class Findings(Schema):
    stages: dict[str, Position]
    val_accuracy: float | None = None
    marks: Marks = Marks()
    train_seconds: float = 0


class Job:
    """A recipe on its data. Making one checks all that can be checked before training."""

    def __init__(
        self, recipe: Recipe, store: Store, split: Split, extras: Extras | None = None
    ) -> None:
        self.recipe, self.store, self.split, self.extras = recipe, store, split, extras or Extras()
        protocol, seed, shape = recipe.protocol, recipe.seed, recipe.train_shape
        rotations, pretrain = recipe.data.turned(split, protocol), recipe.pretrain
        self.exam = Exam(Source(store, split), protocol, rotations, recipe.leaks)
        self.training_pool = pool = Pool(store, split, "train", rotations, self.exam.leaky)
        for each in (pool, *self.exam.pools):
            each.describe(self.extras.meanings)
        self.batches = self.tasks = self.val = self.target = None
        if pretrain.steps:
            views = 2 if pretrain.contrastive else 1
            self.batches = BatchSampler(pool, pretrain.images, seed, shape.labelled_share, views)
        if recipe.train.steps:
            own = recipe.train.ways or recipe.train.shots or recipe.train.queries
            self.tasks = EpisodeSampler(pool, shape, seed, "train" if own else "protocol")
        if any(stage.steps and stage.val_episodes for stage in (pretrain, recipe.train)):
            self.val = self.val_episodes()
        if self.extras.target:
            self.target = self._target(Store(self.extras.target))
        self._fitted = fitted_parts(recipe.method_type, recipe.features, recipe.augmenter)
        self._check_data()

        self.card = self._card()
        self.exam.admit(self.card, self.extras.start.seen_images if self.extras.start else None)
        self.subject = subject_of(self.card)

    def val_episodes(self) -> EpisodeSampler:
        pool = Pool(self.store, self.split, "val", self.training_pool.turns > 1, self.exam.leaky)
        pool.describe(self.extras.meanings)
        return EpisodeSampler(pool, self.recipe.val_shape, self.recipe.protocol.seed)

    def untrained(self, seed: int) -> Method:
        method = self.card.build(seed)
        if start := self.extras.start:
            weights = Model.load(start.folder).method.backbone.core.state_dict()
            method.backbone.core.load_state_dict(weights)
        return method

    def check_method(self) -> None:
        """Build the method once, which also fetches published weights for the workers."""
        method, name = self.card.build(), self.recipe.method.name
        if self.tasks and not any(weight.requires_grad for weight in method.parameters()):
            thawing = (
                ""
                if self.recipe.method_type.needs_frozen_backbone
                else ", or backbone.frozen=false"
            )
            raise UserError(
                f"{name} has nothing to train on a frozen backbone. Set train.steps=0{thawing}."
            )

    @explaining_memory()
    def execute(self, folder: Place, group: Group, report: Report = silent) -> Findings:
        """Do the job, with checkpoints and the model under `folder`. All workers call this."""
        recipe, stages = self.recipe, Stages(self, folder, group, report)
        method, positions = stages.complete(), stages.positions
        if tasks := self.tasks:
            batches = (tasks.draw([index]).items[0] for index in range(_CALIBRATION_TASKS))
            method.calibrate(tasks.pool.images(items, group.device) for items in batches)
        seconds = group.size * sum(position.seconds for position in positions.values())
        seconds += self.extras.start.card.train_seconds if self.extras.start else 0
        temperature = validation_temperature(method, self.val, group) if self.val else 1
        if group.leads:
            found = {"train_seconds": seconds, "temperature": temperature}
            card = self.card.model_copy(update=found)
            Model(card, method, self._seen_images()).save(folder / "model")
        names = [*recipe.baselines, *(_CENTROIDS if positions else ())]
        baselines: dict[str, Method] = {name: self._baseline(name, method) for name in names}
        marks = self.exam.sit(method, baselines, folder, group, report, recipe.report)
        return Findings(stages=positions, marks=marks, train_seconds=seconds)

    @explaining_memory()
    def validate(self, folder: Place, group: Group, report: Report = silent) -> Findings:
        """Train as `execute` does, and score on the validation classes. No test image is read."""
        stages = Stages(self, folder, group, report)
        method, positions = stages.complete(), stages.positions
        if "train" in positions:
            return Findings(stages=positions, val_accuracy=positions["train"].best_accuracy)
        if not method.adapts_backbone:
            method.backbone.freeze()
        episodes = self.recipe.train.val_episodes
        found = score(method, self.val_episodes(), episodes, group, report, cache=True)
        return Findings(stages=positions, val_accuracy=found.accuracy)

    @explaining_memory()
    def pretrain(self, folder: Place, group: Group, report: Report = silent) -> Findings:
        return Findings(stages=Stages(self, folder, group, report).pretrain().positions)

    def _target(self, store: Store) -> TargetSampler:
        if store.manifest.columns != self.store.manifest.columns:
            raise UserError("pretrain.target must be images as the source is, or have its columns.")
        held_out = (Pool(self.store, self.split, part, leaky=True) for part in ("val", "test"))
        withheld = np.concatenate([pool.image_ids() for pool in held_out])
        whole = Pool(store, Split(name="target", test=store.manifest.classes), "test")
        return TargetSampler(whole, self.recipe.pretrain.images, self.recipe.seed, withheld)

    def _check_data(self) -> None:
        recipe, pool, name = self.recipe, self.training_pool, self.split.name
        if recipe.backbone.needs_training and not len(pool.rows):
            raise UserError(
                f"The split {name} has no training classes, and the backbone has no weights. "
                "Choose a pretrained backbone.name such as timm:resnet18."
            )
        if self._fitted and not (len(pool.rows) and pool.counts.all()):
            raise UserError(
                f"{self._fitted[0]} is fitted to images of each training class, and the split "
                f"{name} lacks them. Give a data.split that has some, or leave that part out."
            )
        if recipe.pretrain.sharing and self._training_sources() < 2:
            raise UserError("pretrain.sharing needs two sources that have training classes.")
        changes = [s.augment.active for s in (recipe.pretrain, recipe.train) if s.steps]
        if self.store.manifest.kind == "vectors" and any(changes):
            raise UserError(
                "Feature vectors cannot be shifted or turned. Set train.augment=null and "
                "pretrain.augment=null."
            )

    def _training_sources(self) -> int:
        return sum(bool(one.split.train) for one in sources_of(self.store, self.split).values())

    def _card(self) -> Card:
        recipe, split, start = self.recipe, self.split, self.extras.start
        pretrain, sources = recipe.pretrain, sources_of(self.store, split)
        if start:
            check_columns(inputs := start.card.preprocessing, self.store)
        else:
            inputs = choose_preprocessing(recipe.backbone, self.training_pool)
        own: dict[str, Any] = {
            "preprocessing": inputs,
            "columns": self._training_sources() if pretrain.has_columns else 1,
            "stitched": pretrain.sharing == "cross-stitch",
            "pretrained_here": bool(self.batches),
            "labelled_share": recipe.train_shape.labelled_share or 1,
            "history": [TARGET_IMAGES] if self.target else [],
        }
        return Card(
            **{key: getattr(recipe, key) for key in _ON_THE_CARD},
            **(start.card.passed_on(own) if start else own),
            semantic_width=self.extras.semantic_width,
            rotations=self.training_pool.turns > 1,
            split=split,
            split_names={name: one.split.name for name, one in sources.items()},
            data_fingerprint=self.store.manifest.fingerprint,
            training_classes=split.train if self.batches or self.tasks or self._fitted else [],
            validation_classes=split.val if self.val else [],
            meta_trained=bool(self.tasks),
            drops_copies=recipe.leaks == "drop",
        )

    def _seen_images(self) -> np.ndarray:
        seen = [self.extras.start.seen_images if self.extras.start else NO_IMAGES]
        seen += [self.training_pool.image_ids()] if self.card.training_classes else []
        seen += [self.val.pool.image_ids()] if self.val else []
        seen += [self.target.pool.image_ids()[self.target.items]] if self.target else []
        return np.unique(np.concatenate(seen))

    def _baseline(self, name: Baseline, trained: Method) -> Method:
        if name == "untrained":
            return self.untrained(self.recipe.seed)
        settings = ProtoNetSettings(normalize=name == "cosine-centroid")
        return ProtoNet(trained.backbone, settings, self.recipe.protocol.ways)
