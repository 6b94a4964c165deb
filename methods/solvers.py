"""Batched linear algebra that several methods share."""

import torch
import torch.nn.functional as F
from torch import Tensor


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
    if _is_wide(inputs):
        return inputs.mT @ solve(_penalised(inputs, penalty), targets)
    return solve(_penalised(inputs, penalty), inputs.mT @ targets)


def ridge_and_leverage(inputs: Tensor, targets: Tensor, penalty: float) -> tuple[Tensor, Tensor]:
    """`ridge`, and the share [..., row, 1] that each row's own target has in its fit."""
    products = _penalised(inputs, penalty)
    solved = solve(products, inputs) if _is_wide(inputs) else solve(products, inputs.mT).mT
    return solved.mT @ targets, (solved * inputs).sum(-1, keepdim=True)


def _is_wide(inputs: Tensor) -> bool:
    return inputs.shape[-2] < inputs.shape[-1]


def _penalised(inputs: Tensor, penalty: Tensor | float) -> Tensor:
    products = inputs @ inputs.mT if _is_wide(inputs) else inputs.mT @ inputs
    return products + penalty * torch.eye(
        products.shape[-1], dtype=inputs.dtype, device=inputs.device
    )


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
