"""The error that a user can put right."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """Bad input or settings. The message names the cause and the remedy."""


class Unavailable(UserError):
    """Storage or room is lacking. Other settings would fare no better."""


class Diverged(UserError):
    """A loss, a gradient or a logit is not finite."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of `choices`."""
    nearest = get_close_matches(word, list(choices), n=1, cutoff=0)
    return f"Did you mean '{nearest[0]}'?" if nearest else ""


def some(names: Iterable[str], limit: int = 5) -> str:
    """The first few names, and how many more there are."""
    ordered = sorted(names)
    rest = f" and {len(ordered) - limit} more" if len(ordered) > limit else ""
    return ", ".join(f"'{name}'" for name in ordered[:limit]) + rest


def first_line(error: BaseException) -> str:
    """Of a library's message, which may be long or empty."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
