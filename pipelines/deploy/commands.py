"""What `predict` and `adapt` do with their arguments."""

from collections.abc import Iterator, Sequence
from typing import Any

from ...data_prep.errors import UserError
from ...data_prep.files import Place, locked, place
from ...data_prep.progress import Report, silent
from ..overrides import Overrides
from ..variation import DEFAULT
from .classifier import Classifier, Prediction
from .inputs import Labelled, check_paths
from .storage import check_target, is_classifier


def classifier_for(
    support: Labelled | None,
    model: str | Place | None = None,
    overrides: Overrides = (),
    report: Report = silent,
    remove: Sequence[str] = (),
) -> Classifier:
    """`model` adapted to `support`. A saved classifier loses `remove`, and then gains `support`."""
    if not (model and is_classifier(model)):
        if support is None:
            raise UserError(
                f"{f'{model} is no saved classifier' if model else 'There are no classes'}. Give "
                "--support FOLDER, with a folder for each class, or --model CLASSIFIER."
            )
        fitted = Classifier.fit(support, model or DEFAULT, overrides, report)
        return fitted.remove(*remove) if remove else fitted
    if overrides:
        raise UserError(
            "A saved classifier keeps its settings. Adapt its model again to change them."
        )
    saved = Classifier.load(model)
    if support is not None:
        return saved.add(support, report, replacing=remove)
    return saved.remove(*remove) if remove else saved


def predict(
    images: Any,
    support: Labelled | None = None,
    model: str | Place | None = None,
    none_of_these: bool = False,
    overrides: Overrides = (),
    report: Report = silent,
) -> tuple[Classifier, Iterator[Prediction]]:
    """The classifier, and its predictions as they come."""
    check_paths(images)
    classifier = classifier_for(support, model, overrides, report)
    return classifier, classifier.stream(images, none_of_these, report)


def adapt(
    support: Labelled | None,
    out: str | Place,
    model: str | Place | None = None,
    remove: Sequence[str] = (),
    overrides: Overrides = (),
    report: Report = silent,
) -> Classifier:
    """Save a classifier at `out`. To change a saved one, give it as `model`."""
    with locked(target := check_target(out)):
        if is_classifier(target) and not (model and place(model) == target):
            raise UserError(
                f"{out} holds a classifier already, whose examples would be lost. To change it, "
                f"give --model {out} too. To start anew, delete it or choose another folder."
            )
        classifier = classifier_for(support, model, overrides, report, remove)
        classifier.save(target)
    return classifier
