"""Whole runs on Ray Train workers, recorded in MLflow."""

import json
import shutil
from pathlib import Path

import pytest
import ray
import torch
from PIL import Image
from safetensors.torch import load_file
from torch.nn.utils import parameters_to_vector

from helpers import (
    SMALL_METHODS,
    TINY_METHODS,
    arguments,
    command,
    job_of,
    marks,
    patterns,
    tiny,
    tiny_job,
    trains_nothing,
    write_store,
)
from metashot.data_prep.errors import UserError
from metashot.methods.registry import METHODS
from metashot.pipelines.group import Group
from metashot.pipelines.job import Findings, Job
from metashot.pipelines.mlflow_store import connect
from metashot.pipelines.overrides import flatten
from metashot.pipelines.recipe_files import load_recipe
from metashot.pipelines.run import run
from metashot.pipelines.run_folder import run_folder

pytestmark = pytest.mark.usefixtures("cluster")


def test_two_workers_reach_the_weights_of_one_in_float64(store, tmp_path, float64):
    # Five tasks are 3 + 2 over the workers and 2 + 1 within one. One task leaves a worker idle.
    uneven = {"train.meta_batch": 5, "train.micro_batch": 2, "train.steps": 10}
    brief = {"train.steps": 3, "train.val_episodes": 2, "protocol.episodes": 4}
    names = [name for name in SMALL_METHODS if name == "tim" or not trains_nothing(METHODS[name])]
    cases = {name: tiny(name, uneven | ({} if name in TINY_METHODS else brief)) for name in names}
    terms = {"mixup": 1, "cutmix": 1, "rotation": 1, "contrastive": 1, "augment": {"crop": 1}}
    parts = {"pretrain": terms | {"distillations": 1}, "augmenter": {"name": "vae", "steps": 3}}
    cases["parts"] = tiny("rfs", brief | parts | {"features.transforms": ["whiten"]})
    cases["variable"] = tiny(changes={"protocol.name": "meta-dataset", "protocol.episodes": 20})
    cases["eight"] = tiny("maml", {"train.meta_batch": 8, "train.steps": 1})
    cases["idle"] = tiny("maml", {"train.meta_batch": 1})
    recipes = {name: load_recipe("demo", changes) for name, changes in cases.items()}
    jobs = {name: job_of(recipe, store) for name, recipe in recipes.items()}
    source, split = store.folder, store.manifest.split
    extras = {name: job.extras for name, job in jobs.items()}

    @ray.remote(max_calls=1)
    def work(rank):
        from metashot.data_prep.store import Store
        from metashot.pipelines.update import Updater

        def apply_and_compare_ranks(updater, step, apply=Updater.apply):
            apply(updater, step)
            mine = parameters_to_vector(w.flatten() for w in updater.method.parameters())
            assert torch.equal(*group.gather(mine.detach()))

        Updater.apply = apply_and_compare_ranks
        torch.set_default_dtype(torch.float64)
        meeting = f"file://{tmp_path}/meeting"
        torch.distributed.init_process_group("gloo", meeting, rank=rank, world_size=2)
        group = Group(rank, 2)
        for name, recipe in recipes.items():
            findings = Job(recipe, Store(source), split, extras[name]).execute(
                tmp_path / "two" / name, group
            )
            if group.leads:
                (tmp_path / f"{name}.json").write_text(findings.model_dump_json())

    ray.get([work.remote(rank) for rank in range(2)])

    for name, recipe in recipes.items():
        alone = jobs[name].execute(tmp_path / "one" / name, Group())
        stage = "train" if recipe.train.steps else "pretrain"
        one, two = (
            load_file(tmp_path / f"{count}/{name}/checkpoints/{stage}-last.safetensors")
            for count in ("one", "two")
        )
        # Adam's moments are compared too: they hold the gradients.
        assert any(key.endswith("/exp_avg") for key in one)
        torch.testing.assert_close(two, one, rtol=0, atol=1e-9, msg=name)
        together = Findings.model_validate_json((tmp_path / f"{name}.json").read_text())
        ours, theirs = (
            flatten(marks(each).model_dump(exclude={"leaks", "departures"}))
            for each in (together, alone)
        )
        assert ours == pytest.approx(theirs, abs=1e-7), name


