import sys
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain, islice
from typing import TYPE_CHECKING, Annotated

import typer

from ..data_prep.errors import UserError, some
from ..data_prep.progress import Report, note
from .output import Json, progress

if TYPE_CHECKING:
    from ..pipelines.deploy.classifier import Classifier, Prediction

Support = Annotated[
    str | None,
    typer.Option(metavar="FOLDER", help="A folder for each class; or an archive or a table."),
]
Model = Annotated[
    str | None,
    typer.Option(help="A classifier, a model folder, a run id or timm:NAME. Default: pretrained."),
]
Changes = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change the model: method.name=protonet."),
]
_MOST_LISTED, _MOST_NAMED = 20, 10
MEMORY = "Use fewer support images, or a smaller model."


def predict(
    images: Annotated[list[str], typer.Argument(help="Images, or folders or archives of them.")],
    support: Support = None,
    model: Model = None,
    none_of_these: Annotated[
        bool, typer.Option("--none-of-these", help="Give no label to what is unlike every class.")
    ] = False,
    out: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write a new .csv or .json file.")
    ] = None,
    changes: Changes = None,
    as_json: Json = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
) -> None:
    """Classify images, from a few labelled ones."""
    from ..data_prep.files import place, staged_file

    style = _style(out, as_json, as_csv)
    if out and place(out).exists():
        raise UserError(f"{out} exists. Delete it, or choose another name.")
    from ..pipelines.deploy.commands import predict
    from ..pipelines.deploy.writing import WRITERS
    from ..pipelines.memory import explaining_memory, keep_freed_memory

    keep_freed_memory()
    file = sys.stdout
    with progress() as report, explaining_memory(MEMORY), ExitStack() as stack:
        classifier, found = predict(images, support, model, none_of_these, changes or [], report)
        report(note(described(classifier)))
        found = _naming_failures(found, report)
        found = chain(list(islice(found, 1)), found)  # An early error then leaves no half output.
        if out:
            staging = stack.enter_context(staged_file(place(out)))
            # Without the mark, Excel misreads accents.
            file = stack.enter_context(staging.open("w", encoding=_ENCODINGS[style]))
        elif file.isatty() and sys.stderr.isatty():
            file = sys.stderr  # The progress bar then stays below the lines.
        WRITERS[style](classifier, found, file)


_ENCODINGS = {"csv": "utf-8-sig", "json": "utf-8"}


def _style(out: str | None, as_json: bool, as_csv: bool) -> str:
    asked = {"json"} if as_json else set()
    asked |= {"csv"} if as_csv else set()
    asked |= {out.rpartition(".")[2].lower()} if out else set()
    if len(asked) > 1 or asked - _ENCODINGS.keys():
        raise UserError("Choose one of --json, --csv, --out NAME.json and --out NAME.csv.")
    return asked.pop() if asked else "text"


def _naming_failures(found: Iterator["Prediction"], report: Report) -> Iterator["Prediction"]:
    """Failures wait for the first success, so that with none there is only an error."""
    from ..data_prep.text import printable

    waiting, any_read = [], False
    for each in found:
        waiting.append(each)
        any_read |= not each.error
        if each.error:
            report(note(printable(f"Skipped {each.path}: {each.error}")))
        if any_read:
            yield from waiting
            waiting.clear()
    if not any_read:
        raise UserError("None of the images can be read. Give JPEG, PNG, WebP, BMP, TIFF or GIF.")


def described(classifier: "Classifier") -> str:
    from ..data_prep.text import aligned

    found, card = classifier.diagnosis, classifier.model.card
    accuracy = "unknown: it takes two examples of a class to hold one out"
    if found.interval:
        low, high = found.interval
        accuracy = f"{found.expected_accuracy:.0%} (95% interval {low:.0%} to {high:.0%}), "
        accuracy += f"from {found.held_out} examples held out in turn"
        if found.held_out_classes < len(classifier.classes):
            accuracy += f", of only {found.held_out_classes} of the classes"
    kind = (
        ", transductive: queries affect one another" if classifier.model.method.transductive else ""
    )
    notes = [
        ("mislabelled?", f"{s.path} looks like {s.looks_like} ({s.probability:.0%})")
        for s in found.suspects
    ]
    notes += [("skipped", f"{entry.path}: {entry.reason}") for entry in classifier.skipped]
    if len(notes) > _MOST_LISTED:
        notes[_MOST_LISTED:] = [("", f"and {len(notes) - _MOST_LISTED} more; --json lists all")]
    count, classes = len(classifier.examples.names), classifier.classes
    columns = card.preprocessing.columns
    networks = " + ".join([card.backbone.name, *card.backbone.others])
    return aligned(
        [
            ("model", f"{card.name} ({card.method.name} on {networks}{kind})"),
            ("support", f"{count} in {len(classes)} classes: {some(classes, _MOST_NAMED)}"),
            *([("features", some(columns, _MOST_NAMED))] if columns else []),
            ("expected accuracy", accuracy),
            *notes,
        ]
    )
