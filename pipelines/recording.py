"""What `run` and `evaluate` both record."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from ..data_prep.files import Place, write_file
from ..data_prep.progress import Report
from ..data_prep.schema import Schema
from .checkpoints import Position
from .exam import Exam, Marks
from .overrides import flatten
from .recipe_files import to_yaml
from .results import REPORT, RESULT, Measured, Result, Stamps, Subject
from .tracking import Tracker, tracked
from .versions import versions

_LONGEST_TAG = 5000


class Recording:
    def __init__(self, tracker: Tracker, name: str, subject: Subject, exam: Exam) -> None:
        self.tracker, self._name, self._subject, self._exam = tracker, name, subject, exam

    def conclude(self, marks: Marks, stages: dict[str, Position], **more: Any) -> Result:
        tracker, exam, first = self.tracker, self._exam, marks.scores[0]
        store, split = exam.source
        result = Result(
            **dict(first),
            **dict(self._subject),
            run_id=tracker.run_id,
            name=self._name,
            folder=str(tracker.folder),
            report=str(tracker.folder / REPORT) if marks.exhibits else None,
            skipped_files=len(store.manifest.skipped),
            leaked_images=0 if exam.leaky else int(store.leaks(split).sum()),
            scores=marks.scores,
            **more,
        )
        metrics = _metrics(first, "test/", "baseline/")
        for each in marks.scores if len(marks.scores) > 1 else ():
            source = re.sub(r"[^\w-]+", "_", each.data)
            prefix = (f"{source}/" if len(exam.pools) > 1 else "") + f"{each.protocol.shots}-shot/"
            metrics |= _metrics(each, f"test/{prefix}", f"baseline/{prefix}")
        training = {"val_accuracy", "tasks_per_second"}
        tracker.metrics(metrics | result.model_dump(include=training, exclude_none=True))
        tracker.tags({"episodes_fingerprint": first.episodes_fingerprint})
        write_file(tracker.folder / RESULT, result.model_dump_json(indent=1))
        if marks.exhibits:
            from .report import report_page

            page = report_page(result, marks.exhibits, stages, exam.samplers[0])
            write_file(tracker.folder / REPORT, page)
        return result


def _metrics(score: Measured, own: str, baseline: str) -> dict[str, float]:
    keys = {"accuracy", "ci95", "no_reuse", "calibration_error", "auroc", "auroc_ci95"}
    baselines = {name: each.model_dump() for name, each in score.baselines.items()}
    found = flatten(score.model_dump(include=keys, exclude_none=True), own)
    return {k.replace(".", "/"): v for k, v in (found | flatten(baselines, baseline)).items()}


@contextmanager
def recording(
    command: str,
    settings: Schema,
    subject: Subject,
    exam: Exam,
    folder: Place,
    report: Report,
    run_id: str | None = None,
) -> Iterator[Recording]:
    """Open or reopen an MLflow run for `settings`, which have a name."""
    name = dict(settings)["name"]
    with tracked(name, folder, report, run_id) as tracker:
        describe(tracker, command, settings, subject, exam)
        yield Recording(tracker, name, subject, exam)


def labels(subject: Subject, stamps: Iterable[Stamps]) -> dict[str, object]:
    """The tags that must stand beside a score."""
    texts: dict[str, dict[str, None]] = {}
    for kind, text in (pair for each in stamps for pair in each.stamps()):
        texts.setdefault(kind.lower(), {})[text] = None
    own = subject.model_dump(include={"transductive", "pretraining", "external_weights"})
    return own | {kind: "; ".join(each)[:_LONGEST_TAG] for kind, each in texts.items()}


def describe(
    tracker: Tracker, command: str, settings: Schema, subject: Subject, exam: Exam
) -> None:
    """Record the settings, and what data and code they met."""
    store, split = exam.source
    tags = {
        "command": command,
        **labels(subject, exam.stamps.values()),
        "protocol": exam.protocol,
        "protocol_fingerprint": exam.samplers[0].protocol.fingerprint(),
        "split": split.name,
        "data_fingerprint": store.manifest.fingerprint,
        "test_fingerprint": exam.pools[0].fingerprint(),
        **{f"version.{name}": text for name, text in versions().items()},
    }
    tracker.tags(tags)
    tracker.parameters(flatten(settings.model_dump(mode="json")))
    name = "settings.yaml" if command == "evaluate" else "recipe.yaml"
    write_file(tracker.folder / name, to_yaml(settings))
