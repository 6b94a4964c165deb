"""A model together with a support set."""

from collections.abc import Iterable, Iterator
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...data_prep.errors import Diverged, UserError, some
from ...data_prep.files import Place
from ...data_prep.labelling import check_spellings
from ...data_prep.progress import Report, silent
from ...data_prep.store import Skipped
from ...methods.backbones.preprocessing import published_preprocessing, vector_preprocessing
from ...tasks.episodes import Support
from ...tasks.protocol import Protocol
from ..features import images_at_once
from ..group import Device, Group
from ..model import NO_IMAGES, Model
from ..overrides import Overrides, parse_overrides
from ..semantics import Meanings
from ..variation import DEFAULT, Named, Variation, check_fixed_ways, meanings_for
from .diagnosis import Centres, Diagnosis, diagnose
from .examples import NO_EXAMPLES, Examples, as_images, batches_of, device_of, read_examples
from .inputs import Item, Labelled, into_classes, labelled_items, unlabelled_items, vector_columns
from .storage import Stored, read_classifier, write_classifier

MOST_TOGETHER = 5000
"""A transductive method relates every query to every other."""


class Prediction(NamedTuple):
    path: str
    label: str | None
    """None for none of these, and for an input that could not be read."""
    probabilities: dict[str, float]
    """By class, given that it is one of them."""
    error: str | None = None


