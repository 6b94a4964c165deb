"""What `predict` and `adapt` do with their arguments."""

from collections.abc import Iterator, Sequence
from typing import Any

from ...data_prep.errors import UserError
from ...data_prep.files import Place
from ...data_prep.progress import Report, silent
from ..memory import explaining_memory
from ..recipe_files import Overrides
from ..variation import DEFAULT
from .classifier import Classifier, Prediction
from .inputs import Labelled, check_paths
from .storage import check_target, is_classifier


@explaining_memory()
def classifier_for(
    support: Labelled | None,
    model: str | Place | None = None,
    overrides: Overrides = (),
    report: Report = silent,
) -> Classifier:
    """`model` adapted to `support`. If `model` is a saved classifier, `support` is added to it."""
    if not (model and is_classifier(model)):
        if support is None:
            raise UserError(
                f"{f'{model} is no saved classifier' if model else 'There are no classes'}. Give "
                "--support FOLDER, with a folder for each class, or --model CLASSIFIER."
            )
        return Classifier.fit(support, model or DEFAULT, overrides, report)
    if overrides:
        raise UserError(
            "A saved classifier keeps its settings. Adapt its model again to change them."
        )
    saved = Classifier.load(model)
    return saved if support is None else saved.add(support, report)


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
    if is_classifier(target := check_target(out)) and not (model and is_classifier(model)):
        raise UserError(
            f"{out} holds a classifier already, whose examples would be lost. To add to it, give "
            f"--model {out} too. To start anew, delete it or choose another folder."
        )
    classifier = classifier_for(support, model, overrides, report)
    if remove:
        skipped, classifier = classifier.skipped, classifier.remove(*remove)
        classifier.skipped = skipped
    classifier.save(target)
    return classifier
