"""The recipe: every setting of a run. docs/recipes.md describes the keys."""

from collections.abc import Callable
from itertools import zip_longest
from typing import Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from ..data_prep.downloads import BENCHMARKS
from ..data_prep.errors import UserError
from ..data_prep.files import place
from ..data_prep.schema import Schema
from ..data_prep.splits import Split, benchmark_of, is_named
from ..data_prep.store import LARGEST_SIZE, SMALLEST_SIZE
from ..methods.backbones.factory import BackboneSettings
from ..methods.method import Method, MethodSettings
from ..methods.metric.protonet import ProtoNetSettings
from ..methods.parts.augmenter import AugmenterSettings
from ..methods.parts.composition import find_augmenter
from ..methods.parts.transforms import FeatureSettings
from ..methods.pretraining.settings import Objective
from ..methods.registry import AnyMethodSettings, find_method
from ..tasks.augment import Augment
from ..tasks.families import keeps_to_alphabets
from ..tasks.leaks import Policy
from ..tasks.protocol import Protocol, protocol_named
from .combinations import check_recipe
from .group import Device
from .semantics import Semantics
from .sweep_settings import Sweep

_MOST_SOURCES = 100
_UNLABELLED = 5  # For each class in training, as Ren et al. have it.
# The other protocols change only the test. These change what there is to learn from.
_TRAINED_AS_TESTED = ("uneven", "meta-dataset", "semi-supervised")
_ONLY_FOR_TESTING = ("open-set", "incremental")


def _listed(given: Any) -> list[Any]:
    return given if isinstance(given, list) else [given]


def check_ways(method: MethodSettings, *protocols: Protocol) -> None:
    changing = [each.name for each in protocols if each.variable or (each.sessions or 1) > 1]
    if changing and find_method(method.name).fixed_ways:
        raise UserError(
            f"{method.name} classifies among a fixed number of ways, and the protocol "
            f"{changing[0]} changes it. Choose another protocol, or method.name=protonet."
        )


class Data(Schema):
    source: str | list[str] | None = None
    """One or several. Default: download the benchmark that `split` names."""
    split: str | list[str | None] | None = None
    """One for each source."""
    size: int | None = Field(None, ge=SMALLEST_SIZE, le=LARGEST_SIZE)
    rotations: bool | None = None
    """Count each quarter turn of a class as a class. Default: for the omniglot split only."""

    @field_validator("source", "split")
    @classmethod
    def _holds_no_secret(cls, given: Any) -> Any:
        for text in filter(None, _listed(given)):
            place(text)
        return given[0] if isinstance(given, list) and len(given) == 1 else given or None

    @model_validator(mode="after")
    def _paired(self) -> Self:
        sources, splits = (len(_listed(each)) for each in (self.source, self.split))
        if self.source and self.split and sources != splits:
            raise UserError(
                f"data.source lists {sources} and data.split {splits}. Give a split for each "
                "source, as in data.split=[omniglot,null], or set data.split=null."
            )
        if max(sources, splits) > _MOST_SOURCES:
            raise UserError(f"A recipe takes at most {_MOST_SOURCES} sources.")
        return self

    @property
    def pairs(self) -> list[tuple[str | None, str | None]]:
        """Each source with its split."""
        return list(zip_longest(_listed(self.source), _listed(self.split)))

    def mapped(self, source: Callable[[str], str], split: Callable[[str], str]) -> "Data":
        """With each source that is a path, and each split that is a file, changed."""
        changed = [
            (
                source(one) if one and one not in BENCHMARKS else one,
                split(its) if its and not is_named(its) else its,
            )
            for one, its in self.pairs
        ]
        sources, splits = (list(each) if any(each) else None for each in zip(*changed, strict=True))
        return Data.model_validate(dict(self) | {"source": sources, "split": splits})

    def turned(self, split: Split, protocol: Protocol) -> bool:
        if self.rotations is not None:
            return self.rotations
        return benchmark_of(split) == "omniglot" and not keeps_to_alphabets(protocol, "omniglot")


