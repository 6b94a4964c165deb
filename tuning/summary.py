"""What the sweep's own MLflow run holds: the ranking, the importances and the plots."""

import csv
import io
import re
import string

from ..data_prep.files import write_file
from ..data_prep.text import no_formula
from ..pipelines.tracking import Tracker
from .ledger import Ledger, Trial, shown
from .plots import best_so_far_plot, importance_plot, parallel_coordinates
from .search import importances
from .space import Space

_ROWS_IN_DESCRIPTION = 10
_LONGEST_TAG = 8000


def record_summary(parent: Tracker, space: Space, ledger: Ledger) -> dict[str, float]:
    """Return the importances."""
    ranking, keys = ledger.ranking(), list(space.dimensions)
    step = sum(len(trial.validations) for trial in ranking)  # An extended sweep adds new points.
    shares, climb = importances(space, ranking), ledger.best_so_far()
    # Of several records in one second, the last stands for it.
    for second, accuracy in {round(each.at): each.accuracy for each in climb}.items():
        parent.metrics({"best_so_far": accuracy}, second)
    parent.metrics({f"importance/{key}": share for key, share in shares.items()}, step)
    parent.metrics({"trial_accuracy": ranking[0].val_accuracy or 0}, step)
    parent.tags({"mlflow.note.content": ranking_markdown(ranking, keys)})
    files = {
        "ranking.csv": ranking_csv(ranking, keys),
        "importances.png": importance_plot(shares),
        "parallel_coordinates.png": parallel_coordinates(space, ranking),
        "best_so_far.png": best_so_far_plot(ledger),
    }
    for name, content in files.items():
        write_file(parent.folder / name, content)
    return shares


def ranking_csv(ranking: list[Trial], keys: list[str]) -> bytes:
    columns = ["trial", "status", "val_accuracy", "tasks", "seconds", *keys, "run_id", "error"]
    writer = csv.DictWriter(text := io.StringIO(), columns, extrasaction="ignore")
    writer.writeheader()
    for trial in ranking:
        cells = {"trial": trial.number, **dict(trial), **trial.settings}
        writer.writerow({column: no_formula(cell) for column, cell in cells.items()})
    return text.getvalue().encode("utf-8-sig")


def ranking_markdown(ranking: list[Trial], keys: list[str]) -> str:
    def row(cells: list[str]) -> str:
        # Entities, so that no setting is read as markup.
        marks = f"[{re.escape(string.punctuation)}\n]"
        plain = (re.sub(marks, lambda found: f"&#{ord(found[0])};", cell) for cell in cells)
        return f"| {'&emsp; | '.join(plain)} |\n"  # MLflow leaves no room between columns.

    text = row(["trial", "status", "validation", *keys]) + "|---" * (3 + len(keys)) + "|\n"
    for trial in ranking[:_ROWS_IN_DESCRIPTION]:
        settings = [shown(trial.settings.get(key, "")) for key in keys]
        line = row([str(trial.number), trial.status, trial.percent, *settings])
        text += line if len(text + line) <= _LONGEST_TAG else ""
    return text
