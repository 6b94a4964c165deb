"""A saved classifier: its model, its examples' features, and what cross-validation found."""

from typing import NamedTuple

import torch
from safetensors.torch import load

from ...data_prep.errors import UserError, some
from ...data_prep.files import Place, place, staged_folder, write_file
from ...data_prep.s3 import S3Path
from ...data_prep.schema import Schema
from ...data_prep.stored import explaining_damage, read_versioned
from ..checkpoints import write_tensors
from ..model import Model
from ..semantics import Meanings
from .diagnosis import Diagnosis
from .examples import Examples

FORMAT_VERSION = 1
DESCRIPTION, TENSORS, MODEL = "classifier.json", "examples.safetensors", "model"


class Stored(NamedTuple):
    model: Model
    examples: Examples
    meanings: Meanings
    diagnosis: Diagnosis


class _Description(Schema):
    format_version: int = FORMAT_VERSION
    classes: list[str]
    diagnosis: Diagnosis
    names: list[str]
    """This and the next two have an entry for each example."""
    labels: list[str]
    hashes: list[str]


def is_classifier(folder: str | Place) -> bool:
    return (place(folder) / DESCRIPTION).is_file()


def check_target(folder: str | Place) -> Place:
    """Refuse a place that holds anything but a classifier."""
    target = place(folder)
    ours = {DESCRIPTION, TENSORS, MODEL, ".DS_Store"} if is_classifier(target) else {".DS_Store"}
    if foreign := {target.name} if target.is_file() else {e.name for e in target.glob("*")} - ours:
        raise UserError(
            f"Saving to {folder} would replace what is no classifier: {some(foreign)}. "
            "Choose a new or empty folder."
        )
    if isinstance(target, S3Path) and is_classifier(target):
        raise UserError(f"S3 cannot replace {folder} in one step. Save under another name.")
    return target


def write_classifier(stored: Stored, folder: str | Place) -> None:
    target, examples = check_target(folder), stored.examples
    tensors = {"inputs": examples.inputs}
    if stored.meanings:
        tensors["meanings"] = torch.stack(list(map(torch.from_numpy, stored.meanings.values())))
    described = _Description(
        classes=examples.classes,
        diagnosis=stored.diagnosis,
        **{key: getattr(examples, key) for key in ("names", "labels", "hashes")},
    )
    with staged_folder(target) as staging:
        stored.model.save(staging / MODEL)
        write_tensors(staging / TENSORS, tensors)
        write_file(staging / DESCRIPTION, described.model_dump_json(indent=1))


def read_classifier(folder: str | Place) -> Stored:
    remedy = "Give a folder that `metashot adapt` wrote."
    with explaining_damage(what := f"The classifier {folder}", remedy):
        described = read_versioned(place(folder) / DESCRIPTION, _Description, what)
        tensors = load((place(folder) / TENSORS).read_bytes())
        if len(tensors["inputs"]) != len(described.labels):
            raise ValueError("its files are of different saves")
    examples = Examples(described.names, described.labels, described.hashes, tensors["inputs"])
    vectors = tensors["meanings"].numpy() if "meanings" in tensors else ()
    meanings = dict(zip(described.classes, vectors, strict=False))
    return Stored(Model.load(place(folder) / MODEL), examples, meanings, described.diagnosis)
