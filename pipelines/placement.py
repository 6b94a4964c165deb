"""Fit a recipe's workers to a Ray cluster, and wait until there is room for them."""

import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import ray
import torch
import yaml
from ray.util import placement_group, remove_placement_group

from ..data_prep.cluster import is_private
from ..data_prep.errors import Unavailable, UserError
from ..data_prep.progress import Report, note
from .group import NO_GPU
from .recipe import Recipe

WAIT_SECONDS = 1800
_NOTE_SECONDS = 30
_LAUNCHER_FILE = "~/ray_bootstrap_config.yaml"  # Where `ray up` leaves the cluster file.
_MANY = 10_000


class Node(NamedTuple):
    cpus: int
    gpus: int = 0


class Layout(NamedTuple):
    workers: int
    threads: int
    """For each worker."""
    gpu: bool

    @property
    def resources(self) -> dict[str, int]:
        return {"CPU": self.threads} | ({"GPU": 1} if self.gpu else {})

    def room(self, nodes: list[Node], gpu_share: float = 1) -> int:
        """How many such workers fit."""
        cores = [node.cpus // self.threads for node in nodes]
        gpus = [node.gpus * int(1 / gpu_share + 1e-9) for node in nodes]
        return sum(map(min, cores, gpus) if self.gpu else cores)

    def __str__(self) -> str:
        return (
            f"{self.workers} x ({', '.join(f'{n} {kind}' for kind, n in self.resources.items())})"
        )


def choose_layout(recipe: Recipe, nodes: list[Node], free: list[Node] | None = None) -> Layout:
    """Default workers fill what is `free`. A request that `nodes` can never meet is refused."""
    train = recipe.train
    if train.device == "cuda" and not any(node.gpus for node in nodes):
        raise UserError(NO_GPU)
    gpu = train.device != "cpu" and any(node.gpus for node in nodes)
    threads = train.threads or 1
    room = Layout(1, threads, gpu).room
    free = free if free and room(free) else nodes
    tasks = max(train.meta_batch, recipe.pretrain.meta_batch if recipe.pretrain.steps else 1)
    layout = Layout(train.workers or max(1, min(room(free), tasks)), threads, gpu)
    if layout.workers > room(nodes):
        raise UserError(
            f"The workers need {layout}, and the cluster has room for {room(nodes)} such. "
            "Lower train.workers or train.threads, or add nodes."
        )
    if len(nodes) == 1 and not (gpu or train.workers or train.threads):
        return layout._replace(threads=free[0].cpus // layout.workers)
    return layout


def layout_on_cluster(recipe: Recipe) -> Layout:
    return choose_layout(recipe, *cluster_nodes(recipe))


def cluster_nodes(recipe: Recipe) -> tuple[list[Node], list[Node] | None]:
    """The nodes that there are or may be, and what is free of them if the cluster cannot grow."""
    alive = [node for node in ray.nodes() if node["Alive"]]
    nodes = _nodes(node["Resources"] for node in alive)
    if not is_private() and (possible := _autoscaler_limits(recipe, nodes)):
        return possible, None
    if len(alive) == 1 and not torch.cuda.is_available():
        nodes = [Node(nodes[0].cpus)]  # Ray counts a GPU that this build of torch cannot drive.
    # Ray learns a moment late that the last job's cores are free.
    for _ in range(20):
        free = _nodes(ray._private.state.available_resources_per_node().values())
        if sum(node.cpus for node in free) == sum(node.cpus for node in nodes):
            break
        time.sleep(0.1)
    return nodes, free


def _autoscaler_limits(recipe: Recipe, alive: list[Node]) -> list[Node]:
    """The nodes that the cluster may grow to, if it can grow. Ray has no call that tells."""
    file = Path(_LAUNCHER_FILE).expanduser()
    if file.is_file():
        config = yaml.safe_load(file.read_bytes())
        kinds = dict(config["available_node_types"])
        head = _nodes([kinds.pop(config["head_node_type"]).get("resources", {})])
        most = config.get("max_workers", _MANY)
        workers = [
            node
            for kind in kinds.values()
            for node in _nodes([kind.get("resources", {})]) * kind.get("max_workers", most)
        ]
        return head + sorted(workers, key=lambda node: node[::-1], reverse=True)[:most]
    # KubeRay passes this flag when its autoscaler runs beside the head, and keeps the limits.
    if "--no-monitor" in os.environ.get("KUBERAY_GEN_RAY_START_CMD", ""):
        gpus = recipe.train.device == "cuda" or any(node.gpus for node in alive)
        return [Node(recipe.train.threads or 1, int(gpus))] * _MANY
    return []


def _nodes(resources: Iterable[Mapping[str, float]]) -> list[Node]:
    return [Node(int(each.get("CPU", 0)), int(each.get("GPU", 0))) for each in resources]


def wait_for_room(recipe: Recipe, layout: Layout, report: Report) -> Layout:
    """Return a layout that fits now: `layout`, or a smaller one if the workers are the default.

    Ray Train would wait for ever, in silence. The pending request makes an autoscaler add nodes.
    """
    began = time.monotonic()
    while True:
        request, chosen = placement_group([layout.resources] * layout.workers), layout
        try:
            noted = time.monotonic() - _NOTE_SECONDS
            while chosen == layout:
                if request.wait(1):
                    return layout
                waited = time.monotonic() - began
                free = ray.available_resources()
                have = f"{free.get('CPU', 0):g} CPU and {free.get('GPU', 0):g} GPU are free"
                if waited > WAIT_SECONDS:
                    raise Unavailable(
                        f"There was no room for {layout} in {WAIT_SECONDS // 60} minutes; {have}. "
                        "Add nodes or lower train.workers, and run it again to resume."
                    )
                if time.monotonic() - noted >= _NOTE_SECONDS:
                    report(note(f"Waiting for room for {layout}; {have} ({waited:.0f} s)."))
                    noted = time.monotonic()
                chosen = refit(recipe, layout)
        finally:
            remove_placement_group(request)
        layout = chosen


def refit(recipe: Recipe, layout: Layout) -> Layout:
    """For a cluster that has changed. Lost nodes may come back, so nothing is refused."""
    try:
        # Other threads or another device would round differently.
        device = "cuda" if layout.gpu else "cpu"
        return layout_on_cluster(recipe.replacing("train", threads=layout.threads, device=device))
    except UserError:
        return layout
