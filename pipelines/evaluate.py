"""Score a saved or a pretrained model on test classes."""

import secrets
from collections.abc import Sequence
from typing import Any

from ..data_prep.errors import UserError
from ..data_prep.files import Place, place
from ..data_prep.opening import open_sources
from ..data_prep.progress import Report, silent
from ..data_prep.several import Source, join, source_and_class, sources_of
from ..data_prep.splits import DEFAULT, PARTS, Split, all_classes, benchmark_of, resolve_split
from ..data_prep.store import Store, is_store
from ..data_prep.vectors import read_vectors
from ..methods.backbones.preprocessing import check_columns, choose_preprocessing
from ..tasks.families import keeps_to_alphabets
from ..tasks.leaks import Policy
from ..tasks.protocol import Protocol
from .data_settings import Data
from .exam import Exam
from .group import Device, Group
from .memory import explaining_memory
from .model import Card
from .overrides import Overrides, flatten, parse_overrides
from .recipe import check_ways
from .recording import recording
from .results import Result
from .run_folder import run_folder
from .stamps import subject_of
from .variation import Named, Variation, meanings_for


class Evaluation(Variation):
    """The settings of `evaluate`. The protocol defaults to the model's too."""

    data: Data
    protocol: Protocol = Protocol()
    leaks: Policy = "stop"
    report: bool = True
    device: Device = "auto"


@explaining_memory()
def evaluate(
    model: str | Place,
    data: str | Place | Sequence[str | Place],
    overrides: Overrides = (),
    report: Report = silent,
) -> Result:
    """Score a model on one source or several, and record the score.

    `model` is a folder, an MLflow run id, `default`, or timm:NAME or clip:NAME, which classify by
    cosine nearest centroid. `overrides` take the keys of `Evaluation`.
    """
    sources = list(map(str, data if isinstance(data, list | tuple) else [data]))
    named = Named.of(model, vectors=model == "default" and _holds_vectors(sources))
    saved, settings = named.saved, _settings(named, sources, parse_overrides(overrides))
    protocol, group = settings.protocol, Group.alone(settings.device)

    opened = sources_of(*open_sources(settings.data.pairs, settings.data.size, report)).values()
    owns = [_own_split(saved.card, store) if saved else None for store, _ in opened]
    source = join(list(map(_tested, opened, owns)))
    rotations = settings.data.turned(source.split, protocol)
    as_trained = all(owns) and not keeps_to_alphabets(protocol, "omniglot")
    if saved and as_trained and settings.data.rotations is None:
        rotations = saved.card.rotations
    exam = Exam(source, protocol, rotations, settings.leaks, trains=False)

    if saved:
        check_columns(inputs := saved.card.preprocessing, source.store)
    else:
        inputs = choose_preprocessing(named.backbone_for(settings), exam.pools[0])
    card = named.card(settings, protocol, inputs)
    exam.admit(card, saved.seen_images if saved else None)
    for pool in exam.pools:
        pool.describe(meanings_for(card, pool.classes))
    method = named.method(card)

    size = None if inputs.vectors else source.store.manifest.origin.size
    resolved = settings.data.model_copy(update={"size": size, "rotations": rotations})
    settings = settings.model_copy(update={"data": resolved})
    folder = run_folder(f"{settings.name[:100]}-{secrets.token_hex(4)}", "evaluation")
    with recording("evaluate", settings, subject_of(card), exam, folder, report) as record:
        record.tracker.parameters({"model": named.name})
        marks = exam.sit(method, {}, folder, group, report, settings.report, fork=True)
        return record.conclude(marks, {}, model=named.name, train_seconds=card.train_seconds)


def _holds_vectors(sources: list[str]) -> bool:
    first = place(sources[0]) if sources else None
    return bool(
        first and (Store(first).manifest.columns if is_store(first) else read_vectors(first))
    )


def _settings(named: Named, sources: list[str], changes: dict[str, Any]) -> Evaluation:
    defaults: dict[str, Any] = {"data.source": sources}
    inputs = named.saved and named.saved.card.preprocessing
    size = inputs.size if inputs and not inputs.vectors else None
    if saved := named.saved:
        defaults |= flatten(saved.card.model_dump(include={"protocol"}))
        defaults |= {"data.size": size, "leaks": "drop" if saved.card.drops_copies else None}
    settings = named.settings(Evaluation, defaults, changes)
    if size and settings.data.size != size:
        raise UserError(
            f"The model was trained on {size} px images, and its score "
            f"on {settings.data.size} px would mislead. Leave data.size out."
        )
    check_ways(settings.method, settings.protocol)
    return settings


def _own_split(card: Card, store: Store) -> Split | None:
    """The model's split, if this is its data, or another copy of that, or its test part alone."""
    by_source: dict[str, dict[str, Any]] = {}
    for part in PARTS:
        for source, name in map(source_and_class, getattr(card.split, part)):
            by_source.setdefault(source, {}).setdefault(part, []).append(name)
    for source, parts in by_source.items():
        if "test" in parts and set(parts["test"]) <= set(store.manifest.classes):
            own = Split(name=card.split_names.get(source, card.split.name), **parts)
            if benchmark := benchmark_of(own):  # This copy may hold less of it.
                return resolve_split(benchmark, store.manifest.classes, store.class_sizes())
            return own
    return None


def _tested(source: Source, own: Split | None) -> Source:
    """If nobody chose a split, no class needs to be held back, since nothing trains here."""
    store, split = source
    if split.name != DEFAULT:
        return source
    return Source(store, own or all_classes(store.manifest.classes, store.class_sizes()))
