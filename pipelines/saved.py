"""Read a finished run or evaluation back, from its folder or from MLflow."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow.parquet as pq

from ..data_prep.errors import UserError, some
from ..data_prep.files import Place, on_disk, place, scratch
from ..data_prep.stored import check_version
from .mlflow_store import connect, find_run
from .results import EPISODES, FORMAT_VERSION, RESULT, Result
from .run_folder import run_folder


class Saved(NamedTuple):
    result: Result
    episodes: Path

    def accuracies(self, score: int, no_reuse: bool) -> np.ndarray:
        """[episode]"""
        chosen = [("score", "=", score), ("no_reuse", "=", no_reuse)]
        return pq.read_table(self.episodes, columns=["accuracy"], filters=chosen)[0].to_numpy()


@contextmanager
def opened(run: str | Place) -> Iterator[Saved]:
    """`run` is an id, a name or a folder. A sweep stands for its winner."""
    with scratch() as spare:
        folders = (place(run), run_folder(str(run)), run_folder(str(run), "sweep"))
        folder = next((f for f in folders if (f / RESULT).is_file()), None)
        folder = folder or _downloaded(str(run), spare)
        try:
            described = json.loads((folder / RESULT).read_bytes())
            if not (winner := described.get("best", {}).get("run_id")):
                check_version(f"The result of {run}", described["format_version"], FORMAT_VERSION)
                result = Result.model_validate(described)
        except (AttributeError, KeyError, ValueError) as error:
            raise UserError(f"The {RESULT} of {run} is not one that metashot wrote.") from error
        if winner:
            with opened(winner) as saved:
                yield saved
            return
        if not (folder / EPISODES).is_file():
            raise UserError(f"{run} has no {EPISODES} beside its {RESULT}. Evaluate it again.")
        with on_disk(folder / EPISODES) as file:
            yield Saved(result, file)


def _downloaded(run: str, folder: Path) -> Path:
    client, experiment = connect()
    if re.fullmatch("[0-9a-f]{32}", run):
        found = list(filter(None, [find_run(client, run)]))
    else:
        # A filter's text cannot be escaped, so it only narrows the search.
        pattern = re.sub(r"[^\w .:-]", "_", run)
        near = client.search_runs([experiment], f"run_name LIKE '{pattern}'")
        found = [each for each in near if each.info.run_name == run]
    if not found:
        raise UserError(
            f"There is no finished run '{run}'. Give its id, its name or its folder, "
            "and check MLFLOW_TRACKING_URI."
        )
    ids = [each.info.run_id for each in found]
    if len(ids) > 1:
        raise UserError(f"{len(ids)} runs are named '{run}'. Give an id: {some(ids)}.")
    held = {file.path for file in client.list_artifacts(ids[0])}
    if RESULT not in held:
        raise UserError(f"The run {run} has no test score. It is {found[0].info.status}.")
    for name in held & {RESULT, EPISODES}:
        client.download_artifacts(ids[0], name, str(folder))
    return folder


def episode(
    run: str | Place, number: int, score: int = 0, no_reuse: bool = False
) -> dict[str, Any]:
    """A test episode's class names, files and accuracy. `score` is a position in `scores`.

    `support_labels` and `query_labels` are positions in `classes`, or -1 for an unknown class.
    """
    with opened(run) as saved:
        if not 0 <= score < len(saved.result.scores):
            raise UserError(f"The run's scores are numbered 0 to {len(saved.result.scores) - 1}.")
        if not 0 <= number < (count := len(saved.accuracies(score, no_reuse))):
            raise UserError(f"There is no episode {number}. The run has {count}, numbered from 0.")
        chosen = [("score", "=", score), ("no_reuse", "=", no_reuse), ("episode", "=", number)]
        row = pq.read_table(saved.episodes, filters=chosen).to_pylist()[0]
    measured = saved.result.scores[score]
    known = {key: value for key, value in row.items() if value is not None}
    return {"data": measured.data, "protocol": str(measured.protocol), **known}
