"""The keys of `pretrain` that shape its loss."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from ...data_prep.schema import Schema

Head = Literal["linear", "cosine"]


class Objective(Schema):
    head: Head | None = None
    """Default: what the method asks for."""
    label_smoothing: float = Field(0.1, ge=0, lt=1)
    mixup: NonNegativeFloat = 0
    """This and the next are the Beta distribution's parameter. With both, a batch gets either."""
    cutmix: NonNegativeFloat = 0
    distillations: int = Field(0, ge=0, le=10)
    """How often the stage is repeated with a new network, which the last one teaches."""
    temperature: PositiveFloat = 4
    """Of distillation."""
    labels: NonNegativeFloat = 1
    """This and the next two weigh their losses."""
    rotation: NonNegativeFloat = 0
    contrastive: NonNegativeFloat = 0
    sharing: Literal["hard", "soft", "cross-stitch"] | None = None
    """Makes each source a task of its own."""
    tie: NonNegativeFloat = 0.01
    """Weighs the distance between the networks of soft sharing."""
    target: str | None = None
    """A source of unlabelled images, from the domain that the model is meant for."""
    adversary: PositiveFloat = 1
    """Where the factor of the reversed gradient ends."""

    @property
    def has_columns(self) -> bool:
        """Whether each source has a network of its own."""
        return self.sharing in ("soft", "cross-stitch")
