"""Find the model that a user names."""

import re

from ..data_prep.errors import UserError
from ..data_prep.files import Place, place
from .model import CARD
from .run_folder import run_folder
from .tracking import model_of_run


def model_folder(model: str | Place) -> Place:
    """Of a saved model, from its folder or from its run's folder, name or id."""
    for folder in (place(model) / "model", place(model), run_folder(str(model)) / "model"):
        if (folder / CARD).is_file():
            return folder
    if re.fullmatch("[0-9a-f]{32}", str(model)):
        return model_of_run(str(model))
    raise UserError(
        f"There is no model '{model}'. Give a folder with a {CARD}, the id or the name of a "
        "finished run, or timm:NAME."
    )
