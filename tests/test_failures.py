"""Runs that are killed, interrupted or starved."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import ray
import torch
from safetensors.torch import load_file

from helpers import (
    METASHOT,
    arguments,
    command,
    cores_are_free,
    curve_steps,
    marks,
    read_until,
    tiny,
    tiny_job,
)
from metashot.data_prep.errors import UserError
from metashot.pipelines.checkpoints import load_checkpoint
from metashot.pipelines.group import Group
from metashot.pipelines.mlflow_store import connect
from metashot.pipelines.run import run
from metashot.pipelines.run_folder import Record, run_folder


def recorded(name):
    client, experiment = connect()
    (only,) = client.search_runs([experiment], f"run_name = '{name}'")
    return only


def test_a_run_survives_a_killed_worker_ctrl_c_and_a_killed_driver(
    store, tmp_path, cluster, monkeypatch
):
    changes = {"train.steps": 120, "train.validate_every": 10, "train.augment.crop": 1}
    settings = tiny("maml", changes | {"name": "survivor", "data.source": store.folder})
    monkeypatch.setenv("RAY_ADDRESS", cluster)

    def start(workers):
        line = [METASHOT, "run", *arguments(settings), f"train.workers={workers}"]
        return subprocess.Popen(line, stderr=subprocess.PIPE, text=True)

    with start(workers=2) as process:
        read_until(process, "train 20/")
        ours = psutil.Process().children(recursive=True)
        next(p for p in ours if p.name().startswith("ray::RayTrainWo")).kill()
        read_until(process, "A worker was lost")
        read_until(process, "train 50/")
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate(timeout=60)[1]
    assert (process.returncode, recorded("survivor").info.status) == (130, "KILLED")
    assert cores_are_free()

    with start(workers=2) as process:
        read_until(process, "Resuming")
        with pytest.raises(UserError, match="is running now"):
            run("demo", settings)
        read_until(process, "train 80/")
        process.kill()
    assert cores_are_free()

    result = run("demo", settings | {"train.workers": 1})
    undisturbed = tiny_job(store, "maml", changes).execute(tmp_path, Group())
    assert result.accuracy == marks(undisturbed).accuracy
    for file in ("checkpoints/train-last.safetensors", "model/weights.safetensors"):
        ours, theirs = load_file(run_folder("survivor") / file), load_file(tmp_path / file)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert recorded("survivor").info.status == "FINISHED"
    client = connect()[0]
    assert curve_steps(client, result.run_id, "train/loss") == list(range(1, 121))
    assert curve_steps(client, result.run_id, "train/val_accuracy") == list(range(10, 121, 10))


POISONED = """
import torch
from metashot.methods.metric.protonet import ProtoNet

class Poisoned(ProtoNet):
    calls = 0

    def loss(self, episodes):
        outcome, self.calls = super().loss(episodes), self.calls + 1
        poisoned = torch.distributed.get_rank() == 1 and self.calls == 5
        return outcome._replace(loss=outcome.loss * (torch.nan if poisoned else 1))
"""


def test_a_nan_on_one_rank_stops_all_before_the_update(store, tmp_path, cluster, monkeypatch):
    (tmp_path / "mine.py").write_text(POISONED)
    changes = {"data.source": store.folder, "method.name": "mine:Poisoned", "train.workers": 2}
    settings = arguments(tiny(changes=changes | {"name": "poisoned"}))
    done = command("run", *settings, cwd=tmp_path, RAY_ADDRESS=cluster)
    assert done.returncode == 2
    assert "before step 3 of train" in done.stderr
    assert "Traceback" not in done.stderr
    assert recorded("poisoned").info.status == "FAILED"
    last = run_folder("poisoned") / "checkpoints/train-last.safetensors"
    assert load_checkpoint(last, tiny_job(store).card.build()).step == 2
    assert all(tensor.isfinite().all() for tensor in load_file(last).values())
    (tmp_path / "mine.py").write_text(POISONED.replace("torch.nan", "1"))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    with pytest.raises(UserError, match="the plug-ins' fingerprint was"):
        run("demo", settings)
    del sys.modules["mine"]
    assert cores_are_free()


def test_workers_that_keep_dying_end_the_run_in_an_error(store, cluster, monkeypatch):
    def die(*_):
        raise ray.exceptions.RayActorError

    monkeypatch.setattr("metashot.pipelines.launch._fit", die)
    with pytest.raises(UserError, match="lost 3 times without progress"):
        run("demo", tiny(changes={"data.source": store.folder, "name": "dying"}))
    assert recorded("dying").info.status == "FAILED"


def die_in_the_second_checkpoint(store, folder):
    def arm(event):
        if event.done == 3:
            os.fsync = lambda file: (os.ftruncate(file, 100), os.kill(os.getpid(), signal.SIGKILL))

    from metashot.data_prep.store import Store

    torch.set_num_threads(1)
    tiny_job(Store(store)).execute(folder, Group(), arm)


def test_a_kill_during_a_checkpoint_write_keeps_the_one_before(store, tmp_path):
    arguments = (store.folder, tmp_path / "cut")
    process = multiprocessing.get_context("spawn").Process(
        target=die_in_the_second_checkpoint, args=arguments
    )
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    job, last = tiny_job(store), tmp_path / "cut/checkpoints/train-last.safetensors"
    assert load_checkpoint(last, job.card.build()).step == 2
    assert marks(job.execute(tmp_path / "cut", Group())) == marks(job.execute(tmp_path, Group()))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="no /dev/full")
def test_a_full_disk_is_named_and_keeps_the_checkpoint_before(store, tmp_path):
    def fill(event):
        if event.done == 3:
            (tmp_path / "checkpoints/.train-last.safetensors.partial").symlink_to("/dev/full")

    job = tiny_job(store)
    with pytest.raises(UserError, match=r"train-last.*No space left"):
        job.execute(tmp_path, Group(), fill)
    last = tmp_path / "checkpoints/train-last.safetensors"
    assert load_checkpoint(last, job.card.build()).step == 2


def test_a_damaged_record_or_checkpoint_is_named(store, tmp_path):
    (tmp_path / "run.json").write_text("{}")
    with pytest.raises(UserError, match=r"The run .* cannot be read"):
        Record.read(tmp_path)
    with pytest.raises(UserError, match=r"The checkpoint .* cannot be read"):
        load_checkpoint(tmp_path / "run.json", tiny_job(store).card.build())


@pytest.mark.parametrize("name", ["..", "../up", "a/b", "é" * 200])
def test_any_name_stays_inside_the_runs_folder(home, name):
    folder = run_folder(name)
    assert folder.resolve().parent == home / "runs"
    assert len(json.dumps(folder.name)) < 255
    assert folder != run_folder(name + "_")
