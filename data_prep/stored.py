"""Open what an earlier command, perhaps of an earlier release, has stored."""

import errno
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from pydantic import BaseModel
from safetensors import SafetensorError

from .errors import UserError, first_line
from .files import Place

Described = TypeVar("Described", bound=BaseModel)


def check_version(what: object, found: object, supported: int) -> None:
    """Refuse stored data in a format that this release does not know."""
    if found not in range(1, supported + 1):
        raise UserError(
            f"{what} has format version {found}, and this metashot reads up to {supported}. "
            "Upgrade metashot."
        )


def read_versioned(file: Place, schema: type[Described], what: str) -> Described:
    """A JSON file of any version up to the default of `schema`'s `format_version`."""
    described = json.loads(file.read_bytes())
    check_version(what, described["format_version"], schema.model_fields["format_version"].default)
    return schema.model_validate(described)


@contextmanager
def explaining_damage(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except (OSError, KeyError, TypeError, ValueError, RuntimeError, SafetensorError) as error:
        if getattr(error, "errno", None) == errno.ENOSPC:
            raise  # There is no room for a copy from S3, and the original is sound.
        raise UserError(f"{what} cannot be read ({first_line(error)}). {remedy}") from error
