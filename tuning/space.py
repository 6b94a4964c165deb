"""The settings that a sweep ranges over, and the recipe of each trial."""

import itertools
import json
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..data_prep.errors import UserError
from ..methods.registry import find_method
from ..pipelines.identity import FREE_TO_CHANGE
from ..pipelines.overrides import apply, flatten, shared_settings
from ..pipelines.recipe import Recipe
from ..pipelines.sweep_settings import LISTED, MOST_TRIALS, RANGES, SPACE, Sweep

Settings = dict[str, Any]
"""Values by dotted recipe key."""
_USUAL_TRIALS = 20
_PREPARED = (
    "method.name",
    "backbone.name",
    "backbone.others",
    "backbone.start",
    "data.size",
    "pretrain.target",
)
_TEST_STEPS = "method.test_inner_steps"
_FIXED = {
    r"protocol\..*|leaks|data\.(source|split|rotations)|train\.val_episodes": (
        "every trial is scored on the same validation episodes"
    ),
    r"name|baselines|sweep\..*|" + FREE_TO_CHANGE.pattern: "it does not change a trial's score",
    "data|backbone|method|pretrain|train|protocol|sweep": "it is a section. Name keys within it",
    r"train\.validate_(at|every)": "a trial is validated at the rungs",
}


class Dimension(NamedTuple):
    kind: str
    values: list[Any]
    """What is listed, or the two ends of a range."""

    def holds(self, value: Any) -> bool:
        if self.kind in LISTED:
            return value in self.values
        return isinstance(value, int | float) and self.values[0] <= value <= self.values[1]

    def points(self, count: int) -> list[Any]:
        """What is listed, or up to `count` values spread over a range."""
        if self.kind in LISTED:
            return self.values
        low, high = self.values
        spread = (np.geomspace if self.kind == "log_uniform" else np.linspace)(low, high, count)
        if self.kind == "integer":
            return sorted({round(value) for value in spread})
        return [self.rounded(value) for value in spread]

    def position(self, value: Any) -> float:
        """From 0 to 1, or NaN for a value that is not listed."""
        values = self.values
        if self.kind in LISTED:
            return (values.index(value) + 0.5) / len(values) if value in values else math.nan
        low, high, at = map(math.log if self.kind == "log_uniform" else float, (*values, value))
        return (at - low) / (high - low)

    def rounded(self, value: float) -> float:
        """To three digits, which is all that a search needs, or more in a narrow range."""
        low, high = self.values
        digits = 3 + max(0, math.ceil(math.log10(max(-low, high) / (high - low) / 2)))
        return min(max(float(f"{value:.{digits}g}"), low), high)


