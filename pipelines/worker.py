"""What runs in each worker: checking its view of the files, joining the others, doing the job."""

import os
import socket
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import psutil
import ray
import torch
import torch.distributed as dist

from ..data_prep.cluster import is_private
from ..data_prep.errors import Unavailable, UserError
from ..data_prep.files import Place
from ..data_prep.progress import Event, Report
from ..data_prep.s3 import patiently
from ..data_prep.several import Source, join, sources_of
from ..data_prep.splits import Split
from ..data_prep.store import MANIFEST, Store
from .extras import Extras
from .group import Group
from .job import Findings, Job
from .memory import keep_freed_memory
from .recipe import Recipe
from .run_folder import RECORD, Record

_PROGRESS_SECONDS = 1
_REMEDY = "Put it on S3, or on a file system that every node mounts at the same path."
Goal = Literal["execute", "validate", "pretrain"]
"""The method of `Job` to call."""


@dataclass(frozen=True)
class Assignment:
    """A job in a form that is cheap to send. `folder` must hold `record` already."""

    recipe: Recipe
    sources: list[tuple[Place, str, Split]]
    """Each store, its fingerprint and its split."""
    extras: Extras
    folder: Place
    record: Record
    goal: Goal

    @classmethod
    def of(cls, job: Job, folder: Place, record: Record, goal: Goal) -> "Assignment":
        each = sources_of(job.store, job.split).values()
        sources = [(store.folder, store.manifest.fingerprint, split) for store, split in each]
        return cls(job.recipe, sources, job.extras, folder, record, goal)

    def open(self) -> Job:
        """Refuse a node whose paths do not lead to the caller's files."""
        try:
            sources = [_reopen(*source) for source in self.sources]
            if Record.read(self.folder) != self.record:
                raise UserError(
                    f"{self.folder / RECORD} is not there, so METASHOT_HOME is not shared. "
                    + _REMEDY
                )
            return Job(self.recipe, *join(sources), self.extras)
        except (UserError, OSError) as error:
            node = f"{socket.gethostname()} ({ray.util.get_node_ip_address()})"
            raise Unavailable(f"On node {node}: {error}") from error

    def carry_out(self, job: Job, group: Group, report: Report) -> Findings:
        return getattr(job, self.goal)(self.folder, group, report)


def _reopen(folder: Place, fingerprint: str, split: Split) -> Source:
    if not (folder / MANIFEST).is_file():
        raise UserError(f"the store {folder} is not there. {_REMEDY}")
    if (store := Store(folder)).manifest.fingerprint != fingerprint:
        raise UserError(f"the store {folder} holds other images than at the start. {_REMEDY}")
    return Source(store, split)


def work(given: Assignment, threads: int, restarted: bool, meeting: Path, messages: Any) -> None:
    """One Ray Train worker. The leader puts events in `messages`, and at last the findings."""
    keep_freed_memory()
    torch.set_num_threads(threads)
    group, sent = _join(meeting), 0.0

    def report(event: Event) -> None:
        nonlocal sent
        milestone = event.metrics or event.done in (0, event.total)
        if group.leads and (milestone or time.monotonic() - sent > _PROGRESS_SECONDS):
            messages.actor.put.remote(event)  # `put` would wait for the answer.
            sent = time.monotonic()

    with patiently(messages.put if restarted else None):
        job = given.open()
    group.wait()
    report(Event("start workers", group.size, group.size))
    with patiently(messages.put):
        findings = given.carry_out(job, group, report)
    if group.leads:
        messages.put(findings.model_dump_json())  # As text, or the queue would import torch.


def _join(meeting: Path) -> Group:
    from ray.train import get_context
    from ray.train.collective import broadcast_from_rank_zero
    from ray.train.torch import get_device

    rank, size = get_context().get_world_rank(), get_context().get_world_size()
    address, device = ray.util.get_node_ip_address(), get_device()
    # gloo would go by the host's name, which often stands for the loopback address.
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    store: dist.Store
    if is_private():
        store = dist.FileStore(str(meeting), size)  # The TCP store listens to every host.
    elif rank == 0:
        store = dist.TCPStore(address, 0, size, is_master=True, wait_for_workers=False)
        broadcast_from_rank_zero((address, store.port))
    else:
        host, port = broadcast_from_rank_zero(None)
        store = dist.TCPStore(host, port, size)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    return Group(rank, size, device)
