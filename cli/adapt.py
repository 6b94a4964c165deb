from typing import Annotated

import typer

from .output import Json, print_json, progress
from .predict import MEMORY, Changes, Model, Support, described


def adapt(
    out: Annotated[str, typer.Option(metavar="CLASSIFIER", help="The folder to write.")],
    support: Support = None,
    model: Model = None,
    remove: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="A class or an example to leave out. Repeat for several."
        ),
    ] = None,
    changes: Changes = None,
    as_json: Json = False,
) -> None:
    """Save a classifier. With --model CLASSIFIER, add to or remove from a saved one."""
    from ..pipelines.deploy.commands import adapt
    from ..pipelines.deploy.writing import summary_of
    from ..pipelines.memory import explaining_memory, keep_freed_memory

    keep_freed_memory()
    with progress() as report, explaining_memory(MEMORY):
        classifier = adapt(support, out, model, remove or [], changes or [], report)
    if as_json:
        print_json({"classifier": out, **summary_of(classifier)})
    else:
        print(f"{described(classifier)}\n\nSaved in {out}.")
