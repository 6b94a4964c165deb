"""Write a comparison as terminal text, Markdown, CSV or LaTeX. Names stay text in each."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from itertools import groupby

from ..data_prep.errors import UserError
from ..data_prep.text import aligned, no_formula, printable
from ..tasks.scores import percent
from .compare import LEVEL, Comparison, Entry, Gap, Ranking

Rows = list[list[str]]
_COLUMNS = [
    *("rank", "run", "method", "family", "backbone", "pre-training", "protocol", "transductive"),
    *("accuracy", "no reuse", "behind first", "beats", "beats, no reuse", "train s", "test s"),
]
_CSV_COLUMNS = [
    *("data", "split", "rank", "run", "run_id", "method", "family", "backbone", "pretraining"),
    *("protocol", "transductive", "accuracy", "ci95", "behind_first", "behind_first_ci95"),
    *("p_behind_first", "beats", "beats_no_reuse", "no_reuse_accuracy", "no_reuse_ci95", "auroc"),
    *("train_seconds", "test_seconds", "stamps"),
]
_LATEX = {
    **{sign: "\\" + sign for sign in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"},
}


def as_table(comparison: Comparison, style: str = "text") -> str:
    """`style` is text, markdown, csv or latex."""
    if style == "csv":
        return _csv(comparison)
    if style not in _STYLES:
        raise UserError(f"There is no format '{style}'. Give csv, {', '.join(_STYLES)}.")
    escape, table = _STYLES[style]
    blocks = []
    for ranking in comparison.rankings:
        protocol = ranking.protocol
        title = f"{ranking.data} (split: {ranking.split}), {protocol.episodes} identical episodes"
        title += f" of {protocol}"
        rows = [_COLUMNS, *(_cells(ranking, entry) for entry in ranking.runs)]
        stamps = (f"Rank {e.rank}, {k}: {text}." for e in ranking.runs for k, text in e.stamps())
        escaped = [[escape(printable(cell)) for cell in row] for row in rows]
        blocks += [escape(printable(title)), table(escaped)]
        blocks += [escape(printable(stamp)) for stamp in stamps]
    return "\n\n".join([*blocks, *(escape(printable(note)) for note in _notes(comparison))])


def _notes(comparison: Comparison) -> Iterator[str]:
    count = comparison.comparisons
    yield (
        "Each ± is a 95% interval: for these test images, or with no reuse for new ones. "
        f"A run beats the listed ranks by a paired test at {LEVEL:.0%}, corrected for {count} "
        f"comparison{'s' * (count > 1)}. With no reuse, it also does on the episodes that share no "
        "image, so the gap should hold on new images. Neither covers another training seed."
    )
    if comparison.left_out:
        yield f"Left out, as not all runs have them: {'; '.join(comparison.left_out)}."


def _gaps(ranking: Ranking, entry: Entry) -> tuple[Gap | None, str, str]:
    """Its gap to the first, and the ranks that it beats with reuse and without."""
    behind = next((g for g in ranking.gaps if (g.better, g.worse) == (1, entry.rank)), None)
    own = [gap for gap in ranking.gaps if gap.better == entry.rank]
    beats = _ranges([gap.worse for gap in own if gap.significant])
    lasting = _ranges([gap.worse for gap in own if gap.significant_no_reuse])
    return behind, beats, lasting if entry.no_reuse else "n/a"


def _ranges(ranks: list[int]) -> str:
    """In words that a spreadsheet does not take for a date."""
    runs = ([r for _, r in run] for _, run in groupby(enumerate(ranks), lambda p: p[1] - p[0]))
    parts = (f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return "; ".join(parts) or "none"


def _described(ranking: Ranking, entry: Entry) -> list[str]:
    kind = "yes" if entry.transductive else "no"
    return [
        entry.method,
        entry.family,
        entry.backbone,
        entry.pretraining,
        ranking.protocol.briefly(),
        kind,
    ]


def _cells(ranking: Ranking, entry: Entry) -> list[str]:
    behind, *beats = _gaps(ranking, entry)
    warnings = dict.fromkeys(kind for kind, _ in entry.stamps() if kind.isupper())
    auroc = [f"(AUROC {percent(entry.auroc, entry.auroc_ci95 or 0)})"] if entry.auroc else []
    twins = sum(other.name == entry.name for other in ranking.runs) > 1
    return [
        str(entry.rank),
        f"{entry.name} ({entry.run_id[:8]})" if twins else entry.name,
        *_described(ranking, entry),
        " ".join([str(entry), *auroc, *warnings]),
        str(entry.no_reuse or "n/a"),
        f"{100 * behind.difference:.2f} ± {100 * behind.ci95:.2f}" if behind else "",
        *beats,
        f"{entry.train_seconds:.0f}",
        f"{entry.test_seconds:.1f}",
    ]


def _csv(comparison: Comparison) -> str:
    """One row for each run and set of episodes, with numbers as fractions."""
    writer = csv.writer(content := io.StringIO(), lineterminator="\n")
    writer.writerow(_CSV_COLUMNS)
    for ranking in comparison.rankings:
        for entry in ranking.runs:
            behind, *beats = _gaps(ranking, entry)
            gap = (behind.difference, behind.ci95, behind.p) if behind else ("", "", "")
            row = [ranking.data, ranking.split, entry.rank, entry.name, entry.run_id]
            row += [*_described(ranking, entry), entry.accuracy, entry.ci95, *gap, *beats]
            fresh = entry.no_reuse
            row += [fresh and fresh.accuracy, fresh and fresh.ci95, entry.auroc]
            row += [
                entry.train_seconds,
                entry.test_seconds,
                "; ".join(map(": ".join, entry.stamps())),
            ]
            writer.writerow(map(no_formula, row))
    return content.getvalue().removesuffix("\n")


def _markdown(rows: Rows) -> str:
    return "\n".join(
        f"| {' | '.join(row)} |" for row in (rows[0], ["---"] * len(rows[0]), *rows[1:])
    )


def _latex(rows: Rows) -> str:
    head, *body = (" & ".join(row) + r" \\" for row in rows)
    start = rf"\begin{{tabular}}{{{'l' * len(rows[0])}}}"
    return "\n".join([start, r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}"])


_STYLES: dict[str, tuple[Callable[[str], str], Callable[[Rows], str]]] = {
    "text": (str, aligned),
    "markdown": (lambda text: re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", text), _markdown),
    "latex": (lambda text: text.translate(str.maketrans(_LATEX)), _latex),
}
