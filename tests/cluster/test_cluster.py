"""A laptop submits to a head and two worker nodes that share only an S3 and an MLflow server."""

import json
import os
import secrets
import shlex
import subprocess
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import boto3
import psutil
import pytest
import requests
import torch
from botocore.config import Config
from network import BIN, LAPTOP, Host, make_bridge
from ray.job_submission import JobSubmissionClient
from safetensors.torch import load

from helpers import (
    METASHOT,
    arguments,
    command,
    curve_steps,
    eventually,
    patterns,
    tiny,
    write_store,
)
from metashot.data_prep.files import home, place
from metashot.data_prep.opening import open_source
from metashot.pipelines.group import Group
from metashot.pipelines.job import Job
from metashot.pipelines.mlflow_store import connect
from metashot.pipelines.recipe_files import load_recipe
from metashot.pipelines.run_folder import run_folder

HEAD = "10.77.0.10"
DASHBOARD = f"http://{HEAD}:8265"
SECRETS = {"AWS_SECRET_ACCESS_KEY": secrets.token_hex(16), "RAY_AUTH_TOKEN": secrets.token_hex(32)}
CREDENTIALS = SECRETS | {"AWS_ACCESS_KEY_ID": "metashot", "RAY_AUTH_MODE": "token"}
SETTINGS = {
    "AWS_ENDPOINT_URL": f"http://{LAPTOP}:8333",
    "MLFLOW_TRACKING_URI": f"http://{LAPTOP}:5000",
    "METASHOT_HOME": "s3://lab/home",
}


def answers(url):
    try:
        return requests.get(url, timeout=2).status_code < 500
    except requests.RequestException:
        return False


