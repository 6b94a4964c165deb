"""The `metashot` command. Each command imports its work when it runs, so `--help` is quick."""

import gc
import signal
import sys

import typer

from ..data_prep.errors import UserError
from .adapt import adapt
from .compare import compare
from .episode import episode
from .evaluate import evaluate
from .export import export
from .listings import methods, recipes
from .predict import predict
from .prepare import prepare
from .run import run
from .submit import submit
from .sweep import sweep
from .ui import ui

app = typer.Typer(
    help="Few-shot image classification: classify from a few images, or train and compare methods.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_CLASSIFYING = (predict, adapt, export)
_RESEARCH = (run, prepare, evaluate, compare, episode, sweep, methods, recipes, ui)
for command in (*_CLASSIFYING, *_RESEARCH):
    app.command()(command)
app.add_typer(submit, name="submit")


def main() -> None:
    # A scheduler's stop should close the MLflow run and end Ray, as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # The libraries make a million lasting objects. Searching them for garbage, while they load and
    # again on exit, takes two seconds.
    gc.set_threshold(100_000)
    try:
        app(prog_name="metashot")
    except (UserError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    finally:
        gc.freeze()
