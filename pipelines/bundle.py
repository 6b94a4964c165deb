"""Gather what a submitted run needs: code, the recipe and its small tables, and never data."""

import json
import shutil
from itertools import count
from pathlib import Path

from ..data_prep.downloads import BENCHMARKS
from ..data_prep.errors import UserError
from ..data_prep.files import expanded
from ..data_prep.plugins import plugin_files
from ..data_prep.splits import check_split
from ..data_prep.tables import looks_like_table
from .recipe import Recipe
from .recipe_files import to_yaml
from .versions import PROVENANCE, ROOT, provenance, source_files

RECIPE = "recipe.yaml"


def write_code(folder: Path, *names: str) -> None:
    """Copy metashot, and the plug-ins among `names`, so that `folder` can be imported from."""
    files = {Path("metashot") / file.relative_to(ROOT): file for file in source_files()}
    for relative, file in (files | plugin_files(*names)).items():
        _copy(file, folder / relative)
    (folder / "metashot" / PROVENANCE).write_text(json.dumps(provenance()))


def write_bundle(recipe: Recipe, folder: Path) -> None:
    """Fill `folder`, which becomes the job's working directory."""
    numbers = count()

    def sent(file: str) -> str:
        copy = Path(f"split{next(numbers) or ''}", Path(file).name)
        _copy(expanded(file), folder / copy)
        return str(copy)

    def sent_split(split: str) -> str:
        check_split(split)
        return sent(split)

    def sent_if_a_table(file: str) -> str:
        """Word vectors run to gigabytes."""
        here = looks_like_table(file) and expanded(file).is_file()
        return sent(file) if here else _on_the_cluster(file)

    if (start := recipe.backbone.start) and Path(start).exists() and not Path(start).is_absolute():
        raise UserError(
            f"Models are not sent with a job, so the cluster cannot see '{start}'. Give "
            "backbone.start as a run's id, an s3:// URL or a full path on the cluster."
        )
    target = recipe.pretrain.target
    recipe = recipe.replacing("data", **dict(recipe.data.mapped(_on_the_cluster, sent_split)))
    recipe = recipe.replacing("semantics", **dict(recipe.semantics.mapped(sent_if_a_table)))
    recipe = recipe.replacing("pretrain", target=target and _on_the_cluster(target))
    write_code(folder, *recipe.code_names())
    (folder / RECIPE).write_text(to_yaml(recipe), "utf-8")


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)


def _on_the_cluster(source: str) -> str:
    if source not in BENCHMARKS and "://" not in source and source[0] not in "/~":
        raise UserError(
            f"Data is not sent with a job, so the cluster cannot see '{source}'. Upload it with "
            f"`metashot prepare {source} s3://BUCKET/NAME` and give that as data.source, "
            "or give a full path on the cluster."
        )
    return source
