import json
import re
import runpy

import pytest
import yaml

from helpers import ROOT
from metashot.methods.registry import METHODS
from metashot.pipelines.overrides import flatten
from metashot.pipelines.recipe_files import load_recipe

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall("^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


def test_the_leaderboard_has_every_method_and_its_pages_follow_from_its_results():
    tables = yaml.safe_load((ROOT / "benchmarks/leaderboard.yaml").read_text())
    results = json.loads((ROOT / "benchmarks/leaderboard.json").read_text())
    assert {row["method"] for row in results.values()} == METHODS.keys()
    for key in results:
        table, row = key.split("/")
        table, row = tables[table], tables[table]["rows"][row]
        given = flatten(table.get("settings", {})) | flatten(row.get("settings", {}))
        assert (
            given.get("data.split")
            or load_recipe(row.get("recipe", table.get("recipe"))).data.split
        )
    for page, text in runpy.run_path(ROOT / "benchmarks/pages.py")["render"](
        tables, results
    ).items():
        assert (ROOT / "docs" / page).read_text() == text
