"""Time metashot beside its peers, in turns, on the same cores. Run it on an idle machine."""

import argparse
import json
import re
from functools import cache, partial
from pathlib import Path
from statistics import median

import families
import maml
import others
import torch
from measure import CORES

from metashot.data_prep.files import home
from metashot.data_prep.prepare import prepare
from metashot.pipelines.memory import keep_freed_memory

FIGURES = {
    "rate": "{:.1f} a second",
    "seconds": "{:.1f} s",
    "mib": "{:.0f} MiB above idle",
    "task_seconds": "{:.0f} s a task",
    "peak_mib": "a process peaks at {:.0f} MiB",
    "matrix_share": "{:.0%} of the matrix rate",
    "repaid": "repaid after {:.0f} inner steps",
}


def add_sources(parser, *names):
    for name in names:
        parser.add_argument(f"--{name}", dest=name, default=name, help="a local copy")


@cache
def store_of(source, name):
    size, split = (84, None) if name == "cub" else (None, name)
    return prepare(source, home() / "benchmarks" / name, size, split)


def rows(options):
    """By name: a call that measures one round."""
    seconds, birds = options["seconds"], options["cub"]

    def on(name, measure, *arguments):
        return lambda: measure(store_of(options[name], name), *arguments)

    found = {}
    for shape, (data, row) in maml.SHAPES.items():
        for steps in (1, 5):
            work = on(data, maml.training, row | {"inner_steps": steps}, seconds)
            found[f"MAML training, {shape}, {steps}-step"] = work
    for shape in ("Omniglot 5-way", "CIFAR-FS 5-shot"):
        data, row = maml.SHAPES[shape]
        found[f"MAML evaluation, {shape}"] = on(data, maml.evaluation, row | {"inner_steps": 10})
    data, row = maml.SHAPES["CIFAR-FS 5-shot"]
    found |= {
        "MAML compilation, CIFAR-FS 5-shot": on(data, maml.compilation, row | {"inner_steps": 5}),
        "MAML memory, ResNet-12, CIFAR-FS 5-shot, 20 steps": on("cifar-fs", maml.memory),
        "LEO training": on("cifar-fs", others.leo, seconds),
        "ProtoNet training, CUB folder": partial(others.protonet_training, birds, 84, seconds),
        "ProtoNet episodes from images, CUB": partial(others.episodes_from_images, birds, 84),
        "ProtoNet episodes from features": on("cifar-fs", others.episodes_from_features),
        "Loading episodes, CIFAR-FS": on("cifar-fs", others.loading, seconds),
        "Preparing large JPEGs, CUB": partial(others.preparation, birds),
        "A one-step run": on("omniglot", others.one_step_run),
    }
    for name in families.TRANSDUCTIVE | families.HEADS:
        found[f"{name} episodes"] = on("cifar-fs", families.on_features, name, seconds)
    found["deepemd episodes"] = on("cifar-fs", families.deepemd, seconds)
    for name in families.LEARNERS:
        for shape in ("Omniglot 5-way", "CIFAR-FS 5-shot"):
            data, row = maml.SHAPES[shape]
            found[f"{name} training, {shape}"] = on(data, families.learner, name, row, seconds)
    return {
        name: work
        for name, work in found.items()
        if re.search(options["only"], name) and (birds or "CUB" not in name)
    }


def summary(rounds):
    """Medians. A ratio is the median of the rounds' own, since the machine's speed drifts."""
    found = {
        who: {key: median(each[who][key] for each in rounds) for key in FIGURES if key in figures}
        for who, figures in rounds[0].items()
    }
    for ours in (who for who in found if who.startswith("metashot")):
        found[ours]["ratios"] = {
            peer: median(_ratio(each[ours], each[peer]) for each in rounds)
            for peer in found
            if not peer.startswith("metashot") and not peer.endswith("no peer")
        }
    return found


def _ratio(ours, theirs):
    return ours["rate"] / theirs["rate"] if "rate" in ours else theirs["mib"] / ours["mib"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_sources(parser, "omniglot", "cifar-fs")
    parser.add_argument("--cub", help="CUB's folder of class folders; without it, no CUB rows")
    parser.add_argument("--only", default="", help="a pattern for the rows' names")
    parser.add_argument("--seconds", type=float, default=5, help="for each timing")
    parser.add_argument("--rounds", type=int, default=3, help="the median is reported")
    parser.add_argument("--json", type=Path, help="a file for the medians and every round")
    options = vars(parser.parse_args())

    keep_freed_memory()
    machine = f"{CORES} cores, {torch.backends.cpu.get_cpu_capability()}, torch {torch.__version__}"
    results = {"machine": machine, "matrix_flops": maml.matrix_rate(), "rows": {}}
    print(f"{machine}; matrix rate {maml.matrix_rate() / 1e9:.0f} GFLOP/s")
    for name, measure in rows(options).items():
        torch.set_num_threads(CORES)
        rounds = [measure() for _ in range(1 if "memory" in name else options["rounds"])]
        results["rows"][name] = {"medians": summary(rounds), "rounds": rounds}
        print(f"\n{name}")
        for who, figures in summary(rounds).items():
            cells = [text.format(figures[key]) for key, text in FIGURES.items() if key in figures]
            cells += [f"{ratio:.2f}x {peer}" for peer, ratio in figures.get("ratios", {}).items()]
            print(f"  {who:34}{'; '.join(cells)}", flush=True)
        if options["json"]:
            options["json"].write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
