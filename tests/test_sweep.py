"""Whole sweeps on Ray Tune, recorded in MLflow."""

import json
import re
import socket
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import ray
import torch
from ray.tune.execution.tune_controller import TuneController
from safetensors.torch import load_file

from helpers import (
    METASHOT,
    arguments,
    command,
    cores_are_free,
    curve_steps,
    eventually,
    marks,
    patterns,
    read_until,
    tiny,
    write_store,
)
from metashot.data_prep.errors import UserError
from metashot.pipelines.group import Group
from metashot.pipelines.job import Job
from metashot.pipelines.mlflow_store import connect
from metashot.pipelines.recipe_files import load_recipe
from metashot.pipelines.run_folder import run_folder
from metashot.tuning.conductor import Conductor
from metashot.tuning.ledger import Ledger
from metashot.tuning.sweep import sweep

pytestmark = pytest.mark.usefixtures("cluster")

# It notes each update in a file, and misbehaves as it is told to.
WITNESS = """
import os, time, torch
from metashot.methods.metric.protonet import ProtoNet, ProtoNetSettings

class Settings(ProtoNetSettings):
    mood: str = "good"

class Witness(ProtoNet):
    Settings = Settings

    def predict(self, state, query):
        logits = super().predict(state, query)
        return -logits if self.settings.mood.startswith("bad") and not self.training else logits

    def loss(self, episodes):
        mood, outcome = self.settings.mood, super().loss(episodes)
        with open(os.path.join(os.path.dirname(__file__), "tasks.log"), "a") as log:
            print(mood, os.getpid(), file=log)
        if mood == "dies":
            os._exit(1)
        if mood == "raises":
            raise KeyError("a bug")
        time.sleep(0.1 if mood.endswith("slow") else 0)
        return outcome._replace(loss=outcome.loss * (torch.nan if mood == "diverges" else 1))
"""


@pytest.fixture
def witness(tmp_path, store):
    (tmp_path / "witness.py").write_text(WITNESS)
    changes = {"data.source": store.folder, "method.name": "witness:Witness"}
    return tiny(changes=changes | {"train.steps": 18, "train.meta_batch": 2})


@pytest.fixture
def winner_here(monkeypatch):
    """Test the winner in this process, which spares a start of Ray Train."""

    def here(given, layout, tracker):
        return given.carry_out(given.open(), Group(), tracker.report)

    monkeypatch.setattr("metashot.pipelines.launch.launch", here)


def tasks_by(column, folder):
    return Counter(line.split()[column] for line in (folder / "tasks.log").read_text().splitlines())


def children(parent):
    client, experiment = connect()
    found = client.search_runs([experiment], f"tags.`mlflow.parentRunId` = '{parent}'")
    assert len({run.data.tags["trial"] for run in found}) == len(found)
    return {int(run.data.tags["trial"]): run for run in found}


