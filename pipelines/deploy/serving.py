"""A classifier as an MLflow model. MLflow imports this module by name, so nothing is pickled."""

import re
import warnings
from importlib.metadata import version
from typing import Any, NamedTuple

from ...data_prep.errors import UserError
from ...data_prep.files import Place, on_disk, place, scratch
from ...methods.backbones.clip import is_clip
from ..bundle import write_code
from ..mlflow_store import connect
from ..tracking import tracked
from .classifier import Classifier

_NEEDED = [
    *("filelock", "huggingface_hub", "numpy", "pandas", "pillow", "pot", "pyarrow", "pydantic"),
    *("pyyaml", "rich", "safetensors", "scipy", "timm", "torch", "torchvision"),
]
_ARTIFACT = "classifier"


class Registered(NamedTuple):
    uri: str
    """What `mlflow models serve -m` takes."""
    run_id: str


class Served:
    def __init__(self, classifier: Classifier) -> None:
        self._classifier = classifier

    def predict(self, rows: Any, params: dict[str, Any] | None = None) -> list[dict[str, Any]]:
        """The signature makes each cell bytes or numbers, so none can be taken for a path."""
        cells = [bytes(c) if isinstance(c, bytearray) else c for c in rows.iloc[:, 0]]
        found = self._classifier.stream(cells, bool(params and params["none_of_these"]))
        return [
            {"label": p.label, "probabilities": p.probabilities, "error": p.error} for p in found
        ]


def _load_pyfunc(folder: str) -> Served:
    classifier = Classifier.load(folder)
    _ = classifier.state  # Before the first request.
    return Served(classifier)


def register(classifier: str | Place, name: str) -> Registered:
    """Log a saved classifier in a run of its own, as the next version of the model `name`."""
    if not re.fullmatch(r"\w[\w.-]{0,199}", name, re.ASCII):
        raise UserError(f"'{name}' cannot name a model. Use letters, digits, dots and dashes.")
    loaded, (client, _) = Classifier.load(classifier, "cpu"), connect()
    import mlflow.pyfunc
    from mlflow.exceptions import MlflowException

    card, diagnosis = loaded.model.card, loaded.diagnosis
    clips = any(map(is_clip, [card.backbone.name, *card.backbone.others]))
    libraries = [*_NEEDED, "open_clip_torch"] if clips else _NEEDED
    # MLflow asks for an example input, and the classifier keeps no image.
    warnings.filterwarnings("ignore", ".*An input example was not provided")
    with scratch() as spare, on_disk(place(classifier)) as folder:
        # The code goes with the model, which then opens whatever metashot its server has.
        write_code(spare / "code", card.method.name, card.backbone.name)
        mlflow.pyfunc.save_model(
            spare / "run" / _ARTIFACT,
            loader_module=__name__,
            data_path=str(folder),
            code_paths=list(map(str, (spare / "code").iterdir())),
            signature=_signature(card.preprocessing.vectors),
            pip_requirements=[f"{one}=={version(one).partition('+')[0]}" for one in libraries],
        )
        with tracked(name, spare / "run") as tracker:
            tracker.tags({"command": "export"})
            tracker.parameters({"model": card.name, "classes": len(loaded.classes)})
            tracker.metrics(diagnosis.model_dump(include={"expected_accuracy"}, exclude_none=True))
    run = client.get_run(tracker.run_id).info
    if run.status != "FINISHED":
        raise UserError("MLflow did not take the model's files. Check its artifact store.")
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    made = client.create_model_version(name, f"{run.artifact_uri}/{_ARTIFACT}", run.run_id)
    return Registered(f"models:/{name}/{made.version}", run.run_id)


def _signature(vectors: bool) -> Any:
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, DataType, ParamSchema, ParamSpec, Schema
    from mlflow.types.schema import Array

    column = ColSpec(Array(DataType.double), "features") if vectors else ColSpec("binary", "image")
    options = ParamSchema([ParamSpec("none_of_these", "boolean", False)])
    return ModelSignature(Schema([column]), params=options)