class Servers:
    def __init__(self, folder):
        self._commands = [
            f"weed server -dir={folder} -ip={LAPTOP} -s3 -master.volumeSizeLimitMB=64 "
            "-volume.max=100 -master.telemetry=false -master.electionTimeout=1s",
            f"{BIN}/mlflow server --host {LAPTOP} --workers 1 "
            f"--backend-store-uri sqlite:///{folder}/mlflow.db --artifacts-destination s3://lab/mlflow",
        ]
        self._folder = folder

    def start(self):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "cwd": self._folder}
        environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        self._running = [psutil.Popen(c.split(), env=environment, **quiet) for c in self._commands]

    def kill(self):
        for server in self._running:
            for process in (*server.children(recursive=True), server):
                process.kill()
            server.wait()


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    make_bridge()
    disk = tmp_path_factory.getbasetemp()  # Each host hides the laptop's files with its own.
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (
            CREDENTIALS | SETTINGS | {"METASHOT_LOCAL": str(disk / "local")}
        ).items():
            patch.setenv(name, value)
        (servers := Servers(tmp_path_factory.mktemp("servers"))).start()

        # Ray would take most of a minute to give a silent node up.
        on_nodes = CREDENTIALS | {
            "RAY_health_check_period_ms": "1000",
            "RAY_health_check_timeout_ms": "3000",
            "RAY_health_check_failure_threshold": "3",
            "RAY_USAGE_STATS_ENABLED": "0",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        start = "ray start --block --object-store-memory 100000000"
        head = f"{start} --head --num-cpus 0 --dashboard-host {HEAD}"

        def worker(number):
            joining = f"{start} --num-cpus 1 --address {HEAD}:6379"
            return Host(f"worker{number}", 10 + number, disk, on_nodes, joining)

        hosts = [Host("head", 10, disk, on_nodes, head)]
        assert eventually(lambda: answers(f"{DASHBOARD}/api/version"))
        hosts += [worker(1), worker(2)]
        assert eventually(lambda: all(map(answers, list(SETTINGS.values())[:2])))
        boto3.client("s3", config=Config(retries={"max_attempts": 9})).create_bucket(Bucket="lab")
        write_store(place("s3://lab/patterns"), patterns(25, 12))
        assert eventually(lambda: len(alive_nodes()) == 3)
        yield SimpleNamespace(hosts=hosts, worker=worker, servers=servers)
        servers.kill()
        for host in hosts:
            host.kill()


def dashboard(path):
    token = {"Authorization": f"Bearer {SECRETS['RAY_AUTH_TOKEN']}"}
    return requests.get(DASHBOARD + path, headers=token)


def alive_nodes():
    nodes = dashboard("/api/v0/nodes").json()["data"]["result"]["result"]
    return [node for node in nodes if node["state"] == "ALIVE"]


def submit(*args, **options):
    return command("submit", *args, "--address", DASHBOARD, "--json", **options)


class Following:
    def __init__(self, *args, cwd=None, address=DASHBOARD):
        line = [METASHOT, "submit", *args, "--address", address, "--json"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self._process = subprocess.Popen(line, text=True, cwd=cwd, **pipes)
        deadline = threading.Timer(500, self._process.kill)
        deadline.daemon = True
        deadline.start()

    def until(self, start):
        for line in self._process.stderr:
            print(time.strftime("%X"), line, end="")
            if line.startswith(start):
                return
        pytest.fail(f"no line starts with {start}")

    def result(self):
        output, log = self._process.communicate()
        assert self._process.returncode == 0, log
        return json.loads(output)


def test_omniglot_maml_outlives_a_node_and_ends_with_undisturbed_weights(lab, tmp_path):
    data = {"data.source": "s3://lab/patterns", "data.split": None, "data.size": 16}
    data |= {"protocol.queries": 5}
    if real_data := os.environ.get("METASHOT_TEST_DATA"):
        place("s3://lab/omniglot.tar.gz").upload(Path(real_data, "omniglot.tar.gz"))
        data = {"data.source": "s3://lab/omniglot.tar.gz"}
    settings = data | {
        "name": "outlives",
        "pretrain.steps": 0,
        "train.steps": 40,
        "train.meta_batch": 4,
        "train.workers": 2,
        "train.validate_every": 10,
        "train.val_episodes": 10,
        "protocol.episodes": 20,
    }
    detached = json.loads(submit("run", "omniglot-maml", *arguments(settings), "--detach").stdout)
    assert detached["exit_status"] is None
    log = Following("logs", detached["job_id"])
    log.until("train 10/")
    lab.hosts.pop(1).kill()
    log.until("A worker was lost")
    log.until("Waiting for room for 2 x (1 CPU)")
    lab.hosts.append(lab.worker(3))

    recipe = load_recipe("omniglot-maml", settings)
    Job(recipe, *open_source(recipe.data.source, recipe.data.size, recipe.data.split)).execute(
        tmp_path, Group()
    )
    result = log.result()
    for file in ("checkpoints/train-last.safetensors", "model/weights.safetensors"):
        ours, theirs = (load((at / file).read_bytes()) for at in (run_folder("outlives"), tmp_path))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)

    client = connect()[0]
    assert client.get_run(result["run_id"]).info.status == "FINISHED"
    assert curve_steps(client, result["run_id"], "train/loss") == list(range(1, 41))
    assert [name for name in place("s3://lab/mlflow").files() if name.endswith("model.json")]


BACKBONE = """
from torch import nn

class Mine(nn.Sequential):
    def __init__(self, channels):
        super().__init__(nn.Conv2d(channels, 4, 4, 4), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten())
"""


def test_leo_on_a_plugin_backbone_trains_on_both_nodes_through_an_outage(lab, tmp_path):
    (tmp_path / "mine.py").write_text(BACKBONE)
    with (tmp_path / "images.tar").open("wb") as large:  # Ray would refuse it, were it sent.
        large.truncate(2**30)
    changes = {"data.source": "s3://lab/patterns", "backbone.name": "mine:Mine", "train.steps": 600}
    settings = tiny("leo", changes | {"train.validate_every": 100, "method.latents": 16})
    log = Following("run", *arguments(settings), cwd=tmp_path)
    log.until("train 100/")
    lab.servers.kill()
    log.until("MLflow does not take records")
    lab.servers.start()
    log.until("train 600/")  # So the outage fell within the training.
    result = log.result()

    client = connect()[0]
    recorded = client.get_run(result["run_id"])
    assert result["accuracy"] > 0.6
    assert (recorded.info.status, recorded.data.tags["layout.workers"]) == ("FINISHED", "2")
    steps = sorted({*range(3, 601, 3), *range(100, 601, 100)})
    assert curve_steps(client, result["run_id"], "train/loss") == steps


def test_a_sweep_runs_trials_on_both_nodes_and_outlives_one(lab):
    changes = {"data.source": "s3://lab/patterns", "train.steps": 90, "sweep.trials": 4}
    changes |= {"pretrain.steps": 0, "train.checkpoint_seconds": 1}
    log = Following("sweep", "demo", *arguments(tiny("maml", changes)))
    log.until("Trial ")
    lab.hosts.pop(1).kill()
    lab.hosts.append(lab.worker(4))
    result = log.result()
    assert len(result["trials"]) == 4
    assert {trial["status"] for trial in result["trials"]} <= {"finished", "stopped early"}
    assert result["best"]["accuracy"] > 0.6
    assert place(result["best"]["recipe"]).is_file()
    client, experiment = connect()
    runs = client.search_runs([experiment], f"tags.`mlflow.parentRunId` = '{result['run_id']}'")
    assert sorted(run.info.run_id for run in runs) == sorted(t["run_id"] for t in result["trials"])


def test_a_stopped_job_is_marked_killed(lab):
    endless = {"data.source": "s3://lab/patterns", "train.steps": 10**6, "name": "endless"}
    Following("run", *arguments(tiny(changes=endless))).until("train 4/")
    assert json.loads(submit("status", "endless").stdout)["status"] == "RUNNING"
    assert json.loads(submit("stop", "endless").stdout)["status"] == "STOPPED"
    client, experiment = connect()
    assert client.search_runs([experiment], "run_name = 'endless'")[0].info.status == "KILLED"


def test_a_run_folder_on_the_head_alone_is_refused_with_the_node_and_the_path(lab):
    settings = arguments(tiny(changes={"data.source": "s3://lab/patterns", "name": "apart"}))
    done = submit("run", *settings, METASHOT_HOME="", MLFLOW_TRACKING_URI="")
    assert done.returncode == 2
    assert "On node worker" in done.stderr
    assert ".metashot/runs/apart/run.json is not there" in done.stderr
    assert f"mlflow.db on node {HEAD} alone" in done.stderr
    assert "train 2/" not in done.stderr


def test_more_workers_than_the_cluster_has_are_refused(lab):
    settings = tiny(changes={"data.source": "s3://lab/patterns", "train.workers": 3})
    done = submit("run", *arguments(settings))
    assert done.returncode == 2
    assert "need 3 x (1 CPU), and the cluster has room for 2" in done.stderr


def test_the_token_is_needed_and_no_secret_is_recorded(lab):
    for wrong in ({"RAY_AUTH_TOKEN": "0" * 64}, {"RAY_AUTH_MODE": "disabled"}):
        refused = submit("status", **wrong)
        assert refused.returncode == 2
        assert "needs Ray's token" in refused.stderr
    jobs = [job["job_id"] for job in json.loads(submit("status").stdout)["jobs"]]
    assert jobs
    client, experiment = connect()
    records = [
        dashboard("/api/jobs/").text,
        *(dashboard(f"/api/jobs/{job}/logs").text for job in jobs),
        *(str(run.to_dictionary()) for run in client.search_runs([experiment])),
        *(
            (home() / name).read_bytes().decode()
            for name in home().files()
            if Path(name).suffix in (".json", ".yaml")
        ),
    ]
    assert not [secret for secret in SECRETS.values() if secret in "".join(records)]


def test_an_autoscaler_adds_the_node_that_a_run_waits_for(lab, tmp_path_factory):
    while lab.hosts:  # It comes last, because the idle nodes would take half of the processor.
        lab.hosts.pop().kill()
    kinds = {
        "head": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
        "small": {"resources": {"CPU": 1}, "node_config": {}, "min_workers": 0, "max_workers": 1},
    }
    provider = {"type": "fake_multinode", "use_node_id_as_ip": True, "disable_node_updaters": True}
    config = {
        "cluster_name": "growing",
        "cluster_synced_files": [],
        "provider": provider | {"disable_launch_config_check": True},
        "available_node_types": kinds,
        "head_node_type": "head",
        "max_workers": 1,
        "auth": {},
        "file_mounts": {},
        "idle_timeout_minutes": 5,
        "upscaling_speed": 1,
    }
    stages = ("initialization", "setup", "head_setup", "worker_setup", "worker_start_ray")
    config |= {f"{stage}_commands": [] for stage in stages}
    variables = {"RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
    start = (
        'bash -c \'echo "$CONFIG" > ray_bootstrap_config.yaml; exec "$@"\' - '
        "ray start --block --head --num-cpus 0 --dashboard-host 10.77.0.20 "
        "--min-worker-port 30000 --max-worker-port 30999 "  # The added node shares this host.
        "--autoscaling-config ~/ray_bootstrap_config.yaml"
    )
    variables |= CREDENTIALS | {"CONFIG": json.dumps(config), "RAY_enable_autoscaler_v2": "0"}
    disk, address = tmp_path_factory.getbasetemp(), "http://10.77.0.20:8265"
    lab.hosts.append(Host("growing", 20, disk, variables, start, installed=True))
    assert eventually(lambda: answers(f"{address}/api/version"))
    # No code is sent: this provider's nodes share a disk, and would unpack it over each other.
    settings = shlex.join(arguments(tiny(changes={"data.source": "s3://lab/patterns"})))
    job = JobSubmissionClient(address).submit_job(
        entrypoint=f"metashot run {settings}",
        runtime_env={"env_vars": SETTINGS},
        metadata={"metashot_run": "growing"},
    )
    log = Following("logs", job, address=address)
    log.until("Waiting for room for 1 x (1 CPU); 0 CPU")
    assert log.result()["status"] == "SUCCEEDED"
