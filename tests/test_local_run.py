"""Two runs at once from an installed wheel, each on a private cluster of its own."""

import ipaddress
import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from importlib.metadata import distributions, version
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from packaging.requirements import Requirement

from helpers import ROOT, arguments, eventually, tiny


@pytest.fixture(scope="module")
def private_clusters(tmp_path_factory, store):
    folder = tmp_path_factory.mktemp("wheel")
    source = shutil.copytree(ROOT, folder / "source", ignore=shutil.ignore_patterns(".*", "build"))
    site, pip = folder / "site", [sys.executable, "-m", "pip", "install", "--quiet", "--no-index"]
    subprocess.run(
        [*pip, "--no-deps", "--no-build-isolation", "--target", site, source], check=True
    )
    shutil.rmtree(source)
    (installed,) = distributions(path=[str(site)])
    assert "Tag: py3-none-any" in installed.read_text("WHEEL")
    needed = {each.name: each.specifier for each in map(Requirement, installed.requires)}
    assert all(version(name) in needed[name] for name in ("torch", "torchvision"))
    (folder / "tasks.py").write_text("raise ImportError('a user module of the same name')")

    # The product must keep quiet by itself, so the variables that would silence it are removed.
    silencers = ("MLFLOW_", "RAY_", "AWS_", "PYTEST_")
    environment = {k: v for k, v in os.environ.items() if not k.startswith(silencers)}
    environment |= {"PYTHONPATH": str(site), "METASHOT_HOME": str(folder / "home")}
    options = {"cwd": folder, "env": environment, "stdout": subprocess.PIPE}
    where = [sys.executable, "-c", "import metashot.tasks as module; print(module.__file__)"]
    assert subprocess.run(where, **options).stdout.decode().startswith(str(site))

    run = [sys.executable, site / "bin/metashot", "run", "--json"]
    trace = ["strace", "-f", "--seccomp-bpf", "-qq", "-o", folder / "trace", "-e", "connect,sendto"]
    small = tiny(changes={"data.source": store.folder})
    commands = [
        [*(trace if shutil.which("strace") else []), *run, "train.steps=150", "train.warmup=0.1"],
        [*run, *arguments(small)],
    ]
    started = [psutil.Popen(command, **options) for command in commands]
    processes, listening = set(), set()
    deadline = time.monotonic() + 450
    while any(process.poll() is None for process in started):
        if time.monotonic() > deadline:
            # strace waits for every process that it traces, so one that is left shows here.
            left = [process for process in {*processes, *started} if process.is_running()]
            names = [process.name() for process in left]
            for process in left:
                process.kill()
            pytest.fail(f"still running: {names}")
        with suppress(psutil.Error):
            for process in started:
                processes.update(process.children(recursive=True) if process.poll() is None else [])
        ids = {process.pid for process in processes}
        sockets = psutil.net_connections("tcp")
        listening |= {s.laddr.ip for s in sockets if s.pid in ids and s.status == "LISTEN"}
        psutil.wait_procs(started, timeout=0.5)
    demo, small = (json.load(process.stdout) for process in started)
    return SimpleNamespace(
        demo=demo, small=small, processes=processes, listening=listening, trace=folder / "trace"
    )


def beyond_loopback(addresses):
    return {a for a in addresses if not ipaddress.ip_address(a.removeprefix("::ffff:")).is_loopback}


def test_the_demo_learns_beside_another_run(private_clusters):
    assert (
        private_clusters.demo["accuracy"]
        > private_clusters.demo["baselines"]["untrained"]["accuracy"] + 0.05
    )
    card = json.loads(Path(private_clusters.demo["model"], "model.json").read_text())
    assert card["preprocessing"]["size"] == 28
    assert private_clusters.small["run_id"] != private_clusters.demo["run_id"]


def test_nothing_listens_beyond_loopback(private_clusters):
    assert private_clusters.listening
    assert not beyond_loopback(private_clusters.listening)


@pytest.mark.skipif(not shutil.which("strace"), reason="strace is not on PATH")
def test_nothing_connects_beyond_loopback_or_looks_up_a_name(private_clusters):
    trace = private_clusters.trace.read_text()
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', trace))
    assert addresses
    assert not beyond_loopback(addresses)
    assert "htons(53)" not in trace


def test_no_process_is_left(private_clusters):
    def alive():
        with suppress(psutil.NoSuchProcess):
            return [
                p for p in private_clusters.processes if p.is_running() and p.status() != "zombie"
            ]
        return True

    assert len(private_clusters.processes) > 8
    assert eventually(lambda: not alive(), 10), alive()
