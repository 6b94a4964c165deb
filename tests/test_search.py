"""Spaces and the choice of trials, without Ray."""

import csv
import io
import math
from collections import Counter
from statistics import mean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import tiny, tiny_job, trains_nothing
from metashot.data_prep.errors import UserError
from metashot.data_prep.store import Store
from metashot.methods.registry import METHODS
from metashot.pipelines.group import Group
from metashot.pipelines.identity import identity
from metashot.pipelines.placement import Node
from metashot.pipelines.recipe_files import load_recipe, to_yaml
from metashot.pipelines.run_folder import Record
from metashot.pipelines.worker import Assignment
from metashot.recipes.catalogue import built_in
from metashot.tuning.ledger import Trial
from metashot.tuning.plan import seat
from metashot.tuning.pretrained import shared_folder
from metashot.tuning.search import importances, propose
from metashot.tuning.space import Dimension, Space
from metashot.tuning.summary import ranking_csv, ranking_markdown


def space(*overrides, recipe="omniglot-maml"):
    return Space(load_recipe(recipe, overrides))


def searched(space, objective=lambda settings: 0.5):
    trials = []
    while len(trials) < space.trials and (settings := propose(space, trials)) is not None:
        scored = {"status": "finished", "val_accuracy": objective(settings)}
        trials.append(Trial(number=len(trials), settings=settings, **scored))
    return trials


@pytest.mark.parametrize("name", built_in())
def test_every_built_in_recipe_has_a_space_and_tries_its_own_settings_first(name):
    found = space("sweep.trials=8", recipe=name)
    trials = searched(found)
    assert len(trials) > 1
    early = trials[: len(found.grid)]  # A grid's points come in any order.
    assert found.own()
    assert any(found.own().items() <= trial.settings.items() for trial in early)
    for trial in trials:
        found.recipe(trial.settings)


def test_the_default_spaces():
    assert set(space().dimensions) == {
        *("method.inner_steps", "method.inner_lr", "train.lr", "train.meta_batch")
    }
    assert space().recipe({"method.inner_steps": 2}).method.test_inner_steps == 6
    assert set(space(recipe="eurosat-protonet").dimensions) == {"method.normalize"}
    assert all(
        ("train.lr" in method.sweep_space) != (trains_nothing(method) or name == "finetune")
        for name, method in METHODS.items()
    )


