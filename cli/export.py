from typing import Annotated, Any

import typer

from ..data_prep.errors import UserError
from .output import Json, print_json, print_rows, progress


def export(
    classifier: Annotated[str, typer.Argument(help="A folder that `metashot adapt` wrote.")],
    file: Annotated[str | None, typer.Argument(help="The .onnx file to write.")] = None,
    register: Annotated[
        str | None, typer.Option(metavar="NAME", help="Log and register it as an MLflow model.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Export a classifier as ONNX, or as an MLflow model."""
    if not (file or register):
        raise UserError("Give a file such as birds.onnx, or --register NAME.")
    found: dict[str, Any] = {}
    with progress():
        if file:
            from ..pipelines.deploy.onnx_file import export_onnx

            found |= {"file": file, "difference": export_onnx(classifier, file)}
        if register:
            from ..pipelines.deploy.serving import register as log_and_register
            from ..pipelines.mlflow_store import tracking_uri, without_secrets

            found |= log_and_register(classifier, register)._asdict()
            found["tracking_uri"] = without_secrets(tracking_uri())
    if as_json:
        print_json(found)
    else:
        print_rows([(key, f"{v:.1g}" if key == "difference" else v) for key, v in found.items()])
