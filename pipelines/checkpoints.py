"""Checkpoints: tensors and a few numbers in one safetensors file, replaced in one step."""

from collections import defaultdict

import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor, nn

from ..data_prep.files import Place, on_disk, write_file
from ..data_prep.schema import Schema
from ..data_prep.stored import check_version, explaining_damage

FORMAT_VERSION = 1


class Position(Schema):
    """How far a stage has come. Episodes and the schedule follow from the step alone."""

    step: int = 0
    seconds: float = 0
    """Spent on updates, without validation."""
    best_step: int = 0
    best_accuracy: float | None = None
    curves: dict[int, dict[str, float]] = {}
    """The metrics by step. They are here so that a crash cannot part them from the weights."""


def write_tensors(file: Place, tensors: dict[str, Tensor], **metadata: str) -> None:
    # Copies, because safetensors refuses views and tied weights.
    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    write_file(file, save(copies, {"format_version": str(FORMAT_VERSION), **metadata}))


def save_checkpoint(
    file: Place,
    method: nn.Module,
    position: Position,
    optimizer: torch.optim.Optimizer | None = None,
) -> None:
    tensors = {f"weights/{name}": tensor for name, tensor in method.state_dict().items()}
    for number, state in (optimizer.state_dict()["state"] if optimizer else {}).items():
        tensors |= {f"{number}/{name}": tensor for name, tensor in state.items()}
    write_tensors(file, tensors, position=position.model_dump_json())


def load_checkpoint(
    file: Place, method: nn.Module, optimizer: torch.optim.Optimizer | None = None
) -> Position:
    sections: dict[str, dict[str, Tensor]] = defaultdict(dict)
    what, remedy = f"The checkpoint {file}", "Delete its run's folder, or give another name."
    with on_disk(file) as path, explaining_damage(what, remedy), safe_open(path, "pt") as opened:
        metadata = opened.metadata()
        check_version(what, int(metadata["format_version"]), FORMAT_VERSION)
        for key in opened.keys():  # noqa: SIM118 (it is not a dictionary)
            section, _, name = key.partition("/")
            sections[section][name] = opened.get_tensor(key).clone()
    method.load_state_dict(sections.pop("weights"))
    if optimizer:
        state = {int(number): tensors for number, tensors in sections.items()}
        optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
    return Position.model_validate_json(metadata["position"])
