"""From a recipe to a job: prepare its images, and read whatever else it names."""

from functools import cache, partial

from ..data_prep.downloads import BENCHMARKS
from ..data_prep.errors import UserError
from ..data_prep.files import place
from ..data_prep.opening import open_sources, open_unlabelled
from ..data_prep.progress import Report, silent
from ..data_prep.splits import Split
from ..methods.backbones.settings import BackboneSettings
from .combinations import check_recipe
from .extras import Extras, Start
from .job import Job
from .lookup import model_folder
from .model import Model
from .recipe import Recipe
from .semantics import Meanings, meanings_of

_OWN_TO_A_START = {"frozen", "precision", "others"}


class Planner:
    """It remembers what it has opened, since a sweep asks for each trial."""

    def __init__(self, report: Report = silent) -> None:
        self._sources = cache(partial(open_sources, report=report))
        self._targets = cache(partial(open_unlabelled, report=report))
        self._meanings, self._starts = cache(meanings_of), cache(_start)

    def job(self, recipe: Recipe) -> Job:
        """What the data decided is filled in, so that the saved recipe repeats the run anywhere."""
        start = self._starts(recipe.backbone.start) if recipe.backbone.start else None
        recipe = _from_start(recipe, start) if start else recipe
        store, split = self._sources(tuple(recipe.data.pairs), recipe.data.size)
        vectors, size = store.manifest.kind == "vectors", store.manifest.origin.size
        if vectors and recipe.backbone.name == "conv4":
            recipe = recipe.replacing("backbone", name="mlp")
        data = dict(recipe.data.mapped(_located, absolute))
        data |= {"size": None if vectors else size}
        data |= {"rotations": recipe.data.turned(split, recipe.protocol)}
        recipe = recipe.replacing("data", **data)
        recipe = recipe.replacing("semantics", **dict(recipe.semantics.mapped(absolute)))
        check_recipe(recipe)
        target = None
        if recipe.pretrain.target:
            columns = tuple(store.manifest.columns)
            target = self._targets(recipe.pretrain.target, size, columns).folder
            recipe = recipe.replacing("pretrain", target=_located(recipe.pretrain.target))
        return Job(recipe, store, split, Extras(self._meanings_for(recipe, split), target, start))

    def _meanings_for(self, recipe: Recipe, split: Split) -> Meanings:
        kind, held_out = recipe.method_type, (*split.val, *split.test)
        if not recipe.semantics_user:
            return {}
        trained = split.train if recipe.train.steps or not kind.needs_clip else []
        needed = (*trained, *(held_out if kind.uses_names(recipe.method) else ()))
        backbone = recipe.backbone.name
        return self._meanings(recipe.semantics, backbone, needed, held_out, kind.reads_tokens)


def absolute(path: str) -> str:
    return str(place(path))


def _located(source: str) -> str:
    """A benchmark's name stays, unless it stands for a folder here."""
    return source if source in BENCHMARKS and not place(source).exists() else absolute(source)


def _start(name: str) -> Start:
    model = Model.load(folder := model_folder(name))
    return Start(folder, model.card, model.seen_images, model.method.backbone.core.fingerprint())


def _from_start(recipe: Recipe, start: Start) -> Recipe:
    card = start.card
    size = None if card.preprocessing.vectors else card.preprocessing.size
    if recipe.data.size not in (None, size):
        raise UserError(
            f"backbone.start was trained on {size} px images, and data.size is "
            f"{recipe.data.size}. Set data.size=null."
        )
    if recipe.backbone.name not in (BackboneSettings().name, card.backbone.name):
        raise UserError(
            f"backbone.start is a {card.backbone.name}, not a {recipe.backbone.name}. "
            "Set backbone.name=null."
        )
    shape = card.backbone.model_dump(exclude=_OWN_TO_A_START)
    shape |= {"poolings": card.poolings, "start": str(start.folder)}
    return recipe.replacing("backbone", **shape).replacing("data", size=size)