def test_a_run_is_recorded_whole_and_not_run_twice(folders, cluster, tmp_path, monkeypatch):
    other = write_store(tmp_path / "other", patterns(25, 12, seed=1))
    folders = shutil.copytree(folders, tmp_path / "mixed")
    Image.linear_gradient("L").resize((50, 30)).save(folders / "class00/grey.jpg")
    changes = {"data.source": folders, "data.size": 16, "name": "whole", "report": True}
    done = command("run", *arguments(tiny("leo", changes)), "--json", RAY_ADDRESS=cluster)
    assert done.returncode == 0, done.stderr
    assert "train 4/4" in done.stderr
    assert "INFO" not in done.stderr
    result = json.loads(done.stdout)
    assert (result["transductive"], result["skipped_files"]) == (False, 0)
    assert result["tasks_per_second"] > 0

    client, _ = connect()
    recorded = client.get_run(result["run_id"])
    data = recorded.data
    assert (recorded.info.status, recorded.info.run_name) == ("FINISHED", "whole")
    assert data.metrics["test/accuracy"] == result["accuracy"]
    assert data.metrics["test/ci95"] == result["ci95"]
    assert data.metrics["baseline/centroid/accuracy"] == result["baselines"]["centroid"]["accuracy"]
    assert 0 < data.metrics["train/data_wait_fraction"] < 1
    assert (data.params["protocol.ways"], data.params["method.kl_weight"]) == ("3", "0.001")
    assert data.tags["layout.workers"] == str(min(4, int(ray.cluster_resources()["CPU"])))
    assert data.tags["version.torch"] == torch.__version__.partition("+")[0]
    card = json.loads(Path(result["model"], "model.json").read_text())
    assert data.tags["data_fingerprint"] == card["data_fingerprint"]
    steps = {
        key: [point.step for point in client.get_metric_history(result["run_id"], key)]
        for key in ("pretrain/loss", "train/loss", "train/val_accuracy")
    }
    assert list(steps.values()) == [[1, 2, 3], [1, 2, 3, 4], [2, 4]]
    artifacts = Path(client.download_artifacts(result["run_id"], ""))
    assert {"train-best.safetensors", "train-last.safetensors", "weights.safetensors"} <= {
        file.name for file in artifacts.glob("*/*")
    }
    assert "Loss in pretrain" in (artifacts / "report.html").read_text()
    assert load_recipe(artifacts / "recipe.yaml").method == load_recipe("demo", tiny("leo")).method

    again = run(artifacts / "recipe.yaml")
    assert again.model_dump(mode="json", exclude_none=True) == result
    with pytest.raises(
        UserError, match=r"train.lr was 0.003 and is 0.1; protocol.shots was 1 and is 2"
    ):
        run(artifacts / "recipe.yaml", ["train.lr=0.1", "protocol.shots=2", "train.workers=1"])
    with pytest.raises(UserError, match="the images' fingerprint was"):
        run(artifacts / "recipe.yaml", {"data.source": other.folder})
    (run_folder("theirs") / "model").mkdir(parents=True)
    with pytest.raises(UserError, match="they are not a run"):
        run(artifacts / "recipe.yaml", ["name=theirs"])
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/other.db")
    with pytest.raises(UserError, match=r"is recorded at sqlite:.*mlflow\.db"):
        run(artifacts / "recipe.yaml")


def test_too_few_images_are_refused_before_a_run_starts(store):
    with pytest.raises(UserError, match=r"train split.*has 12 distinct images.*need 16"):
        tiny_job(store, changes={"train.queries": 15})
    with pytest.raises(UserError, match=r"Too few classes: the test split .* of \w+ has 5.*Lower"):
        run("demo", tiny(changes={"data.source": store.folder, "protocol.ways": 6, "name": "no"}))
    client, experiment = connect()
    assert not client.search_runs([experiment], "run_name = 'no'")
