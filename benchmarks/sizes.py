"""Time each command, its Python function and the served model, on inputs of three sizes."""

import argparse
import base64
import io
import json
import multiprocessing
import os
import socket
import subprocess
import sys
import tarfile
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median

import numpy as np
import psutil
import requests
from PIL import Image

SIZES = {"small": (25, 24), "usual": (500, 120), "large": (5000, 120)}
"""Classes, and images of each."""
SIDE = 16
INTERFACES = ("command", "python")
TRAINING = ("train.steps=100", "train.ways=10", "baselines=[]")
SWEEPING = ("train.steps=20", "sweep.trials=2")


def write_archive(file, classes, images):
    """A coarse pattern for each class, plus noise."""
    random = np.random.default_rng(0)
    with tarfile.open(file, "w", format=tarfile.USTAR_FORMAT) as archive:
        for label in range(classes):
            coarse = np.random.default_rng(label).integers(160, size=(4, 4, 3), dtype=np.uint8)
            noise = random.integers(96, size=(images, SIDE, SIDE, 3), dtype=np.uint8)
            for number, pixels in enumerate(coarse.repeat(4, 0).repeat(4, 1) + noise):
                Image.fromarray(pixels).save(content := io.BytesIO(), "BMP")
                member = tarfile.TarInfo(f"class {label}/{number}.bmp")
                member.size = content.tell()
                archive.addfile(member, io.BytesIO(content.getvalue()))
                archive.members.clear()
    return file


def timed(*arguments):
    """The command's seconds, and the peak MiB of its own process."""
    line = [Path(sys.executable).with_name("metashot"), *map(str, arguments)]
    began = time.perf_counter()
    with tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            errors.seek(0)
            sys.exit(errors.read().decode())
    return round(time.perf_counter() - began, 1), usage.ru_maxrss // 1024


def commands(folder, name, source, support, queries):
    store, saved, again = folder / "store", folder / "classifier", f"{name}-again"
    training = [f"data.source={store}", *TRAINING]
    return {
        "prepare": ["prepare", source, store, "--size", SIDE],
        "run": ["run", *training, f"name={name}"],
        "evaluate": ["evaluate", name, "--data", store, f"name={again}"],
        "compare": ["compare", name, again],
        "episode": ["episode", name, 7],
        "sweep": ["sweep", "demo", *training, *SWEEPING],
        "adapt": ["adapt", "--support", support, "--model", name, "--out", saved],
        "predict": ["predict", "--model", saved, queries],
        "export": ["export", saved, folder / "classifier.onnx"],
        "register": ["export", saved, "--register", name],
    }


def functions(folder, name, source, support, queries):
    """The same jobs. Their modules are imported here, and not within the timings."""
    from metashot.data_prep.prepare import prepare
    from metashot.pipelines.compare import compare
    from metashot.pipelines.deploy.classifier import Classifier
    from metashot.pipelines.deploy.commands import adapt
    from metashot.pipelines.deploy.onnx_file import export_onnx
    from metashot.pipelines.deploy.serving import register
    from metashot.pipelines.evaluate import evaluate
    from metashot.pipelines.run import run
    from metashot.pipelines.saved import episode
    from metashot.tuning.sweep import sweep

    store, saved, again = folder / "store", folder / "classifier", f"{name}-again"
    training = [f"data.source={store}", *TRAINING]
    return {
        "prepare": lambda: prepare(source, store, SIDE),
        "run": lambda: run("demo", [*training, f"name={name}"]),
        "evaluate": lambda: evaluate(name, store, {"name": again}),
        "compare": lambda: compare([name, again]),
        "episode": lambda: episode(name, 7),
        "sweep": lambda: sweep("demo", [*training, *SWEEPING]),
        "adapt": lambda: adapt(support, saved, name),
        "predict": lambda: sum(1 for _ in Classifier.load(saved).stream(queries)),
        "export": lambda: export_onnx(saved, folder / "classifier.onnx"),
        "register": lambda: register(saved, name),
    }


def seconds_of(work, *arguments):
    began = time.perf_counter()
    work(*arguments)
    return round(time.perf_counter() - began, 3)


@contextmanager
def served(name):
    """A function that sends images to `mlflow models serve`."""
    from metashot.pipelines.mlflow_store import tracking_uri

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    line = f"mlflow models serve -m models:/{name}/1 --env-manager local -p {port}"
    environment = os.environ | {"MLFLOW_TRACKING_URI": tracking_uri()}
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), environment["PATH"]])
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    server = psutil.Popen(line.split(), env=environment, **quiet)

    def ask(images):
        rows = {"dataframe_records": [{"image": base64.b64encode(i).decode()} for i in images]}
        requests.post(f"http://127.0.0.1:{port}/invocations", json=rows).raise_for_status()

    try:
        while server.poll() is None:
            with suppress(requests.ConnectionError):
                requests.get(f"http://127.0.0.1:{port}/ping")
                break
            time.sleep(0.5)
        yield ask
    finally:
        for process in (*server.children(recursive=True), server):
            process.kill()


def measure(folder, size, interfaces):
    classes, images = SIZES[size]
    counts = {"all": images, "support": 5, "queries": 2}
    folder.mkdir(parents=True)
    inputs = [write_archive(folder / f"{k}.tar", classes, count) for k, count in counts.items()]
    for interface in interfaces:
        name, by_command = f"{size}-{interface}", interface == "command"
        jobs = (commands if by_command else functions)(folder / interface, name, *inputs)
        for job, work in jobs.items():
            yield f"{interface} {job}", timed(*work) if by_command else seconds_of(work)
    with tarfile.open(inputs[2]) as archive:
        image = archive.extractfile(archive.next()).read()
    with served(name) as ask:
        for count in (1, 100):
            yield f"served {count}", median(seconds_of(ask, [image] * count) for _ in range(5))


def report(folder, size, interfaces):
    for job, figures in measure(folder, size, interfaces):
        print(size, job, json.dumps(figures), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=SIZES, help=", ".join(SIZES))
    parser.add_argument("--through", nargs="+", default=INTERFACES, choices=INTERFACES)
    parser.add_argument("--keep", type=Path, help="a folder for the inputs and the runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        home = options.keep or Path(temporary)
        os.environ["METASHOT_HOME"] = str(home)
        for size in options.sizes:
            # A command inherits its parent's peak memory, which the Python jobs raise. So
            # each size has a process of its own, and its commands sort first.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                fresh.submit(report, home / size, size, sorted(options.through)).result()


if __name__ == "__main__":
    main()
