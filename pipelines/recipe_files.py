"""Read a recipe from YAML and KEY=VALUE overrides."""

import secrets
from collections.abc import Iterable, Iterator, Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from ..data_prep.errors import UserError, did_you_mean
from ..methods.method import Method
from ..methods.registry import METHODS, find_method
from ..recipes.catalogue import built_in
from ..tasks.protocol import PROTOCOLS, protocol_named
from .recipe import Recipe
from .sweep_settings import SPACE, kind_named

Overrides = Iterable[str] | Mapping[str, Any]
"""Either ["train.lr=0.01"] or {"train.lr": 0.01}."""
Settings = TypeVar("Settings", bound=BaseModel)
MAX_RECIPE_BYTES = 2**20
_NULLS = ("", "~", "null", "none")


def load_recipe(recipe: str | Path = "demo", overrides: Overrides = ()) -> Recipe:
    """A built-in recipe or a YAML file, with `overrides`. If it has no name, it gets a new one."""
    file = Path(recipe).expanduser()
    values = _with_base(_read(file)) if file.is_file() else _built_in(recipe, "a file or ")
    loaded = apply(Recipe, values, parse_overrides(overrides))
    name = loaded.name or f"{file.stem[:100]}-{secrets.token_hex(3)}"
    return loaded.model_copy(update={"name": name})


def _built_in(name: object, alternative: str = "") -> dict[str, Any]:
    if str(name) not in built_in():
        raise UserError(
            f"'{name}' is not {alternative}a built-in recipe. "
            f"{did_you_mean(str(name), built_in())} `metashot recipes` lists them."
        )
    return _with_base(_read(Path(str(files("metashot.recipes") / f"{name}.yaml"))))


def _with_base(values: dict[str, Any]) -> dict[str, Any]:
    base = values.pop("base", None)
    return _merge(_built_in(base), values) if base else values


def _merge(values: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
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


def to_yaml(settings: BaseModel) -> str:
    return yaml.safe_dump(settings.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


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
        changes |= flatten({key: _parse(text, key) if structured else _scalar(text)})
    return changes


def apply(schema: type[Settings], values: dict[str, Any], changes: dict[str, Any]) -> Settings:
    """Check dotted `values` and `changes` against `schema`. Null restores a key's default."""
    merged = _merge(values, changes)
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


def _scalar(text: str) -> str | None:
    return None if text.casefold() in _NULLS else text


class _Loader(yaml.BaseLoader):
    """Leaves scalars as text, since YAML reads `1e-3` as a string, `010` as 8 and `no` as false."""

    def construct_scalar(self, node: Any) -> Any:
        return node.value if node.style else _scalar(node.value)

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        names = [key.value for key, _ in node.value]
        for position, (key, _) in enumerate(node.value):
            if key.value in names[:position]:
                raise yaml.MarkedYAMLError(
                    None, None, f"'{key.value}' is set twice", key.start_mark
                )
        return super().construct_mapping(node, deep)


def _parse(text: str | bytes, where: object) -> Any:
    try:
        if sum(isinstance(event, yaml.AliasEvent) for event in yaml.parse(text)) > 16:
            raise UserError(f"{where} has more than 16 aliases. Write the values out.")
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{where} is not valid YAML: {' '.join(str(error).split())}") from error


def _read(file: Path) -> dict[str, Any]:
    if file.stat().st_size > MAX_RECIPE_BYTES:
        raise UserError(
            f"{file} is over 1 MiB, so it is no recipe. For data, use data.source=PATH."
        )
    tree = _parse(file.read_bytes(), file)
    if not isinstance(tree, dict):
        raise UserError(
            f"{file} is not a recipe. It should hold keys such as 'data:' and 'train:'."
        )
    values: dict[str, Any] = {}
    for key, value in flatten(tree).items():
        if values.setdefault(_in_lower_case(key), value) is not value:
            raise UserError(f"The key '{key}' is set twice. Keep one.")
    return values


def _in_lower_case(key: str) -> str:
    """But for a plug-in method's own settings, which may have capitals."""
    section, dot, name = key.rpartition(".")
    known = any(name.lower() in method.Settings.model_fields for method in METHODS.values())
    its_own = section.lower().endswith("method") and not known
    return section.lower() + dot + (name if its_own else name.lower())