class Stage(Schema):
    """How a stretch of training is optimised and validated."""

    steps: NonNegativeInt = 0
    meta_batch: int = Field(2, ge=1, le=1_000_000)
    """Tasks for each update, over all workers."""
    micro_batch: PositiveInt | None = None
    """Tasks that a worker holds in memory at once. Default: 1, all on features, or a GPU's fill."""
    optimizer: Literal["adam", "sgd"] = "adam"
    momentum: float = Field(0.9, ge=0, lt=1)
    """Of sgd."""
    lr: PositiveFloat = 1e-3
    schedule: Literal["cosine", "linear", "step", "constant"] = "cosine"
    warmup: float = Field(0, ge=0, lt=1)
    """The fraction of the steps over which the rate rises to `lr`."""
    weight_decay: NonNegativeFloat = 0
    clip_value: PositiveFloat | None = None
    clip_norm: PositiveFloat | None = None
    augment: Augment = Augment()
    validate_every: PositiveInt | None = None
    """Steps between validations and checkpoints. Default: a tenth of the steps, at least 50."""
    validate_at: list[PositiveInt] | None = None
    """Steps to validate after, in place of that default. The last step always is one."""
    checkpoint_seconds: PositiveFloat = 120
    """Also write a checkpoint about this often."""
    val_episodes: int = Field(500, ge=0, le=1_000_000)
    """With 0, nothing is validated and the last weights are kept."""

    @field_validator("val_episodes")
    @classmethod
    def _has_a_spread(cls, episodes: int) -> int:
        if episodes == 1:
            raise ValueError("give 0, or at least 2")
        return episodes

    def validates(self, done: int) -> bool:
        """Whether a validation and a checkpoint follow the update numbered `done`, from 1."""
        usual = max(50, self.steps // 10) if self.validate_at is None else self.steps
        listed = done == self.steps or done in (self.validate_at or ())
        return listed or done % (self.validate_every or usual) == 0

    def step_at(self, tasks: int) -> int:
        """The update after which about `tasks` have been seen."""
        return max(1, round(tasks / self.meta_batch))


class Pretrain(Objective, Stage):
    images: int = Field(64, ge=2)
    """The batch that stands for one task."""

    @field_validator("target")
    @classmethod
    def _holds_no_secret(cls, target: str | None) -> str | None:
        place(target or "")
        return target

    @property
    def stage_names(self) -> list[str]:
        later = (f"distil-{number}" for number in range(1, self.distillations + 1))
        return ["pretrain", *later] if self.steps else []


class Train(Stage):
    steps: NonNegativeInt = 1000
    meta_batch: int = Field(4, ge=1, le=1_000_000)
    protocol: str | None = None
    """The kind of training episodes."""
    ways: int | None = Field(None, ge=2)
    """This and the next three default to the protocol's."""
    shots: PositiveInt | None = None
    queries: PositiveInt | None = None
    unlabelled: NonNegativeInt | None = None
    workers: PositiveInt | None = None
    """Default: one for each GPU, or else each core, and no more than a meta-batch has tasks."""
    threads: PositiveInt | None = None
    """For each worker. Default: 1, or the spare cores too if `workers` is left to the default."""
    device: Device = "auto"
    compile: bool | None = None
    """Default: if the run is long enough to repay it."""

    @field_validator("protocol")
    @classmethod
    def _trains(cls, name: str | None) -> str | None:
        if name and (name := protocol_named(name)) in _ONLY_FOR_TESTING:
            raise UserError(f"{name} episodes are for testing. Leave train.protocol out.")
        return name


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
        return Protocol(**given | {key: value for key, value in own.items() if value is not None})

    @property
    def val_shape(self) -> Protocol:
        name = self.protocol.name
        return Protocol(**self._as("standard" if name in _ONLY_FOR_TESTING else name))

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
        ready = self.backbone.downloads or self.backbone.start or self.backbone.name == "identity"
        if self.frozen and not (self.pretrain.steps or ready):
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
