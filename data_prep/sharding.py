"""Decode images into shards, in parallel, with Ray Data."""

import logging
import math
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import ray
import ray.data
from pydantic import ConfigDict

from .cluster import this_node
from .errors import UserError
from .files import Place
from .progress import Event, Report
from .reading import pixels_of
from .s3 import S3Path
from .schema import Schema
from .sources import SourceFile
from .store import Skipped, pixel_hashes, rows_per_shard, write_shard

Label = tuple[int, str]
"""An image's class number, and its group or nothing."""
_MOST_ROWS = 8192
_FEWEST_ROWS = 128
_S3_READERS = 16


class Shard(Schema):
    """What became of one chunk of images."""

    model_config = ConfigDict(ser_json_bytes="hex", val_json_bytes="hex")

    name: str = ""
    """Empty if none of them could be decoded."""
    channels: int = 0
    labels: list[int] = []
    hashes: bytes = b""
    skipped: list[Skipped] = []
    failure: str = ""


def write_shards(
    images: list[SourceFile], labels: list[Label], size: int, folder: Place, report: Report
) -> list[Shard]:
    """Each task writes its own shard, so no pixel passes through the object store or this process.

    Ray must be running.
    """
    cores, placement = _placement(isinstance(folder, S3Path) and images[0].on_s3)
    # Several shards to a core keep every core busy to the end and the progress bar moving.
    wanted = math.ceil(len(images) / (8 * cores))
    rows = min(max(wanted, _FEWEST_ROWS), _MOST_ROWS, rows_per_shard((size, size, 3), 1))
    chunks = [
        ray.put((images[start : start + rows], labels[start : start + rows]))
        for start in range(0, len(images), rows)
    ]

    def shard(row: dict[str, Any]) -> dict[str, Any]:
        number = int(row["item"])
        try:
            chunk, chunk_labels = ray.get(chunks[number])
            made = _write(chunk, chunk_labels, size, folder, number)
        except UserError as error:  # Ray Data would bury it in its own error and log.
            made = Shard(failure=f"On node {ray.util.get_node_ip_address()}: {error}")
        return {"number": number, "shard": made.model_dump_json()}

    logging.getLogger("ray.data").setLevel(logging.ERROR)
    done, shards = 0, {}
    report(Event("prepare", done, len(images)))
    numbers = ray.data.from_items(list(range(len(chunks))), override_num_blocks=len(chunks))
    numbers.context.enable_progress_bars = False
    if placement:
        placement["compute"] = ray.data.TaskPoolStrategy(size=min(cores, len(chunks)))
    for result in numbers.map(shard, **placement).iter_rows():
        made = shards[result["number"]] = Shard.model_validate_json(result["shard"])
        if made.failure:
            raise UserError(made.failure)
        done += len(made.labels) + len(made.skipped)
        report(Event("prepare", done, len(images)))
    return [shards[number] for number in range(len(chunks))]


def _placement(all_on_s3: bool) -> tuple[int, dict[str, Any]]:
    """How many tasks can run at once, and where. Other nodes may not see this one's files."""
    if all_on_s3 and (cores := int(ray.cluster_resources().get("CPU", 0))):
        return cores, {}
    here = next(node for node in ray.nodes() if node["NodeID"] in this_node().values())
    # A head node often offers no CPUs, so the tasks ask for none and are counted here.
    cores = int(here["Resources"].get("CPU", 0)) or os.cpu_count() or 1
    return cores, {"num_cpus": 0, "label_selector": this_node()}


def _write(
    images: list[SourceFile], labels: list[Label], size: int, folder: Place, number: int
) -> Shard:
    with ThreadPoolExecutor(_S3_READERS) as readers:
        each = readers.map if images[0].on_s3 else map
        results = list(each(pixels_of, images, [size] * len(images)))
    skipped = [result for result in results if isinstance(result, Skipped)]
    decoded = {i: result for i, result in enumerate(results) if isinstance(result, np.ndarray)}
    if not decoded:
        return Shard(skipped=skipped)
    shape = (size, size, max(pixels.shape[-1] for pixels in decoded.values()))
    hashes = pixel_hashes(decoded.values())
    kept = [labels[position][0] for position in decoded]
    name = write_shard(
        folder,
        number,
        np.stack([np.broadcast_to(pixels, shape) for pixels in decoded.values()]),
        kept,
        [images[position].name for position in decoded],
        hashes,
        [labels[position][1] for position in decoded],
    )
    return Shard(
        name=name, channels=shape[-1], labels=kept, hashes=hashes.tobytes(), skipped=skipped
    )
