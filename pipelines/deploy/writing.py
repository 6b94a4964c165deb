"""Write predictions one at a time, as text, CSV or JSON."""

import csv
import json
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, TextIO

from ...data_prep.text import no_formula, printable
from .classifier import Classifier, Prediction

NONE_OF_THESE = "(none of these)"


def summary_of(classifier: Classifier) -> dict[str, Any]:
    card, diagnosis, shots = (
        classifier.model.card,
        classifier.diagnosis,
        Counter(classifier.examples.labels),
    )
    return {
        "model": card.name,
        "method": card.method.name,
        "transductive": classifier.model.method.transductive,
        "classes": dict(shots),
        "columns": card.preprocessing.columns,
        **diagnosis.model_dump(exclude={"temperature", "farthest"}),
        "skipped_support": [entry.model_dump() for entry in classifier.skipped],
    }


def write_text(classifier: Classifier, predictions: Iterable[Prediction], file: TextIO) -> None:
    width = max(map(len, [*classifier.classes, NONE_OF_THESE]))
    for each in (each for each in predictions if not each.error):
        share = f"{each.probabilities[each.label]:.1%}" if each.label else ""
        label = printable(each.label or NONE_OF_THESE)
        print(f"{label:{width}}  {share:>6}  {printable(each.path)}", file=file)


def write_csv(classifier: Classifier, predictions: Iterable[Prediction], file: TextIO) -> None:
    writer = csv.writer(file, lineterminator="\n")
    columns = [f"p({printable(name)})" for name in classifier.classes]
    writer.writerow(["path", "label", "probability", "error", *columns])
    for each in predictions:
        label = each.label or ("" if each.error else NONE_OF_THESE)
        own = f"{each.probabilities[each.label]:.6f}" if each.label else ""
        shares = [f"{share:.6f}" for share in each.probabilities.values()] or [""] * len(columns)
        writer.writerow([*map(no_formula, (each.path, label, own, each.error or "")), *shares])


def write_json(classifier: Classifier, predictions: Iterable[Prediction], file: TextIO) -> None:
    """One object, of which only the skipped inputs are ever held at once."""
    file.write(json.dumps(summary_of(classifier)).removesuffix("}") + ', "predictions": [')
    skipped, comma = [], ""
    for each in predictions:
        if each.error:
            skipped.append({"path": each.path, "reason": each.error})
            continue
        shown = {"path": each.path, "label": each.label, "probabilities": each.probabilities}
        file.write(comma + json.dumps(shown))
        comma = ", "
    file.write(f'], "skipped": {json.dumps(skipped)}}}\n')


WRITERS: dict[str, Callable[[Classifier, Iterable[Prediction], TextIO], None]] = {
    "text": write_text,
    "csv": write_csv,
    "json": write_json,
}