class Space:
    """Making one refuses a key or a value that no trial could take."""

    def __init__(self, recipe: Recipe) -> None:
        self.base, self.sweep = recipe, recipe.sweep
        self._values = flatten(recipe.model_dump(mode="json", exclude={"sweep"}))
        given = recipe.sweep.space or _default_space(recipe)
        # The method comes first, because it decides which other keys apply.
        keys = sorted(given, key=lambda key: key != "method.name")
        self.dimensions = {key: Dimension(*next(iter(given[key].items()))) for key in keys}
        for key, dimension in self.dimensions.items():
            self.dimensions[key] = self._checked(key, dimension)

        budget, sweep = recipe.train.steps * recipe.train.meta_batch, recipe.sweep
        first = max(1, budget // sweep.reduction ** (sweep.rungs - 1))
        rungs = (first * sweep.reduction**k for k in range(sweep.rungs - 1))
        self.rungs = [tasks for tasks in rungs if tasks < budget]
        """The tasks seen at which a trial may be stopped."""
        self.grid = self._grid()
        """The settings that trials take in turn. Other keys are sampled."""

    @property
    def trials(self) -> int:
        sampled = any(dimension.kind != "grid" for dimension in self.dimensions.values())
        if self.sweep.search == "grid" or not sampled:
            return min(len(self.grid), self.sweep.trials or MOST_TRIALS)
        usual = math.ceil(_USUAL_TRIALS / len(self.grid)) * len(self.grid)
        return self.sweep.trials or (MOST_TRIALS if self.sweep.minutes else usual)

    def applies(self, key: str, settings: Settings) -> bool:
        """Whether the method that `settings` choose has `key`."""
        section, _, name = key.partition(".")
        method = find_method(settings.get("method.name", self.base.method.name))
        return section != "method" or name in method.Settings.model_fields

    def own(self) -> Settings:
        """The recipe's values, for the keys whose range holds them."""
        mine = {key: self._values[key] for key in self.dimensions if key in self._values}
        return {key: value for key, value in mine.items() if self.dimensions[key].holds(value)}

    def recipe(self, settings: Settings, name: str = "") -> Recipe:
        """A trial sees as many tasks as the base recipe, whatever its meta-batch."""
        changes = flatten(settings) | {"name": name}
        method = find_method(settings.get("method.name", self.base.method.name))
        shared = shared_settings(self.base.method_type, method)
        if self._values.get(_TEST_STEPS) and _TEST_STEPS in shared:
            changes.setdefault(
                _TEST_STEPS, self._values[_TEST_STEPS]
            )  # Or new steps would drop it.
        recipe = apply(Recipe, self._values, changes)
        base, batch = self.base.train, recipe.train.meta_batch
        steps = recipe.train.steps
        if steps and "train.steps" not in settings:
            steps = max(1, round(base.steps * base.meta_batch / batch))
        at = sorted({step for step in map(recipe.train.step_at, self.rungs) if step < steps})
        return recipe.replacing("train", steps=steps, validate_at=at, validate_every=None)

    def examples(self) -> Iterator[Settings]:
        """Each method, backbone, image size and target once: these need fetching or preparing."""
        yield {}
        for key, dimension in self.dimensions.items():
            if key in _PREPARED:
                yield from ({key: value} for value in dimension.values)

    def _checked(self, key: str, dimension: Dimension) -> Dimension:
        """With the listed values in the types of the recipe."""
        for pattern, reason in _FIXED.items():
            if re.fullmatch(pattern, key):
                raise UserError(f"A sweep cannot range over {key}: {reason}. Remove {SPACE}{key}.")
        stage = key.partition(".")[0]
        if stage in ("pretrain", "train") and not self._trains(stage):
            raise UserError(f"{key} would change nothing, since {stage}.steps is 0. Set those.")
        if key == "data.size" and dimension.kind not in LISTED:
            raise UserError(f"Each size is prepared before the trials, so list {SPACE}{key}.")
        methods = self.dimensions.get("method.name", Dimension("choice", [])).values
        owners = [{"method.name": str(name)} for name in methods if key.startswith("method.")]
        owner = next((each for each in owners if self.applies(key, each)), {})
        typed = []
        for value in dimension.values:
            try:
                changes = flatten(owner | {key: value})
                found = flatten(apply(Recipe, self._values, changes).model_dump(mode="json"))
            except UserError as error:
                kinds = f" The kinds are {', '.join((*LISTED, *RANGES))}."
                hint = kinds if key.rpartition(".")[0] in self._values else ""
                raise UserError(f"In {SPACE}{key}: {error}{hint}") from error
            typed.append(None if value is None else found.get(key, value))
        if dimension.kind in LISTED:
            return Dimension(dimension.kind, list({json.dumps(v): v for v in typed}.values()))
        if dimension.kind != "integer" and not all(isinstance(v, float) for v in typed):
            raise UserError(f"{key} takes whole numbers. Range over it with integer or a list.")
        return dimension

    def _trains(self, stage: str) -> bool:
        return bool(self._values[f"{stage}.steps"]) or f"{stage}.steps" in self.dimensions

    def _grid(self) -> list[Settings]:
        axes = {
            key: dimension.points(self.sweep.grid_points)
            for key, dimension in self.dimensions.items()
            if dimension.kind == "grid" or self.sweep.search == "grid"
        }
        if (size := math.prod(map(len, axes.values()))) > MOST_TRIALS:
            raise UserError(
                f"The grid has {size} points, and a sweep takes {MOST_TRIALS}. "
                "Range over fewer values, or set sweep.search=optuna."
            )
        points = [
            dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values())
        ]
        if "method.name" in axes:
            points = [{k: v for k, v in each.items() if self.applies(k, each)} for each in points]
        distinct = list({json.dumps(point): point for point in points}.values())
        # In grid order, a budget that ends early would leave whole regions out.
        return [
            distinct[i] for i in np.random.default_rng(self.base.seed).permutation(len(distinct))
        ]


def _default_space(recipe: Recipe) -> dict[str, dict[str, list[Any]]]:
    method = recipe.method_type
    space = method.sweep_space
    if not recipe.train.steps:
        unused = ("train.", *(f"method.{name}" for name in method.training_settings))
        space = {key: given for key, given in space.items() if not key.startswith(unused)}
    if not space:
        raise UserError(
            f"{recipe.method.name} has nothing to sweep without training. Give a sweep.space."
        )
    return Sweep(space=space).space
