import json
import shutil
import tomllib

import pytest

from helpers import ROOT, command
from metashot.data_prep.store import Store
from metashot.recipes.catalogue import built_in


def test_help_imports_nothing_heavy():
    done = command("run", "--help", PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "KEY=VALUE" in done.stdout
    assert "typer" in imported
    assert not imported & {"torch", "ray", "mlflow", "numpy", "pyarrow"}


def test_methods_and_recipes_are_listed():
    methods = json.loads(command("methods", "--json").stdout)["methods"]
    assert {"name": "maml", "family": "optimisation", "transductive": False}.items() <= (
        next(each for each in methods if each["name"] == "maml").items()
    )
    assert [line.split()[0] for line in command("recipes").stdout.splitlines()] == list(built_in())


def test_prepare_reports_counts_and_skipped_files(folders, store, tmp_path, cluster):
    source = shutil.copytree(folders, tmp_path / "images")
    (source / "class03/broken.png").write_text("broken")
    done = command(
        "prepare", source, tmp_path / "store", "--size", 16, "--json", RAY_ADDRESS=cluster
    )
    result = json.loads(done.stdout)
    assert (result["images"], result["classes"]) == (300, 25)
    assert Store(tmp_path / "store").manifest.split == store.manifest.split
    assert [(s["path"], s["reason"][:12]) for s in result["skipped"]] == [
        ("class03/broken.png", "not an image")
    ]


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["run", "omniglot-mal"], "Did you mean 'omniglot-maml'"),
        (["evaluate", "model"], "--data"),
    ],
)
def test_a_mistake_exits_with_2_and_no_traceback(args, cause):
    done = command(*args)
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr
    assert "Traceback" not in done.stderr


def test_every_package_is_listed_for_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    tops = [file.parent for file in ROOT.glob("*/__init__.py")]
    found = {file.parent.relative_to(ROOT).parts for top in tops for file in top.rglob("*.py")}
    assert {".".join(("metashot", *parts)) for parts in found} == set(listed)
