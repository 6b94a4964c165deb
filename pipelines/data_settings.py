"""The recipe's `data` section."""

from collections.abc import Callable
from itertools import zip_longest
from typing import Any, Self

from pydantic import (
    Field,
    field_validator,
    model_validator,
)

from ..data_prep.errors import UserError
from ..data_prep.files import checked_path
from ..data_prep.schema import Schema
from ..data_prep.splits import Split, benchmark_of, is_named
from ..data_prep.store import LARGEST_SIZE, SMALLEST_SIZE
from ..tasks.families import keeps_to_alphabets
from ..tasks.protocol import Protocol

_MOST_SOURCES = 100


def _listed(given: Any) -> list[Any]:
    return given if isinstance(given, list) else [given]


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
    def _checked(cls, given: Any) -> Any:
        paths = [text and checked_path(text) for text in _listed(given)]
        return paths[0] if len(paths) == 1 else paths or None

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
        """With each source, and each split that is a file, changed."""
        changed = [
            (
                one and source(one),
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