@pytest.mark.parametrize(
    "written",
    [
        ["sweep.space.train.lr={log_uniform: [1e-4, 0.01]}"],
        ["sweep.space.train.lr.log-uniform=[0.0001,1e-2]"],
        ["sweep.space={train: {lr: {LogUniform: [1e-4, 1e-2]}}}"],
        ["sweep.space.train.lr=[1,2]", "sweep.space={train.lr: {loguniform: [1e-4, 1e-2]}}"],
        [
            "sweep.space.seed=[1,2]",
            "sweep.space.train.lr.log_uniform=[1e-4,1e-2]",
            "sweep.space.seed=",
        ],
    ],
)
def test_a_range_may_be_written_in_several_ways_and_survives_a_file(written, tmp_path):
    found = space(*written)
    assert found.dimensions == {"train.lr": Dimension("log_uniform", [1e-4, 1e-2])}
    (tmp_path / "saved.yaml").write_text(to_yaml(found.base))
    assert space(recipe=tmp_path / "saved.yaml").dimensions == found.dimensions


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("train.rl=[1,2]", "Did you mean 'train.lr'"),
        ("train.lr=0.1", "Give a list to choose from"),
        ("train.lr={normal: [0, 1]}", "no key 'train.lr.normal'.*kinds are"),
        ("train.lr={log_uniform: [0, 1]}", "two numbers above 0"),
        ("train.lr={uniform: [0.1, 0.01]}", "the lower first"),
        ("train.lr={uniform: [-1, 1]}", "train.lr cannot be -1"),
        ("method.inner_steps={integer: [1.5, 3]}", "whole numbers"),
        ("method.inner_steps={uniform: [1, 5]}", "takes whole numbers"),
        ("method.dropout=[0,0.5]", "a setting of feat, shot-free, leo"),
        ("backbone.name=[conv4,resnet13]", "no backbone 'resnet13'"),
        ("protocol.shots=[1,5]", "the same validation episodes"),
        ("protocol=[{shots: 1},{shots: 5}]", "it is a section"),
        ("train.workers=[1,2]", "does not change a trial's score"),
        ("data.size={integer: [16, 32]}", "prepared before the trials"),
        ("seed={grid: [" + ",".join(map(str, range(10_001))) + "]}", "10001"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_space_is_refused_with_its_cause(override, cause):
    with pytest.raises(UserError, match=cause):
        space(f"sweep.space.{override}")


def test_a_stage_that_does_not_run_cannot_be_swept():
    with pytest.raises(UserError, match=r"pretrain\.steps is 0"):
        space("sweep.space.pretrain.lr=[0.1,0.2]", recipe="demo")


@given(st.integers(1, 64), st.integers(1, 5000), st.integers(1, 5), st.integers(2, 4))
def test_every_meta_batch_is_validated_after_the_same_tasks(batch, steps, rungs, reduction):
    shape = (f"train.steps={steps}", f"sweep.rungs={rungs}", f"sweep.reduction={reduction}")
    found = space(*shape, "sweep.space.train.meta_batch={integer: [1, 64]}")
    train = found.recipe({"train.meta_batch": batch}).train
    seen = [done * batch for done in range(1, train.steps + 1) if train.validates(done)]
    assert len(seen) <= rungs
    for tasks in (*found.rungs, steps * 8):
        assert min(abs(tasks - each) for each in seen) <= (batch if tasks < batch else batch / 2)


def test_a_grid_is_covered_once_and_a_method_gets_only_its_own_keys():
    found = space(
        "sweep.search=grid",
        "sweep.space={method.name: [protonet, maml], method.inner_steps: {integer: [1, 5]}}",
        "sweep.space.train.augment=[null, {crop: 1}]",
    )
    trials = [found.recipe(trial.settings) for trial in searched(found)]
    points = [(getattr(r.method, "inner_steps", 0), r.train.augment.crop) for r in trials]
    assert sorted(points) == [(steps, crop) for steps in (0, 1, 3, 5) for crop in (0, 1)]


def test_grid_keys_take_turns_while_others_are_sampled():
    found = space("sweep.space={seed: {grid: [1, 2, 3]}, train.lr: {uniform: [0.1, 0.2]}}")
    trials = searched(found)
    assert Counter(trial.settings["seed"] for trial in trials) == {1: 7, 2: 7, 3: 7}
    assert len({trial.settings["train.lr"] for trial in trials}) > 15


def test_a_small_space_ends_without_repeating_itself():
    trials = searched(space("sweep.space={method.inner_steps: {int: [1, 3]}, seed: [1, 2, 02]}"))
    assert sorted(tuple(trial.settings.values()) for trial in trials) == [
        (steps, seed) for steps in (1, 2, 3) for seed in (1, 2)
    ]


def peak(settings):
    return math.exp(-(math.log(settings["method.inner_lr"] / 0.2) ** 2))


def test_optuna_homes_in_where_random_search_does_not_and_finds_the_key_that_matters():
    found = {
        name: space(f"sweep.search={name}", "sweep.trials=30") for name in ("optuna", "random")
    }
    trials = {name: searched(each, peak) for name, each in found.items()}
    late = {name: mean(trial.val_accuracy for trial in each[15:]) for name, each in trials.items()}
    assert late["optuna"] > late["random"] + 0.2
    assert importances(found["random"], trials["random"])["method.inner_lr"] > 0.7


def test_settings_stay_text_in_a_spreadsheet_and_in_markdown():
    trial = Trial(number=0, settings={"a": "=1+1|[x](y)", "b": -1}, error="@cmd")
    header, row = csv.reader(io.StringIO(ranking_csv([trial], ["a", "b"]).decode("utf-8-sig")))
    cells = dict(zip(header, row, strict=True))
    assert (cells["a"], cells["b"], cells["error"]) == ("'=1+1|[x](y)", "-1", "'@cmd")
    line = ranking_markdown([trial], ["a", "b"]).splitlines()[-1]
    assert line.count("|") == 6 and "[" not in line


@pytest.mark.parametrize(
    ("overrides", "nodes", "resources", "concurrent"),
    [
        ([], [Node(2)], {"CPU": 1}, 2),
        (["train.workers=2"], [Node(3), Node(2)], {"CPU": 1}, 2),
        (["train.threads=2", "sweep.concurrent=3"], [Node(16)], {"CPU": 2}, 3),
        (["sweep.gpus=0.25"], [Node(16, 2), Node(2, 1)], {"CPU": 1, "GPU": 0.25}, 10),
        ([], [Node(1)] * 10_000, {"CPU": 1}, 10),
        (["sweep.search=random"], [Node(64)], {"CPU": 1}, 20),
        (["sweep.gpus=0.4"], [Node(16, 2)], {"CPU": 1, "GPU": 0.4}, 4),
    ],
)
def test_trials_fill_the_cluster(overrides, nodes, resources, concurrent):
    assert seat(load_recipe("demo", overrides), nodes, 20)[1:] == (resources, concurrent)


@pytest.mark.parametrize("method", ["maml", "leo"])
@pytest.mark.parametrize("steps", [0, 4])
def test_a_trial_reads_no_test_image(method, steps, store, tmp_path, monkeypatch):
    gather, read = Store.gather, []

    def spy(self, rows):
        read.extend(np.ravel(rows) if self.manifest.kind == "pixels" else [])
        return gather(self, rows)

    monkeypatch.setenv("METASHOT_HOME", str(tmp_path))
    monkeypatch.setattr(Store, "gather", spy)
    job = tiny_job(store, method, tiny(method, {"train.steps": steps}))
    assert job.validate(tmp_path, Group()).val_accuracy > 0
    assert set(read) & set(job.val_episodes().pool.rows)
    assert not set(read) & set(job.exam.pools[0].rows)


def test_methods_share_pretraining_only_if_it_is_the_same(store, tmp_path):
    def folder(method):
        job = tiny_job(store, method, {"pretrain.steps": 2, "protocol.shots": 1})
        return shared_folder(
            Assignment.of(job, tmp_path, Record(identity=identity(job)), "pretrain")
        )

    assert folder("protonet") == folder("feat") and folder("deepemd") == folder("frn")
    assert len({folder(method) for method in ("protonet", "deepemd", "dn4")}) == 3
