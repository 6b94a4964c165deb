"""Time each command, whole, on a small input, a usual one, and one of ten times that size."""

import argparse
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

SIZES = {"small": (25, 24), "usual": (500, 120), "large": (5000, 120)}
"""Classes, and images of each."""
SIDE = 16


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


def commands(folder, name):
    classes, images = SIZES[name]
    source = write_archive(folder / "all.tar", classes, images)
    support = write_archive(folder / "support.tar", classes, 5)
    queries = write_archive(folder / "queries.tar", classes, 2)
    store, saved, runs = folder / "store", folder / "classifier", (name, f"{name}-again")
    training = [f"data.source={store}", "train.steps=100", "train.ways=10", "baselines=[]"]
    return {
        "prepare": ["prepare", source, store, "--size", SIDE],
        "run": ["run", *training, f"name={name}"],
        "evaluate": ["evaluate", name, "--data", store, f"name={runs[1]}"],
        "compare": ["compare", *runs],
        "episode": ["episode", name, 7],
        "sweep": [
            "sweep",
            "demo",
            *training[:1],
            "train.steps=20",
            "train.ways=10",
            "sweep.trials=2",
        ],
        "adapt": ["adapt", "--support", support, "--model", name, "--out", saved],
        "predict": ["predict", "--model", saved, queries],
        "export": ["export", saved, folder / "classifier.onnx"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=SIZES, help=", ".join(SIZES))
    parser.add_argument("--keep", type=Path, help="a folder for the inputs and the runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        home = options.keep or Path(temporary)
        os.environ["METASHOT_HOME"] = str(home)
        for name in options.sizes:
            (home / name).mkdir(parents=True)
            for command, arguments in commands(home / name, name).items():
                print(name, command, json.dumps(timed(*arguments)), flush=True)


if __name__ == "__main__":
    main()