class Classifier:
    """Make one with `fit` or `load`. `add` and `remove` return a new one."""

    def __init__(
        self,
        model: Model,
        examples: Examples,
        meanings: Meanings,
        skipped: Iterable[Skipped] = (),
        diagnosis: Diagnosis | None = None,
    ) -> None:
        self.model, self.examples, self.skipped = model, examples, list(skipped)
        self.classes = examples.classes
        if len(self.classes) < 2:
            raise UserError(
                "A classifier needs two classes or more, and this has "
                f"{some(self.classes) or 'none'}. Give a folder of images for each class."
            )
        check_fixed_ways(model.card, len(self.classes))
        check_spellings(dict.fromkeys(self.classes, "In the support"))
        numbers = {name: number for number, name in enumerate(self.classes)}
        self._labels = torch.tensor([numbers[label] for label in examples.labels])
        new = [name for name in self.classes if name not in meanings]
        known = meanings | (meanings_for(model.card, new) if new else {})
        self.meanings = {name: known[name] for name in self.classes if known}
        self._diagnosis = diagnosis

    @classmethod
    def fit(
        cls,
        support: Labelled,
        model: str | Place = DEFAULT,
        overrides: Overrides = (),
        report: Report = silent,
        device: Device = "auto",
    ) -> "Classifier":
        """Adapt `model` to a source of labelled images, or to a dictionary of images by class.

        An image is a path, a file's bytes, a PIL image or an array. `overrides` are those of
        `evaluate` that change the model.
        """
        columns = vector_columns(support) if model == DEFAULT else []
        named = Named.of(model, bool(columns))
        settings = named.settings(Variation, {}, parse_overrides(overrides))
        if named.saved:
            inputs = named.saved.card.preprocessing
        elif columns:
            inputs = vector_preprocessing(columns)
        else:
            inputs = published_preprocessing(named.backbone_for(settings), None)
        card = named.card(
            settings, named.saved.card.protocol if named.saved else Protocol(), inputs
        )
        with labelled_items(support, inputs, report) as items:
            check_fixed_ways(card, len({item.label for item in items} - {""}))
            method = named.method(card).to(Group.alone(device).device)
            seen = named.saved.seen_images if named.saved else NO_IMAGES
            return cls._with(Model(card, method, seen), NO_EXAMPLES, {}, items, report)

    def add(
        self, support: Labelled, report: Report = silent, replacing: Iterable[str] = ()
    ) -> "Classifier":
        """With more examples, of new classes or its own. `replacing` are removed first."""
        kept = self.examples.without(replacing)
        with labelled_items(support, self.model.card.preprocessing, report) as items:
            known = set(kept.classes)
            items = [into_classes(item, known) for item in items]
            return self._with(self.model, kept, self.meanings, items, report)

    def remove(self, *names: str) -> "Classifier":
        """Without these classes, or examples as `examples.names` has them."""
        return Classifier(self.model, self.examples.without(names), self.meanings, self.skipped)

    def save(self, folder: str | Place) -> None:
        """It replaces an earlier classifier there, and nothing else."""
        write_classifier(Stored(self.model, self.examples, self.meanings, self.diagnosis), folder)

    @classmethod
    def load(cls, folder: str | Place, device: Device = "auto") -> "Classifier":
        """It needs no image, no download and no pickle."""
        model, examples, meanings, diagnosis = read_classifier(folder)
        model.method.to(Group.alone(device).device)
        return cls(model, examples, meanings, diagnosis=diagnosis)

    def on_cpu(self) -> "Classifier":
        """A copy."""
        model = replace(self.model, method=deepcopy(self.model.method).cpu())
        return Classifier(model, self.examples, self.meanings, self.skipped, self.diagnosis)

    @property
    def diagnosis(self) -> Diagnosis:
        """The expected accuracy, and the examples that look mislabelled."""
        if not self._diagnosis:
            inputs, usual = self.examples.inputs, self.model.card.temperature

            def holdout(kept: Tensor, held: Tensor) -> Tensor:
                return self._logits(self._adapted(kept), inputs[held]).cpu()

            self._diagnosis = diagnose(holdout, self._points, self._labels, self.examples, usual)
        return self._diagnosis

    def predict(self, inputs: Any, none_of_these: bool = False) -> list[Prediction]:
        """For an image, a folder or an archive, or a list of those. Each must be readable."""
        predictions = list(self.stream(inputs, none_of_these))
        if failed := next((each for each in predictions if each.error), None):
            raise UserError(f"{failed.path} cannot be read: {failed.error}. `stream` would go on.")
        return predictions

    def stream(
        self, inputs: Any, none_of_these: bool = False, report: Report = silent
    ) -> Iterator[Prediction]:
        """`predict` in flat memory. An input that cannot be read comes with its `error`."""
        method = self.model.method
        with unlabelled_items(inputs, self.model.card.preprocessing, report) as items:
            found = (
                (outcomes, made)
                for outcomes, _, made in batches_of(items, method, "predict", report)
            )
            for outcomes, made in (
                self._together(found, len(items)) if method.transductive else found
            ):
                answers = iter(self._answers(made, none_of_these) if len(made) else ())
                for outcome in outcomes:
                    if isinstance(outcome, Skipped):
                        yield Prediction(outcome.path, None, {}, outcome.reason)
                    else:
                        yield Prediction(outcome.name, *next(answers))

    def outputs(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """For what the method takes: probabilities [query, way], and whether each is familiar."""
        diagnosis, logits = self.diagnosis, self._logits(self.state, inputs)
        distances = self.centres.distances(self._placed(inputs)).amin(1)
        return (logits / diagnosis.temperature).softmax(1), distances <= diagnosis.farthest

    @cached_property
    def state(self) -> Any:
        return self._adapted(torch.arange(len(self._labels)))

    @cached_property
    def centres(self) -> Centres:
        return Centres.of(self._points, self._labels)

    @classmethod
    def _with(
        cls, model: Model, old: Examples, meanings: Meanings, items: list[Item], report: Report
    ) -> "Classifier":
        new, skipped = read_examples(items, model.method, report)
        present = {"", *new.labels}
        if item := next((item for item in items if item.label not in present), None):
            reason = next(entry.reason for entry in skipped if entry.path == item.name)
            raise UserError(
                f"No example of the class '{item.label}' can be read. {item.name}: {reason}. "
                "Convert them to JPEG or PNG, or leave the class out."
            )
        return cls(model, old + new, meanings, skipped)

    def _together(self, batches: Iterable[tuple[list, Tensor]], count: int) -> list[Any]:
        self._check_together(count)
        outcomes, inputs = zip(*batches, strict=True)
        self._check_together(sum(map(len, inputs)))  # Some may have been unreadable.
        return [([outcome for batch in outcomes for outcome in batch], torch.cat(inputs))]

    def _check_together(self, count: int) -> None:
        if not len(self.classes) <= count <= MOST_TOGETHER:
            raise UserError(
                f"{self.model.card.method.name} is transductive: it classifies its queries "
                f"together, from {len(self.classes)} to {MOST_TOGETHER} readable ones, not "
                f"{count}. To classify each alone, set method.name=protonet."
            )

    def _answers(self, inputs: Tensor, may_refuse: bool) -> list[tuple[str | None, dict]]:
        probabilities, familiar = (each.cpu() for each in self.outputs(inputs))
        rows = zip(probabilities.tolist(), probabilities.argmax(1), familiar, strict=True)
        return [
            (
                self.classes[best] if known or not may_refuse else None,
                dict(zip(self.classes, row, strict=True)),
            )
            for row, best, known in rows
        ]

    @torch.no_grad()
    def _adapted(self, positions: Tensor) -> Any:
        method, device = self.model.method, device_of(self.model.method)
        inputs = as_images(self.examples.inputs[positions].to(device))[None]
        labels, semantics = self._labels[positions].to(device)[None], None
        if self.meanings:
            semantics = torch.from_numpy(np.stack(list(self.meanings.values()))).to(inputs)[None]
        ways = len(self.classes)
        return method.adapt(Support(inputs, labels, ways, (0,), False, semantics=semantics))

    @torch.no_grad()
    def _logits(self, state: Any, inputs: Tensor) -> Tensor:
        method = self.model.method
        logits = method.predict(state, as_images(inputs.to(device_of(method)))[None])[0]
        if not torch.compiler.is_exporting() and logits.isnan().any():
            raise Diverged(
                f"{method.settings.name} gives NaN logits on these examples. Try another model."
            )
        return logits

    @cached_property
    def _points(self) -> Tensor:
        method = self.model.method
        chunks = self.examples.inputs.split(images_at_once(method.backbone, device_of(method)))
        return torch.cat(list(map(self._placed, chunks)))

    @torch.no_grad()
    def _placed(self, inputs: Tensor) -> Tensor:
        """[example, width]: where familiarity is judged. It is the same for every method."""
        method, backbone = self.model.method, self.model.method.backbone
        if method.adapts_backbone:
            inputs = backbone(as_images(inputs.to(device_of(method)))).cpu()
        points = backbone.local(inputs).mean(-2)
        if len(backbone.parts) > 1:  # Earlier layers would blur it: they find all birds alike.
            points = points[:, : backbone.parts[0]]
        return points if backbone.preprocessing.vectors else F.normalize(points, dim=-1)
