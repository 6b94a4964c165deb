"""Find the model that a user names."""

import re
from pathlib import Path

from ..data_prep.errors import UserError
from ..data_prep.files import Place, local_home, locked, place, staged_folder
from .mlflow_store import connect
from .model import CARD
from .run_folder import run_folder


def model_folder(model: str | Place) -> Place:
    """Of a saved model, from its folder or from its run's folder, name or id."""
    for folder in (place(model) / "model", place(model), run_folder(str(model)) / "model"):
        if (folder / CARD).is_file():
            return folder
    if re.fullmatch("[0-9a-f]{32}", str(model)):
        return _model_of_run(str(model))
    raise UserError(
        f"There is no model '{model}'. Give a folder with a {CARD}, the id or the name of a "
        "finished run, or timm:NAME."
    )


def _model_of_run(run_id: str) -> Path:
    """A local copy of the run's model."""
    client, target = connect()[0], local_home() / "models" / run_id
    try:
        with locked(target):
            if not target.is_dir():
                with staged_folder(target) as staging:
                    client.download_artifacts(run_id, "model", str(staging))
                    (staging / "model" / CARD).stat()
    except Exception as error:
        raise UserError(
            f"MLflow has no run {run_id} with a model. Give the id of a finished `metashot run`, "
            "and check MLFLOW_TRACKING_URI."
        ) from error
    return target / "model"
