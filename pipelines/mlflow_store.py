"""Reach MLflow's database or server."""

import os
import re
import socket
from pathlib import Path
from typing import Any

from ..data_prep.errors import UserError
from ..data_prep.files import home, local_home, locked

EXPERIMENT = "metashot"
# MLflow reads these when it is imported. Its default retries take minutes to give up.
_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_LOGGING_LEVEL": "WARNING",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}


def tracking_uri() -> str:
    # SQLAlchemy decodes percent escapes in a path and ends the path at a question mark.
    database = str(local_home() / "mlflow.db").replace("%", "%25").replace("?", "%3F")
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{database}"


def without_secrets(url: str) -> str:
    return re.sub("(?<=://).*@", "", url).partition("?")[0]


def connect() -> tuple[Any, str]:
    """An MLflow client and the experiment's id, creating the database and experiment if need be."""
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    from mlflow import MlflowClient

    uri, name = tracking_uri(), os.environ.get("MLFLOW_EXPERIMENT_NAME") or EXPERIMENT
    # Runs that start together would race to create the schema and the experiment.
    with locked(local_home() / "mlflow.db"):
        try:
            client = MlflowClient(uri)
            if not (found := client.get_experiment_by_name(name)):
                # Without a server, MLflow would put artifacts in the working directory.
                artifacts = home() / "artifacts"
                location = artifacts.as_uri() if isinstance(artifacts, Path) else str(artifacts)
                # The tag makes the UI open on the table of runs, not on its page for LLM traces.
                kind = {"mlflow.experimentKind": "custom_model_development"}
                served = uri.startswith(("http", "databricks"))
                return client, client.create_experiment(name, None if served else location, kind)
        except Exception as error:  # Each of MLflow's stores fails in its own types.
            raise UserError(
                f"{socket.gethostname()} cannot reach MLflow at {without_secrets(uri)} "
                f"({type(error).__name__}). Check that MLFLOW_TRACKING_URI names a running server "
                "or a database, or unset it to record in a local file."
            ) from error
    if found.lifecycle_stage == "deleted":
        raise UserError(
            f"The MLflow experiment '{name}' is deleted. Restore it, "
            "or set MLFLOW_EXPERIMENT_NAME to another name."
        )
    return client, found.experiment_id


def find_run(client: Any, run_id: str) -> Any:
    """The run, or None if it was deleted or belongs to another tracking store."""
    from mlflow.exceptions import MlflowException

    try:
        run = client.get_run(run_id)
    except MlflowException as error:
        if error.error_code == "RESOURCE_DOES_NOT_EXIST":
            return None
        raise
    return run if run.info.lifecycle_stage == "active" else None
