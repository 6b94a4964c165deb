"""Print what `run`, `evaluate` and `sweep` found."""

import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from .output import print_json, print_rows

if TYPE_CHECKING:
    from ..pipelines.results import Measured, Result


def print_result(
    result: "Result", as_json: bool, local: bool = True, more: Sequence[tuple[str, str]] = ()
) -> None:
    if as_json:
        print_json(result.model_dump(exclude_none=True))
        return
    rows: list[tuple[str, ...]] = []
    for score in result.scores:
        rows += _score(score, result.transductive)
        if len(result.scores) > 1:
            rows.append(("", ""))
    if result.external_weights:
        rows.append(("pre-training", result.pretraining))
    rows += dict.fromkeys(stamp for score in result.scores for stamp in score.stamps())
    if result.skipped_files:
        rows.append(("skipped", f"{result.skipped_files} files; `metashot prepare` lists them"))
    if result.leaked_images:
        rows.append(("left out", f"{result.leaked_images} copies of val or test images"))
    if result.tasks_per_second:
        rows.append(("speed", f"{result.tasks_per_second:.1f} training tasks a second"))
    rows += [("run", f"{result.run_id} ({result.name})"), ("model", result.model)]
    print_rows([*rows, *([("report", result.report)] if result.report else []), *more])
    if local:
        print(f"\nBrowse the run with: {_program()} ui")


def _score(score: "Measured", transductive: bool) -> Iterator[tuple[str, str]]:
    from ..tasks.scores import percent

    yield "accuracy", f"{score}  (95% interval, for these test images)"
    if fresh := score.no_reuse:
        yield "no reuse", f"{fresh}  (for new images: {fresh.episodes} episodes that share none)"
    else:
        yield "no reuse", "too few images for two episodes that share none"
    if score.auroc is not None:
        yield "AUROC", percent(score.auroc, score.auroc_ci95 or 0)
    if score.sessions:
        yield "sessions", "  ".join(f"{each:.2%}" for each in score.sessions)
    for name, each in score.baselines.items():
        yield name, f"{each}  (the method adds {100 * each.gain:+.2f} ± {100 * each.gain_ci95:.2f})"
    yield "calibration", f"{score.calibration_error:.1%} error"
    turned = ", each in four turns," if score.rotations else ""
    protocol, kind = score.protocol, "transductive" if transductive else "inductive"
    facts = [f"{protocol.episodes} episodes", str(protocol)]
    if not protocol.variable:
        facts.append(f"{protocol.queries} queries a class")
    if score.grouped:
        facts.append("groups kept apart")
    yield "protocol", ", ".join([*facts, kind])
    yield (
        "data",
        f"{score.test_classes} test classes{turned} of {score.data} (split: {score.split})",
    )


def _program() -> str:
    """The command as the user can type it: `make demo` leaves the environment inactive."""
    return "metashot" if shutil.which("metashot") else shlex.quote(sys.argv[0])
