"""The recipe's `pretrain` and `train` sections."""

from typing import Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
)

from ..data_prep.errors import UserError
from ..data_prep.files import checked_path
from ..data_prep.schema import Schema
from ..methods.pretraining.settings import Objective
from ..tasks.augment import Augment
from ..tasks.protocol import ONLY_FOR_TESTING, protocol_named
from .group import Device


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
    def _checked(cls, target: str | None) -> str | None:
        return target and checked_path(target)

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
        if name and (name := protocol_named(name)) in ONLY_FOR_TESTING:
            raise UserError(f"{name} episodes are for testing. Leave train.protocol out.")
        return name
