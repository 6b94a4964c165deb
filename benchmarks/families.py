"""Methods on features beside easyfsl, DeepEMD beside POT, learners beside learn2learn."""

import math
import time
from functools import cache, partial

import maml
import numpy as np
import ot
import torch
from measure import CORES, calls_a_second, metashot, peer
from torch import nn

from metashot.data_prep.files import scratch
from metashot.methods.backbones.backbone import Backbone, Preprocessing
from metashot.methods.registry import METHODS
from metashot.pipelines.features import feature_fetch
from metashot.pipelines.group import Group
from metashot.pipelines.scoring import score
from metashot.tasks.pool import Pool
from metashot.tasks.protocol import Protocol
from metashot.tasks.sampler import EpisodeSampler

# easyfsl's class and its iterations, and the settings that take as many here.
TRANSDUCTIVE = {
    "tim": (
        "TIM",
        {"metashot": {"steps": 50}, "metashot, by Adam": {"steps": 50, "solver": "adam"}},
    ),
    "pt-map": ("PTMAP", {"metashot": {"steps": 10}}),
    "laplacian-shot": ("LaplacianShot", {"metashot": {"steps": 20}}),
    "bd-cspn": ("BDCSPN", {"metashot": {"keep": 0}}),
}
# easyfsl's Finetune takes 200 steps.
HEADS = {
    name: ("Finetune", {"metashot": {"steps": 200}}) for name in ("baseline", "baseline++", "rfs")
}
LEARNERS = {
    "anil": {"inner_steps": 5},
    "meta-sgd": {"inner_steps": 1},
    "reptile": {"inner_steps": 5, "inner_lr": 0.001, "shots": 10, "queries": 1},
}


@cache
def _sampler(store, shots):
    return EpisodeSampler(Pool(store, store.manifest.split, "test"), Protocol(shots=shots), 0)


def _frozen(store, *layers):
    (side, _, channels), network = store.manifest.shape, nn.Sequential(*layers, nn.ReLU())
    network.forward_features = network.forward
    statistics = {"mean": [0.5] * channels, "std": [0.3] * channels}
    return Backbone(
        network, Preprocessing(size=side, resize="", input_size=side, **statistics)
    ).freeze()


def _random_features(store, width):
    """Of real images, so the classes overlap as real ones do."""
    torch.manual_seed(0)
    return _frozen(store, nn.Flatten(), nn.Linear(math.prod(store.manifest.shape), width))


def on_features(store, name, seconds, width=512):
    """5-way 5-shot episodes a second, drawn and scored, from the same cached features."""
    (theirs, variants), kind = (TRANSDUCTIVE | HEADS)[name], METHODS[name]
    backbone, sampler = _random_features(store, width), _sampler(store, 5)
    fetch = feature_fetch(backbone, {sampler: 1}, Group(), lambda event: None, cache=True)
    with scratch() as folder:
        labels = sampler.pool.labels.tolist()
        torch.save((fetch(fetch.items), labels), folder / "features")
        found = peer(
            "easyfsl", "transductive", name=theirs, file=folder / "features", seconds=seconds
        )
    rates = {}
    for who, settings in variants.items():
        method = kind(backbone, kind.Settings(**settings), 5)
        episodes = partial(score, method, sampler, 1000, Group())
        rates[who] = {"rate": 1000 * calls_a_second(episodes, seconds / 2)}
    return rates | {"easyfsl": found}


def deepemd(store, seconds):
    """5-way 1-shot episodes a second on maps of 5 x 5. The peer's weights and costs come free."""
    kind, sampler = METHODS["deepemd"], _sampler(store, 1)
    torch.manual_seed(0)
    side, _, channels = store.manifest.shape
    patches = nn.Conv2d(channels, 64, side // 4, (side - side // 4) // 4)
    method = kind(_frozen(store, patches), kind.Settings(), 5)
    score(method, sampler, 2, Group(), cache=True)
    ours = 400 * calls_a_second(partial(score, method, sampler, 400, Group()), seconds / 2)

    problems, flow = [], method._flow
    method._flow = lambda *given: problems.append(given) or flow(*given)
    score(method, sampler, 20, Group())
    similar, supply, demand = (
        torch.cat(each).double().numpy() for each in zip(*problems, strict=True)
    )
    began = time.perf_counter()
    for cost, a, b in zip(1 - similar, supply, demand, strict=True):
        np.vdot(ot.emd(a, b, cost), cost)
    return {"metashot": {"rate": ours}, "ot.emd": {"rate": 20 / (time.perf_counter() - began)}}


def learner(store, name, row, seconds):
    """Training tasks a second, through `metashot run`."""
    row = row | LEARNERS[name]
    given = {"store": store.folder, "row": row, "seconds": seconds, "name": name}
    theirs = peer("learn2learn", "train", **given)
    steps = max(4, round(3 * seconds * theirs["rate"] / row["meta_batch"]))
    ours = metashot("run", **maml.settings_of(store, row, steps) | {"method.name": name})
    return {
        "metashot": {"rate": ours["tasks_per_second"]},
        "learn2learn": theirs,
        "learn2learn, a process a core": peer("learn2learn", "train", CORES, **given),
    }
