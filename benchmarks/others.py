"""LEO, ProtoNet, loading and preparation. Each function is one round of a row, as in maml.py."""

import os
import time
from functools import partial
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
from measure import calls_a_second, metashot, metrics_of, peer
from PIL import Image
from torch import nn

from metashot.data_prep.files import scratch
from metashot.methods.backbones.backbone import Backbone, Preprocessing
from metashot.methods.metric.protonet import ProtoNet, ProtoNetSettings
from metashot.methods.optimisation.leo import LEO, LEOSettings
from metashot.pipelines.group import Group
from metashot.pipelines.scoring import score
from metashot.pipelines.stage_settings import Train
from metashot.pipelines.update import Updater
from metashot.tasks.episodes import Support
from metashot.tasks.pool import Pool
from metashot.tasks.protocol import Protocol
from metashot.tasks.sampler import EpisodeSampler

_FIVE_SHOTS = Protocol(ways=5, shots=5, queries=15)


def _sampler(store, shape, part="train"):
    return EpisodeSampler(Pool(store, store.manifest.split, part), shape, seed=0)


def _projection(store, width):
    """A stand-in for a pre-trained backbone, whose features cost next to nothing."""
    size = store.manifest.shape[0]
    given = Preprocessing(size=size, resize="", input_size=size, mean=[0.5], std=[0.3])
    return Backbone(nn.Sequential(nn.Flatten(), nn.Linear(size**2, width)), given).freeze()


class _LoopedLEO(LEO):
    """A task at a time, with the shared penalties and the backward pass still once an update."""

    def adapt(self, support):
        tasks = zip(support.inputs.split(1), support.labels.split(1), support.seeds, strict=True)
        each = [LEO.adapt(self, Support(x, y, support.ways, (s,), False)) for x, y, s in tasks]
        return SimpleNamespace(each=each, penalty=torch.cat([task.penalty for task in each]))

    def predict(self, state, query):
        return torch.cat(list(map(super().predict, state.each, query.split(1))))


def leo(store, seconds):
    """The paper's 640 features and 12 tasks an update, on one thread, as in a worker."""
    torch.set_num_threads(1)
    sampler = _sampler(store, Protocol())
    features = torch.randn(sampler.pool.item_count, 640)
    load = partial(
        sampler.load, fetch=lambda items: torch.embedding(features, torch.from_numpy(items))
    )

    def rate(kind, micro_batch=None):
        method, steps = kind(_projection(store, 640), LEOSettings(), 5), count()
        stage = Train(steps=10**6, meta_batch=12, micro_batch=micro_batch)
        updater = Updater(method, stage, load, Group(), on_features=True)

        def update():
            updater.accumulate(step := next(steps))
            updater.apply(step)

        return {"rate": 12 * calls_a_second(update, seconds / 2)}

    return {
        "metashot": rate(LEO),
        "a loss for each task": rate(LEO, micro_batch=1),
        "an inner loop for each task": rate(_LoopedLEO),
    }


def _protonet(folder, size, steps, **more):
    data = {
        "data.source": folder,
        "data.size": size,
        "baselines": [],
        "report": False,
        "train.val_episodes": 0,
    }
    shape = {"train.ways": 5, "train.shots": 5, "train.queries": 15, "protocol.episodes": 2}
    return metashot("run", train__steps=steps, **data, **shape, **more)


def protonet_training(folder, size, seconds):
    theirs = peer("easyfsl", "train", folder=folder, size=size, shots=5, seconds=seconds)
    result = _protonet(folder, size, max(8, round(seconds * theirs["rate"])))
    peak = metrics_of(result)["train/peak_memory_mib"]
    return {"metashot": {"rate": result["tasks_per_second"], "peak_mib": peak}, "easyfsl": theirs}


def episodes_from_images(folder, size, episodes=10_000):
    """metashot's whole command with an empty cache, so it decodes and embeds too."""
    model = _protonet(folder, size, 1)["model"]
    settings = {"protocol.episodes": episodes, "protocol.shots": 5, "data.split": "all"}
    with scratch() as empty, patch.dict(os.environ, METASHOT_HOME=str(empty)):
        ours = metashot(
            "evaluate", model, "--data", folder, leaks="allow", report=False, **settings
        )
    theirs = peer("easyfsl", "from_images", folder=folder, size=size, shots=5, episodes=30)
    return {"metashot": {"rate": episodes / ours["wall_seconds"]}, "easyfsl, from 30": theirs}


def episodes_from_features(store, episodes=10_000, width=512):
    sampler = _sampler(store, _FIVE_SHOTS, "test")
    method, pool = ProtoNet(_projection(store, width), ProtoNetSettings(), 5), sampler.pool
    score(method, sampler, 1000, Group())  # It stores the features.
    began = time.perf_counter()
    score(method, sampler, episodes, Group())
    rate = episodes / (time.perf_counter() - began)
    sizes = {"classes": pool.class_count, "images": int(pool.counts.min()), "width": width}
    theirs = peer("easyfsl", "from_features", shots=5, episodes=episodes // 5, **sizes)
    return {"metashot": {"rate": rate}, "easyfsl": theirs}


def loading(store, seconds):
    """One 100-image episode at a time, as float tensors, on one thread."""
    torch.set_num_threads(1)
    sampler, indices = _sampler(store, _FIVE_SHOTS), count()
    images = partial(sampler.pool.images, device=torch.device("cpu"))
    rate = calls_a_second(lambda: sampler.load([next(indices)], images), seconds / 4)
    theirs = peer("learn2learn", "load", store=store.folder, seconds=seconds / 4)
    return {"metashot": {"rate": rate}, "learn2learn": theirs}


def _large_jpegs(photographs, folder, images):
    """Twenty photographs, enlarged to 3000 x 2000 with a sensor's noise, under many names."""
    originals = sorted(Path(photographs).rglob("*.jpg"))[:20]
    noise = np.random.default_rng(0).normal(0, 4, (2000, 3000, 3))
    for number in range(images):
        file = folder / f"class{number % 20}" / f"{number // 20}.jpg"
        if number < 20:
            file.parent.mkdir(parents=True)
            large = Image.open(originals[number]).convert("RGB").resize((3000, 2000))
            Image.fromarray((large + noise).clip(0, 255).astype(np.uint8)).save(file, quality=90)
        else:
            file.hardlink_to(file.with_name("0.jpg"))
    return folder


def preparation(photographs, images=600):
    """metashot's whole command, against the peer's loop alone."""
    found = {}
    with scratch() as spare:
        for name, size in (("metashot", images), ("metashot, ten times the images", 10 * images)):
            folder = _large_jpegs(photographs, spare / str(size), size)
            result = metashot("prepare", folder, spare / f"store{size}", "--size", 84)
            found[name] = {"rate": result["images"] / result["wall_seconds"]}
        resize = partial(peer, "easyfsl", "resize", folder=spare / str(images), size=84)
        return found | {
            "torchvision": resize(draft=False),
            "torchvision, with JPEG drafts": resize(draft=True),
        }


def one_step_run(store):
    settings = {"train.steps": 1, "train.val_episodes": 0, "protocol.episodes": 2}
    result = metashot("run", "omniglot-protonet", data__source=store.folder, **settings)
    return {"metashot": {"seconds": result["wall_seconds"]}}