def test_a_sweep_outlives_its_trials_and_records_them_in_a_new_database(
    witness, store, cluster, tmp_path, monkeypatch
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/new.db")
    moods = ["good", "fine", "bad1", "bad2", "bad3", "diverges", "raises", "dies"]
    settings = witness | {"sweep.space.method.mood": moods, "pretrain.steps": 3}
    settings |= {"pretrain.images": 8, "pretrain.val_episodes": 4, "sweep.seeds": 2}
    done = command(
        "sweep", "demo", *arguments(settings), "--json", RAY_ADDRESS=cluster, cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
    result = json.loads(done.stdout)
    best, trials = result["best"], {t["settings"]["method.mood"]: t for t in result["trials"]}
    assert sorted(trials) == sorted(moods)
    assert best["settings"]["method.mood"] in ("good", "fine")
    causes = {"diverges": "not finite", "raises": "a bug", "dies": "died 3 times"}
    for mood, cause in causes.items():
        assert trials[mood]["status"] == "failed" and cause in trials[mood]["error"]

    # A stopped trial computes nothing past its rung, and the winner's test repeats no training.
    tasks, stopped = tasks_by(0, tmp_path), [t for t in trials.values() if "early" in t["status"]]
    assert stopped
    assert all(tasks[t["settings"]["method.mood"]] == t["tasks"] < 36 for t in stopped)
    assert tasks["good"] + tasks["fine"] == 3 * 36  # Both, and the second seed.
    assert len(tasks_by(1, tmp_path)) < 10  # Three died, and two trained the second seed.
    pretrained = {
        (run_folder(f"{result['name']}-trial-{n}") / "checkpoints/pretrain-last.safetensors")
        for n in range(8)
    }
    assert len({file.read_bytes() for file in pretrained}) == 1  # They hold their own timings.

    client, runs = connect()[0], children(result["run_id"])
    statuses = {"finished": "FINISHED", "stopped early": "KILLED", "failed": "FAILED"}
    assert len(runs) == 8
    for trial in trials.values():
        run = runs[trial["number"]]
        assert run.info.status == statuses[trial["status"]]
        assert run.data.tags["outcome"] == trial["status"]
        assert run.data.params["method.mood"] == trial["settings"]["method.mood"]
        assert ("test/accuracy" in run.data.metrics) == (run.info.run_id == best["run_id"])
    assert curve_steps(client, best["run_id"], "train/loss") == list(range(1, 19))
    assert curve_steps(client, best["run_id"], "trial_accuracy") == [4, 12, 36]
    parent = client.get_run(result["run_id"])
    assert parent.info.status == "FINISHED"
    assert parent.data.metrics["test/mean_accuracy"] == sum(best["seed_accuracies"]) / 2
    assert parent.data.metrics["best_so_far"] == best["val_accuracy"]
    assert {"ranking.csv", "importances.png", "parallel_coordinates.png", "best_so_far.png"} < {
        file.path for file in client.list_artifacts(result["run_id"])
    }

    monkeypatch.syspath_prepend(tmp_path)
    again = Job(load_recipe(best["recipe"]), store, store.manifest.split).execute(tmp_path, Group())
    assert marks(again).accuracy == best["accuracy"] == best["seed_accuracies"][0]
    ours, theirs = (
        load_file(Path(at, "weights.safetensors")) for at in (best["model"], tmp_path / "model")
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_a_killed_sweep_resumes_where_each_trial_was(witness, cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", cluster)
    moods = ["good", "slow", "bad"]
    settings = witness | {"name": "killed", "sweep.space.method.mood": {"grid": moods}}
    settings |= {"seed": 1, "train.steps": 36, "sweep.rungs": 2, "sweep.concurrent": 1}
    line, folder = ["sweep", "demo", *arguments(settings), "--json"], run_folder("killed", "sweep")

    with subprocess.Popen(
        [METASHOT, *line], stderr=subprocess.PIPE, text=True, cwd=tmp_path
    ) as killed:
        read_until(killed, "Trial 0 finished")
        assert eventually(lambda: any(t.validations for t in Ledger.read(folder).trials[1:]))
        killed.kill()
    assert cores_are_free()
    ledger = Ledger.read(folder)
    assert [t.settings["method.mood"] for t in ledger.trials] == moods[:2]
    ledger.trials[1].run_id = None  # As if the kill had come just after MLflow made the run.
    ledger.write(folder)
    before = tasks_by(0, tmp_path)
    assert before["good"] == 72 > before["slow"] >= 24

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "witness", raising=False)
    with pytest.raises(UserError, match=r"sweep\.rungs was 2"):
        sweep("demo", settings | {"sweep.rungs": 3})
    result = json.loads(command(*line, cwd=tmp_path).stdout)
    # The last is stopped for scores from before the kill.
    assert tasks_by(0, tmp_path) - before == {"slow": 48, "bad": 24}
    client, experiment = connect()
    assert len(client.search_runs([experiment], "run_name LIKE 'killed%'")) == 4
    runs = children(result["run_id"])
    assert [runs[n].info.status for n in range(3)] == ["FINISHED", "FINISHED", "KILLED"]
    assert curve_steps(client, runs[1].info.run_id, "train/loss") == list(range(1, 37))


def test_six_multi_worker_trials_take_turns_and_leave_every_core_free(store, winner_here):
    # Only the recipe's own rate, which goes first, moves the weights.
    changes = {"data.source": store.folder, "train.workers": int(ray.cluster_resources()["CPU"])}
    changes |= {"train.steps": 90, "train.val_episodes": 30, "backbone.width": 4, "train.lr": 0.02}
    rates = [0.02, *(n * 1e-9 for n in range(1, 6))]
    result = sweep("demo", tiny(changes=changes | {"sweep.space.train.lr": rates}))
    statuses = Counter(trial.status for trial in result.trials)
    assert statuses["stopped early"] >= 3 and statuses["finished"] + statuses["stopped early"] == 6
    assert len(children(result.run_id)) == 6
    assert cores_are_free()
    assert {group["state"] for group in ray.util.placement_group_table().values()} == {"REMOVED"}


def test_the_time_may_end_while_workers_start_and_their_room_is_freed(
    store, monkeypatch, winner_here
):
    def second_trial_is_starting(conductor):
        return len(conductor.ledger.trials) == 2 and ray.available_resources().get("CPU", 0) == 0

    monkeypatch.setattr(Conductor, "out_of_time", property(second_trial_is_starting))
    changes = {"data.source": store.folder, "train.workers": int(ray.cluster_resources()["CPU"])}
    result = sweep("demo", tiny(changes=changes))
    assert [trial.status for trial in result.trials] == ["finished", "interrupted"]
    assert cores_are_free()


def test_a_last_trial_whose_actor_dies_as_it_is_handed_over_starts_again(
    store, monkeypatch, winner_here
):
    hand_over, held, done = TuneController._schedule_trial_reset, [], []

    def hold_the_first(controller, trial, *arguments, **options):
        if held:
            return hand_over(controller, trial, *arguments, **options)
        controller._resetting_trials.add(trial)
        return held.append(trial)

    def lose_it_once_tune_has_asked_for_more(controller):
        ask(controller)
        if held and not done and not controller._running_trials:
            done.append(controller._update_trial_queue())
            controller._trial_task_failure(held[0], ray.exceptions.RayActorError())

    ask = TuneController._maybe_update_trial_queue
    monkeypatch.setattr(TuneController, "_schedule_trial_reset", hold_the_first)
    monkeypatch.setattr(
        TuneController, "_maybe_update_trial_queue", lose_it_once_tune_has_asked_for_more
    )
    changes = {"data.source": store.folder, "sweep.trials": 3, "sweep.concurrent": 2}
    result = sweep("demo", tiny(changes=changes))
    assert done
    assert [trial.ended for trial in result.trials] == [True] * 3


def test_a_node_that_cannot_see_the_store_ends_the_sweep_and_fails_no_trial(tmp_path):
    source = write_store(tmp_path / "store", patterns(25, 12)).folder
    settings = tiny(changes={"data.source": source, "name": "blind", "sweep.trials": 2})

    def hide(event):
        if event.note.startswith("If this sweep stops"):
            source.rename(tmp_path / "hidden")

    node, path = map(re.escape, (socket.gethostname(), str(source)))
    with pytest.raises(UserError, match=f"On node {node} .*the store {path} is not there"):
        sweep("demo", settings, hide)
    assert not any(trial.ended for trial in Ledger.read(run_folder("blind", "sweep")).trials)


def test_training_free_settings_share_one_feature_store(store, tmp_path, monkeypatch):
    monkeypatch.setenv("METASHOT_HOME", str(tmp_path))
    changes = {"data.source": store.folder, "train.steps": 0, "pretrain.steps": 0}
    changes |= {"sweep.space": {"method.normalize": [True, False], "method.scale": [1, 2]}}
    result = sweep("demo", tiny(changes=changes))
    assert [trial.status for trial in result.trials] == ["finished"] * 4
    assert len(list((tmp_path / "features").glob("[!.]*"))) == 1


def test_the_time_ends_a_sweep_and_failing_everywhere_is_an_error(store, winner_here):
    changes = {"data.source": store.folder, "train.steps": 27, "sweep.minutes": 0.15}
    result = sweep("demo", tiny(changes=changes))
    assert 9 < result.seconds < 20
    assert len(result.trials) > 1
    assert "RUNNING" not in {run.info.status for run in children(result.run_id).values()}
    assert cores_are_free()

    ways = {"data.source": store.folder, "sweep.space.train.ways": [90, 91]}
    with pytest.raises(UserError, match=r"Every trial failed.*Too few classes"):
        sweep("demo", tiny(changes=ways))
