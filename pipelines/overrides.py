"""Settings by dotted key: read them, lay some over others, and check them against a schema."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from ..data_prep.errors import UserError, did_you_mean
from ..methods.method import Method
from ..methods.registry import METHODS, find_method
from ..tasks.protocol import PROTOCOLS, protocol_named
from .sweep_settings import SPACE, kind_named
from .yaml_text import parse_yaml, scalar

Overrides = Iterable[str] | Mapping[str, Any]
"""Either ["train.lr=0.01"] or {"train.lr": 0.01}."""
Settings = TypeVar("Settings", bound=BaseModel)


def merge(values: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    if changes.get("method.name"):
        kept = shared_settings(_method(values), _method(changes))
        values = {k: v for k, v in values.items() if k in kept or not k.startswith("method.")}
    if "protocol.name" in changes:
        old, new = (protocol_named(v.get("protocol.name") or "standard") for v in (values, changes))
        # What either protocol defines would otherwise stay as the earlier one had it.
        reset = {f"protocol.{key}" for key in PROTOCOLS[old] | PROTOCOLS[new] if old != new}
        values = {key: value for key, value in values.items() if key not in reset}
    if changes.get("augmenter.name", values.get("augmenter.name")) != values.get("augmenter.name"):
        values = {key: value for key, value in values.items() if not key.startswith("augmenter.")}
    if "method.inner_steps" in changes:
        # An earlier number for testing would overrule the new one.
        values = {key: v for key, v in values.items() if key != "method.test_inner_steps"}
    for key, value in changes.items():
        values = {k: v for k, v in values.items() if not k.startswith(f"{key}.")} | {key: value}
    return values


def shared_settings(before: type[Method], after: type[Method]) -> set[str]:
    """The keys that mean the same to two methods, and so carry over from one to the other."""
    if not (issubclass(before, after) or issubclass(after, before)):
        return set()
    old, new = before.Settings.model_fields, after.Settings.model_fields
    return {f"method.{key}" for key in old.keys() & new if old[key].default == new[key].default}


def parse_overrides(overrides: Overrides) -> dict[str, Any]:
    """Values by dotted key. Text stays text: the schema knows which keys are numbers."""
    if isinstance(overrides, Mapping):
        return flatten({k: str(v) if isinstance(v, Path) else v for k, v in overrides.items()})
    changes: dict[str, Any] = {}
    for override in overrides:
        key, equals, text = (part.strip() for part in override.partition("="))
        if not (key and equals):
            raise UserError(f"'{override}' is not a setting. Write KEY=VALUE, as in train.lr=0.01.")
        structured = text.startswith(("[", "{")) and text.endswith(("]", "}"))
        structured &= key != "semantics.prompt"  # Its braces stand for a class's name.
        changes |= flatten({key: parse_yaml(text, key) if structured else scalar(text)})
    return changes


def apply(schema: type[Settings], values: dict[str, Any], changes: dict[str, Any]) -> Settings:
    """Check dotted `values` and `changes` against `schema`. Null restores a key's default."""
    merged = merge(values, changes)
    method = _method(merged).Settings
    sections, leaves = _keys(schema, method)
    tree: dict[str, Any] = {}
    for key, value in merged.items():
        if key.startswith(SPACE) and "sweep.space" in leaves:
            if value is not None:
                tree.setdefault("sweep", {}).setdefault("space", {})[key.removeprefix(SPACE)] = (
                    value
                )
            continue
        if key == "sweep.space" and value is not None:
            raise UserError(f"Name a key to range over, as in {SPACE}method.inner_steps=[1,3,5].")
        if key not in leaves and (key not in sections or value is not None):
            raise UserError(
                _unknown(key, sections, leaves, merged.get("method.name") or "protonet")
            )
        if value is not None:
            *path, last = key.split(".")
            branch = tree
            for name in path:
                branch = branch.setdefault(name, {})
            branch[last] = value
    try:
        return schema.model_validate(tree)
    except ValidationError as error:
        raise UserError(" ".join(_problems(error, leaves))) from error


def _problems(error: ValidationError, leaves: list[str]) -> Iterable[str]:
    """One for each key. One that takes a value or a list fails as both; the deeper says more."""
    found: dict[str, str] = {}
    for each in sorted(error.errors(), key=lambda each: -len(each["loc"])):
        path = ".".join(map(str, each["loc"]))
        key = next((leaf for leaf in leaves if path.startswith(f"{leaf}.")), path)
        found.setdefault(key, f"{key} cannot be {each['input']!r}. {each['msg']}.")
    return found.values()


def _method(values: dict[str, Any]) -> type[Method]:
    return find_method(str(values.get("method.name") or "protonet"))


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        found = flatten(value, f"{key}.") if isinstance(value, Mapping) else {key: value}
        # A range is one value, so that a later one replaces it, of whichever kind.
        ranged, _, word = key.rpartition(".")
        if ranged.startswith(SPACE) and (kind := kind_named(word)):
            found = {ranged: {kind: value}}
        if twice := found.keys() & flat.keys():
            raise UserError(f"The key '{min(twice)}' is set twice. Keep one.")
        flat |= found
    return flat


def _keys(schema: type[BaseModel], method: type[BaseModel]) -> tuple[list[str], list[str]]:
    """The dotted names of the sections, and of the settings in them."""

    def walk(section: type[BaseModel], prefix: str) -> Iterator[tuple[str, bool]]:
        for name, field in section.model_fields.items():
            inner = method if name == "method" else field.annotation
            nested = isinstance(inner, type) and issubclass(inner, BaseModel)
            yield prefix + name, nested
            if nested:
                yield from walk(inner, f"{prefix}{name}.")  # type: ignore[arg-type]

    found = list(walk(schema, ""))
    return [key for key, nested in found if nested], [key for key, nested in found if not nested]


def _unknown(key: str, sections: list[str], leaves: list[str], method: str) -> str:
    if key in sections:
        first = next(leaf for leaf in leaves if leaf.startswith(f"{key}."))
        return f"'{key}' is a section, not a setting. Did you mean '{first}'?"
    name = key.removeprefix("method.")
    owners = [other for other in METHODS if name in METHODS[other].Settings.model_fields]
    if name != key and owners:
        return (
            f"'{key}' is a setting of {', '.join(owners)}, but the method is {method}. Remove it."
        )
    # A bare `steps` is nearer to `train.steps` than to `seed`.
    same_ending = [leaf for leaf in leaves if leaf.rpartition(".")[2] == key]
    return f"There is no key '{key}'. {did_you_mean(key, same_ending or leaves)}"
