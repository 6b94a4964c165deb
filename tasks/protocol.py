"""What an episode looks like, and how many make a score. docs/protocols.md has the definitions."""

import re
from typing import Any, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from ..data_prep.errors import UserError, did_you_mean
from ..data_prep.schema import Schema, fingerprint

PROTOCOLS: dict[str, dict[str, Any]] = {
    "standard": {},
    "uneven": {"shots": 5, "fewest_shots": 1},
    "dirichlet": {"concentration": 2, "episodes": 10_000},
    "meta-dataset": {"ways": 50, "shots": 100, "queries": 10, "support": 500, "episodes": 600},
    "within-alphabet": {"ways": 20, "shots": 1, "queries": 1},
    "semi-supervised": {"unlabelled": 20, "distractors": 0, "labelled_share": 0.4},
    "open-set": {"unknown": 5},
    "incremental": {"shots": 5, "sessions": 4},
    "bscd-fsl": {"ways": 5, "shots": [5, 20, 50], "queries": 15, "episodes": 600, "groups": False},
}
"""The defaults that each one brings."""
ONLY_FOR_TESTING = ("open-set", "incremental")
_MOST_SHOT_COUNTS = 32


def _own() -> Any:
    """A key of one protocol alone. The others refuse it, so that a name always says what ran."""
    return Field(None, exclude_if=lambda value: value is None)


def protocol_named(name: object) -> str:
    spelt = re.sub(r"[\s_]+", "-", str(name).strip().casefold())
    if spelt not in PROTOCOLS:
        raise UserError(f"There is no protocol '{name}'. {did_you_mean(spelt, PROTOCOLS)}")
    return spelt


class Protocol(Schema):
    """How a model is scored. In `meta-dataset`, ways, shots and queries cap its formulas."""

    name: str = "standard"
    ways: int = Field(5, ge=2)
    shots: PositiveInt | list[PositiveInt] = 1
    """Each of several gives a score of its own."""
    queries: PositiveInt = 15
    """For each class."""
    episodes: int = Field(1000, ge=2, le=1_000_000)
    seed: NonNegativeInt = 0
    """Apart from the training seed, so that different runs meet the same episodes."""
    groups: bool = True
    """If the source has groups, keep each on one side of an episode: support or query."""

    fewest_shots: PositiveInt | None = _own()
    concentration: PositiveFloat | None = _own()
    support: PositiveInt | None = _own()
    unlabelled: NonNegativeInt | None = _own()
    distractors: NonNegativeInt | None = _own()
    labelled_share: PositiveFloat | None = _own()
    unknown: PositiveInt | None = _own()
    sessions: PositiveInt | None = _own()

    @model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        name = protocol_named(given.get("name", "standard"))
        for key in sorted(OWN_KEYS & given.keys() - PROTOCOLS[name].keys()):
            owner = next(other for other in PROTOCOLS if key in PROTOCOLS[other])
            raise UserError(
                f"protocol.{key} belongs to the protocol {owner}, and this one is {name}. "
                f"Set protocol.name={owner}."
            )
        return PROTOCOLS[name] | given | {"name": name}

    @field_validator("shots", mode="before")
    @classmethod
    def _listed(cls, shots: Any) -> Any:
        listed = shots.replace(",", " ").split() if isinstance(shots, str) else shots
        if not isinstance(listed, list | tuple):
            return shots
        distinct = list(dict.fromkeys(map(str, listed)))
        if not 0 < len(distinct) <= _MOST_SHOT_COUNTS:
            raise ValueError(f"give from 1 to {_MOST_SHOT_COUNTS} numbers")
        return distinct if len(distinct) > 1 else distinct[0]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.fewest_shots or 0) >= min(self.shot_counts):
            raise UserError(
                "Uneven episodes need more shots than protocol.fewest_shots. Raise them."
            )
        if self.support and self.support < self.ways:
            raise UserError("protocol.support must allow one image for each of the ways. Raise it.")
        if self.variable and len(self.shot_counts) > 1:
            raise UserError("meta-dataset draws its own shots. Give protocol.shots one number.")
        if (share := self.labelled_share or 0) > 1 or (share == 1 and self.unlabelled):
            raise UserError("protocol.labelled_share is a fraction that leaves images unlabelled.")
        return self

    @property
    def shot_counts(self) -> list[int]:
        return self.shots if isinstance(self.shots, list) else [self.shots]

    @property
    def first_shots(self) -> int:
        return self.shot_counts[0]

    def each(self) -> list[Self]:
        """One for each number of shots."""
        return [self.model_copy(update={"shots": shots}) for shots in self.shot_counts]

    @property
    def variable(self) -> bool:
        """Whether the ways change from one episode to the next."""
        return self.name == "meta-dataset"

    @property
    def known_classes(self) -> int:
        """Those that have a support set."""
        return self.ways * (self.sessions or 1)

    @property
    def classes(self) -> int:
        return self.known_classes + (self.unknown or 0) + (self.distractors or 0)

    @property
    def images(self) -> int:
        """The most that an episode holds."""
        support = min(self.known_classes * self.first_shots, self.support or 2**62)
        asked = self.known_classes + (self.unknown or 0)
        return support + asked * self.queries + self.classes * (self.unlabelled or 0)

    def fingerprint(self) -> str:
        return fingerprint(self.model_dump())

    def briefly(self) -> str:
        """For a table's cell. `str` says more."""
        shape = f"{self.ways}-way {self.first_shots}-shot"
        return self.name if self.variable else f"{self.name} {shape}".removeprefix("standard ")

    def __str__(self) -> str:
        shots = "/".join(map(str, self.shot_counts))
        shape = f"{self.ways}-way {shots}-shot"
        return {
            "standard": shape,
            "uneven": f"uneven {self.ways}-way {self.fewest_shots}-to-{shots}-shot",
            "dirichlet": f"dirichlet({self.concentration or 0:g}) {shape}",
            "meta-dataset": f"meta-dataset, up to {self.ways} ways and {self.support} support",
            "semi-supervised": f"semi-supervised {shape}, {self.unlabelled} unlabelled a class, "
            f"{self.distractors} distractors, {self.labelled_share or 0:.0%} labelled",
            "open-set": f"open-set {shape}, {self.unknown} unknown",
            "incremental": f"incremental, {self.sessions} sessions of {shape}",
        }.get(self.name, f"{self.name} {shape}")


OWN_KEYS = {name for name, field in Protocol.model_fields.items() if field.exclude_if}
