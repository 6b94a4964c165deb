"""Small data sets and shortcuts that several test files use."""

import hashlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from PIL import Image

from metashot.data_prep.splits import default_split
from metashot.data_prep.store import (
    Manifest,
    Origin,
    Store,
    content_fingerprint,
    write_shard,
)
from metashot.methods.registry import METHODS
from metashot.pipelines.extras import Extras
from metashot.pipelines.job import Job
from metashot.pipelines.recipe_files import load_recipe

ROOT = Path(__file__).resolve().parents[1]
CPU = torch.device("cpu")
METASHOT = str(Path(sys.executable).with_name("metashot"))


def patterns(classes, images, size=16, channels=3, signal=0.6, seed=0):
    """uint8 [class, image, size, size, channel]: a coarse pattern for each class, plus noise."""
    random = np.random.default_rng(seed)
    coarse = random.random((classes, 1, 4, 4, channels)).repeat(size // 4, 2).repeat(size // 4, 3)
    noise = random.random((classes, images, size, size, channels))
    return (255 * (signal * coarse + (1 - signal) * noise)).astype(np.uint8)


def write_folders(folder, pixels):
    for label, images in enumerate(pixels):
        (folder / f"class{label:02}").mkdir(parents=True)
        for number, image in enumerate(images):
            Image.fromarray(image.squeeze()).save(folder / f"class{label:02}/{number:02}.png")
    return folder


def write_store(folder, pixels, shards=3, classes=None, groups=None):
    """A store made without Ray. `pixels` has one array [image, ...] for each class."""
    classes = classes or [f"class{label:02}" for label in range(len(pixels))]
    rows = np.concatenate(list(pixels))
    labels = np.repeat(np.arange(len(pixels)), [len(images) for images in pixels])
    paths = [f"{classes[label]}/{row}.png" for row, label in enumerate(labels)]
    digests = b"".join(hashlib.sha256(row.tobytes()).digest()[:16] for row in rows)
    hashes = np.frombuffer(digests, np.uint8).reshape(-1, 16)
    names = [
        write_shard(
            folder,
            n,
            rows[part],
            labels[part],
            [paths[row] for row in part],
            hashes[part],
            [] if groups is None else [groups[row] for row in part],
        )
        for n, part in enumerate(np.array_split(np.arange(len(rows)), shards))
    ]
    Manifest(
        kind="pixels",
        fingerprint=content_fingerprint(classes, labels, np.frombuffer(digests, "S16")),
        shape=rows.shape[1:],
        shards=names,
        classes=classes,
        split=default_split(classes, {}),
        origin=Origin(source="test", signature="", size=rows.shape[1], resize="none"),
    ).write(folder)
    return Store(folder)


TINY = {
    "backbone.width": 8,
    "train.steps": 4,
    "train.meta_batch": 4,
    "train.ways": None,
    "train.queries": None,
    "train.validate_every": 2,
    "train.val_episodes": 6,
    "protocol.ways": 3,
    "protocol.queries": 3,
    "protocol.episodes": 20,
    "baselines": [],
    "report": False,
}
TINY_METHODS = {
    "protonet": {"method.name": "protonet"},
    "maml": {"method.name": "maml", "method.inner_steps": 2},
    "fomaml": {"method.name": "fomaml", "method.inner_steps": 2},
    "leo": {
        "method.name": "leo",
        "method.latents": 4,
        "pretrain.steps": 3,
        "pretrain.images": 8,
        "pretrain.val_episodes": 4,
    },
}


_SMALL = {
    "deepemd": {"protocol.shots": 2, "method.structured_steps": 2},
    "imaml": {"method.inner_steps": 2, "method.solver_steps": 2},
    "lstm-learner": {"method.inner_steps": 2, "method.hidden": 3},
    "maml++": {"method.inner_steps": 2, "method.multi_step_until": 0.5},
    "mann": {"method.slots": 16, "method.hidden": 8},
    "memory-matching": {"method.key_width": 8, "method.hidden": 8},
    "relation": {"method.filters": 8},
    "reptile": {"method.inner_steps": 2, "method.test_inner_steps": 2},
    "semi-protonet": {"protocol.name": "semi-supervised", "protocol.unlabelled": 2},
}
_SEMANTIC = {"semantics.source": "attributes.csv"}
_SMALL |= {
    "aggregate": {"features.layers": [3]},
    "finetune": {"method.steps": 2},
    "pmf": {"method.steps": 2},
    "semantic-modulation": _SEMANTIC,
    "zero-shot-protonet": _SEMANTIC | {"method.width": 8},
}
SMALL_METHODS = [name for name, method in METHODS.items() if not method.needs_clip]
_PRETRAINED = {k: v for k, v in TINY_METHODS["leo"].items() if k.startswith("pretrain.")}


def tiny(method="protonet", changes=None):
    """Overrides that shrink the demo recipe to a fraction of a second."""
    own = TINY_METHODS.get(method) or {"method.name": method} | _SMALL.get(method, {})
    untrained = _PRETRAINED | {"train.steps": 0} if trains_nothing(METHODS[method]) else {}
    return TINY | own | (changes or {}) | untrained


def trains_nothing(method):
    return not method.differentiable or method is METHODS["simpleshot"]


def job_of(recipe, store):
    """With made-up semantics, if it reads any."""
    classes = store.manifest.classes if recipe.semantics_user else []
    vectors = np.random.default_rng(0).random((len(classes), 4), np.float32)
    return Job(
        recipe, store, store.manifest.split, Extras(dict(zip(classes, vectors, strict=True)))
    )


def needs_weights(repository, file):
    cached = isinstance(try_to_load_from_cache(repository, file), str)
    return pytest.mark.skipif(not cached, reason=f"{repository} is not downloaded")


def tiny_job(store, method="protonet", changes=None):
    return job_of(load_recipe("demo", tiny(method, changes)), store)


def marks(findings):
    """The first score, without the time that it took."""
    return findings.marks.scores[0].model_copy(update={"test_seconds": 0})


def arguments(overrides):
    return [
        f"{k}={v if isinstance(v, str | Path) else json.dumps(v)}" for k, v in overrides.items()
    ]


def command(*args, cwd=None, **environment):
    return subprocess.run(
        [METASHOT, *map(str, args)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=os.environ | environment,
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def eventually(condition, seconds=60):
    """What `condition` returns once that is true; None if it never is."""
    deadline = time.monotonic() + seconds
    while not (found := condition()) and time.monotonic() < deadline:
        time.sleep(0.2)
    return found or None


def curve_steps(client, run_id, key):
    return sorted(point.step for point in client.get_metric_history(run_id, key))


def cores_are_free():
    import ray

    total = ray.cluster_resources()["CPU"]
    return eventually(lambda: ray.available_resources().get("CPU") == total)


def read_until(process, start):
    assert any(line.startswith(start) for line in process.stderr), f"no line starts with {start}"
