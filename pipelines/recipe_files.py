"""Read a recipe from YAML and KEY=VALUE overrides."""

import secrets
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel

from ..data_prep.errors import UserError, did_you_mean
from ..data_prep.files import expanded
from ..methods.registry import METHODS
from ..recipes.catalogue import built_in
from .overrides import Overrides, apply, flatten, merge, parse_overrides
from .recipe import Recipe
from .yaml_text import parse_yaml

MAX_RECIPE_BYTES = 2**20


def load_recipe(recipe: str | Path = "demo", overrides: Overrides = ()) -> Recipe:
    """A built-in recipe or a YAML file, with `overrides`. If it has no name, it gets a new one."""
    file = expanded(recipe)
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
    if str(base).endswith((".yaml", ".yml")):
        raise UserError(f"base takes the name of a built-in recipe. Copy the keys of {base} here.")
    return merge(_built_in(base), values) if base else values


def to_yaml(settings: BaseModel) -> str:
    return yaml.safe_dump(settings.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def _read(file: Path) -> dict[str, Any]:
    if file.stat().st_size > MAX_RECIPE_BYTES:
        raise UserError(
            f"{file} is over 1 MiB, so it is no recipe. For data, use data.source=PATH."
        )
    tree = parse_yaml(file.read_bytes(), file)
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
