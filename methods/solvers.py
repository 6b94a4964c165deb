"""Batched linear algebra that several methods share."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def mlp(*widths: int) -> nn.Sequential:
    """Linear layers with a leaky ReLU between them."""
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.LeakyReLU(0.2))]
    return nn.Sequential(*layers[:-1])


def cosines(rows: Tensor, columns: Tensor) -> Tensor:
    """[..., m, width] and [..., n, width] -> [..., m, n]."""
    return F.normalize(rows, dim=-1) @ F.normalize(columns, dim=-1).mT


def squared_distances(rows: Tensor, columns: Tensor) -> Tensor:
    """[..., m, width] and [..., n, width] -> [..., m, n]."""
    # The expanded square is one matrix product; centring keeps it from cancelling digits.
    centre = columns.mean(-2, keepdim=True)
    rows, columns = rows - centre, columns - centre
    ours, theirs = (torch.linalg.vector_norm(v, dim=-1, keepdim=True) ** 2 for v in (rows, columns))
    return ours + theirs.mT - 2 * (rows @ columns.mT)


def ridge(inputs: Tensor, targets: Tensor, penalty: Tensor | float) -> Tensor:
    """The W [..., width, k] that minimises |inputs W - targets|^2 + penalty |W|^2.

    It solves the smaller of the two equivalent systems. Rows of zeros change nothing.
    """
    rows, width = inputs.shape[-2:]
    eye = penalty * torch.eye(min(rows, width), dtype=inputs.dtype, device=inputs.device)
    if rows < width:
        return inputs.mT @ solve(inputs @ inputs.mT + eye, targets)
    return solve(inputs.mT @ inputs + eye, inputs.mT @ targets)


def solve(matrix: Tensor, right: Tensor) -> Tensor:
    """A singular system gives NaNs for the caller to find, so this never waits for a GPU."""
    return torch.linalg.solve_ex(matrix, right).result


def sinkhorn(kernel: Tensor, rows: Tensor, columns: Tensor, rounds: int) -> Tensor:
    """Scale `kernel` [problem, m, n] towards the sums `rows` [problem, m] and `columns`."""
    rows, columns = rows[:, None], columns[:, None]
    right = torch.ones_like(columns)
    for _ in range(rounds):
        left = rows / (right @ kernel.mT)
        right = columns / (left @ kernel)
    return (left.mT * kernel).mul_(right)
