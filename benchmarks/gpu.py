"""Check the GPU path against the plain one, and time it beside learn2learn.

It needs torch, timm, pyarrow, pydantic, PyYAML and filelock, but neither Ray nor MLflow, and runs
from a clone without installing it. Its images are generated. It ends within ten minutes.
"""

import argparse
import json
import sys
import tempfile
import time
import types
from itertools import count
from pathlib import Path
from unittest.mock import patch

ROOT = Path(__file__).resolve().parents[1]
sys.modules.setdefault("metashot", types.ModuleType("metashot")).__path__ = [str(ROOT)]
sys.path.append(str(ROOT / "tests"))

import torch  # noqa: E402
from maml import SHAPES, settings_of  # noqa: E402
from measure import calls_a_second  # noqa: E402

from helpers import patterns, write_store  # noqa: E402
from metashot.methods.optimisation.maml import MAML  # noqa: E402
from metashot.pipelines.group import Group  # noqa: E402
from metashot.pipelines.job import Job  # noqa: E402
from metashot.pipelines.recipe_files import load_recipe  # noqa: E402
from metashot.pipelines.stages import meta_trainer  # noqa: E402

IMAGES = {"omniglot": (28, 1), "cifar-fs": (32, 3), "cub": (84, 3)}
LAST_START_SECONDS = 480


def updater_for(store, row, device):
    job = Job(load_recipe("demo", settings_of(store, row, 10**6)), store, store.manifest.split)
    method = job.card.build()
    with torch.no_grad():  # A head at zero would hide the second-order terms.
        method.head.weight.normal_(0, 0.05, generator=torch.Generator().manual_seed(0))
    updater = meta_trainer(job, method.to(device), Group(device=device))
    updater.warm_up(0)
    return updater


def gradient(updater):
    updater.accumulate(1)  # Not the step that was captured.
    return torch.cat([weight.grad.flatten() for weight in updater.method.parameters()]).cpu()


def batched():
    return patch.object(MAML, "batches_on", lambda self, device: True)


def check(store, row, device):
    """The largest gap to the CPU's loop in float64, and the cosine to that in float32 and TF32."""
    row = row | {"meta_batch": 2}
    torch.set_default_dtype(torch.float64)
    plain = gradient(updater_for(store, row, torch.device("cpu")))
    with batched():
        gap = (gradient(exact := updater_for(store, row, device)) - plain).abs().max().item()
        # Initial weights are drawn differently in float32, so they are copied.
        torch.set_default_dtype(torch.float32)
        usual = updater_for(store, row, device)
        usual.method.load_state_dict(exact.method.state_dict())
        return gap, torch.cosine_similarity(gradient(usual).double(), plain, dim=0).item()


def rates(store, row, device, seconds):
    on_gpu, steps = device.type == "cuda", count()
    wait = torch.cuda.synchronize if on_gpu else lambda: None
    with batched():
        updater = updater_for(store, row, device)

        def update():
            updater.accumulate(step := next(steps))
            updater.apply(step)

        update()
        if on_gpu:
            torch.cuda.set_sync_debug_mode("error")  # It raises if a step waits for the GPU.
            update()
            torch.cuda.set_sync_debug_mode("default")
        found = {"metashot": row["meta_batch"] * calls_a_second(update, seconds, wait)}
    try:
        from peer_learn2learn import Learner
    except ImportError as error:
        return found | {"learn2learn": None, "why_not": str(error)}
    learner = Learner(store.folder, row, device=device)
    return found | {
        "learn2learn": row["meta_batch"] * calls_a_second(learner.update, seconds, wait)
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0", help="cpu checks the script's own logic")
    parser.add_argument("--seconds", type=float, default=5, help="for each timing")
    parser.add_argument("--meta-batch", type=int, default=32)
    parser.add_argument("--only", default="", help="a part of the rows' names")
    options = parser.parse_args()
    device, began, failed = torch.device(options.device), time.monotonic(), False
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
    for shape, (data, row) in SHAPES.items():
        for steps in (1, 5):
            name = f"{shape}, {steps}-step"
            if options.only not in name:
                continue
            if time.monotonic() - began > LAST_START_SECONDS:
                print(json.dumps({"row": name, "skipped": "out of time"}))
                continue
            row = row | {"inner_steps": steps, "meta_batch": options.meta_batch}
            with tempfile.TemporaryDirectory() as folder:
                store = write_store(Path(folder), patterns(100, 20, *IMAGES[data]))
                gap, cosine = check(store, row, device)
                found = rates(store, row, device, options.seconds)
            failed |= not (gap < 1e-8 and cosine > 0.98)
            facts = {"row": name, "card": card, "torch": torch.__version__}
            print(json.dumps(facts | {"float64_gap": gap, "cosine": cosine} | found), flush=True)
    sys.exit("The batched gradient differs from the plain one." if failed else 0)


if __name__ == "__main__":
    main()
