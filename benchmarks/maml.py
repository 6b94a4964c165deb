"""MAML beside learn2learn: training, evaluation and memory.

Each function is one round of a row. It returns figures by contender, metashot's first.
"""

import os
from functools import cache, partial
from math import inf
from statistics import mean
from unittest.mock import patch

import torch
from measure import CORES, calls_a_second, metashot, metrics_of, peer
from torch.utils.flop_counter import FlopCounterMode

from metashot.data_prep.files import scratch
from metashot.pipelines.group import Group
from metashot.pipelines.job import Job
from metashot.pipelines.recipe_files import load_recipe
from metashot.pipelines.stages import meta_trainer

COMMON = {"ways": 5, "shots": 1, "queries": 15, "meta_batch": 8, "inner_lr": 0.01, "width": 32}
SHAPES = {
    "Omniglot 5-way": ("omniglot", COMMON | {"width": 64}),
    "Omniglot 20-way": ("omniglot", COMMON | {"width": 64, "ways": 20}),
    "CIFAR-FS 1-shot": ("cifar-fs", COMMON),
    "CIFAR-FS 5-shot": ("cifar-fs", COMMON | {"shots": 5}),
    "CUB 84 px": ("cub", COMMON),
}
VARIANTS = {
    "metashot": {},  # A run this short is not compiled by default.
    "metashot, compiled": {"train.compile": True},
    # As learn2learn normalises them, which is transductive and more work.
    "metashot, queries' statistics": {"method.statistics": "query"},
}


def settings_of(store, row, steps):
    return {
        "data.source": store.folder,
        "backbone.name": row.get("backbone", "conv4"),
        "backbone.width": row["width"],
        "method.name": "maml",
        **{f"method.{key}": row[key] for key in ("inner_steps", "inner_lr")},
        **{f"train.{key}": row[key] for key in ("ways", "shots", "queries", "meta_batch")},
        "train.steps": steps,
        "train.device": "cpu",
        "train.val_episodes": 0,
        "protocol.ways": row["ways"],
        "protocol.episodes": 2,
        "baselines": [],
        "report": False,
    }


def run_maml(store, row, steps, **more):
    """`tasks_per_second` includes loading, the all-reduce and the first step."""
    return metashot("run", **settings_of(store, row, steps) | more)


@cache
def matrix_rate():
    """FLOP a second on all cores: the better of a matrix product and a convolution, on one."""
    before, square = torch.get_num_threads(), torch.rand(1024, 1024)
    maps = torch.rand(32, 64, 16, 16).to(memory_format=torch.channels_last)
    convolve = partial(torch.conv2d, maps, torch.rand(64, 64, 3, 3), padding=1)
    torch.set_num_threads(1)
    works = ((2 * 1024**3, lambda: square @ square), (2 * 9 * 64 * maps.numel(), convolve))
    best = max(flop * calls_a_second(work, 0.3) for flop, work in works for _ in range(3))
    torch.set_num_threads(before)
    return CORES * best


def task_flop(store, row):
    recipe = load_recipe("demo", settings_of(store, row | {"meta_batch": 1}, 1))
    job = Job(recipe, store, store.manifest.split)
    updater = meta_trainer(job, job.card.build(), Group())
    updater.warm_up(0)
    with FlopCounterMode(display=False) as counter:
        updater.accumulate(0)
    return counter.get_total_flops()


def training(store, row, seconds):
    given = {"store": store.folder, "row": row, "seconds": seconds}
    theirs = peer("learn2learn", "train", **given)
    steps, ours = max(4, round(2.5 * seconds * theirs["rate"] / row["meta_batch"])), {}
    for name, more in VARIANTS.items():
        result = run_maml(store, row, steps, **more)
        ours[name] = {
            "rate": result["tasks_per_second"],
            "peak_mib": metrics_of(result)["train/peak_memory_mib"],
            "matrix_share": result["tasks_per_second"] * task_flop(store, row) / matrix_rate(),
        }
    return ours | {
        "learn2learn": theirs,
        "learn2learn, a process a core": peer("learn2learn", "train", CORES, **given),
    }


def compilation(store, row, steps=30):
    """With an empty cache and then a full one, and after how many inner steps each is repaid."""
    with scratch() as empty, patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=str(empty)):
        runs = [run_maml(store, row, steps, train__compile=n % 2 == 0) for n in range(4)]
    compiled, plain = (mean(1 / each["tasks_per_second"] for each in runs[n::2]) for n in (0, 1))
    saved = (plain - compiled) / row["inner_steps"]
    found = {}
    for name, result in (("metashot, empty cache", runs[0]), ("metashot, cached", runs[2])):
        seconds = metrics_of(result)["train/compile_seconds"]
        found[name] = {"seconds": seconds, "repaid": seconds / saved if saved > 0 else inf}
    return found


def evaluation(store, row, episodes=600):
    """From the start of each program to its end. The peer does as many episodes in all."""
    model = run_maml(store, row, 1)["model"]
    shape = {f"protocol.{key}": row[key] for key in ("shots", "queries")}
    shape |= {"protocol.episodes": episodes, "report": False}
    ours = metashot("evaluate", model, "--data", store.folder, **shape)
    episodes += ours["no_reuse"]["episodes"]
    timed = {
        "metashot": ours,
        "learn2learn": peer(
            "learn2learn", "evaluate", store=store.folder, row=row, episodes=episodes
        ),
    }
    return {name: {"rate": episodes / each["wall_seconds"]} for name, each in timed.items()}


def memory(store):
    """Of one worker, above its peak with a Conv4 of two filters."""
    row = COMMON | {"backbone": "resnet12", "width": 64, "shots": 5, "meta_batch": 1}
    row |= {"inner_lr": 0.001}

    def peak(row):
        cheap_test = {"method.test_inner_steps": 1, "protocol.queries": 1}
        result = run_maml(store, row, 1, train__threads=CORES, **cheap_test)
        return metrics_of(result)["train/peak_memory_mib"], result["tasks_per_second"]

    idle = peak(row | {"backbone": "conv4", "width": 2, "inner_steps": 1})[0]
    found = {}
    for steps in (20, 5, 40):
        mib, rate = peak(row | {"inner_steps": steps})
        name = "metashot" if steps == 20 else f"{steps} steps, with no peer"
        found[name] = {"mib": mib - idle, "task_seconds": 1 / rate}
    theirs = peer("learn2learn", "memory", store=store.folder, row=row | {"inner_steps": 20})
    return found | {"learn2learn": {"mib": theirs["mib"]}}
