"""One update of the weights, the same for any number of workers and any micro-batch."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..methods.method import Method, accuracy
from ..tasks.episodes import Episodes
from .gpu import Replayed, Work, even_share, tasks_that_fit
from .group import Group
from .stage_settings import Stage

Load = Callable[[Sequence[int]], Episodes]
"""Task indices -> episodes."""


class Measures(NamedTuple):
    loss: float
    accuracy: float
    data_wait: float
    """The seconds that a worker spent loading, on average."""


def rate_at(stage: Stage, step: int) -> float:
    """The learning rate of the update that follows `step` earlier ones."""
    rising = int(stage.warmup * stage.steps)
    if step < rising:
        return stage.lr * (step + 1) / rising
    elapsed = (step - rising) / (stage.steps - rising)
    factors = {
        "cosine": (1 + math.cos(math.pi * elapsed)) / 2,
        "step": 0.5 ** int(5 * elapsed),
        "linear": 1 - elapsed,
        "constant": 1,
    }
    return stage.lr * factors[stage.schedule]


class Updater:
    """Sums task gradients locally and reduces them once. DDP mishandles gradients of gradients.

    One flat buffer holds the gradients, the changes to the running statistics and the measures,
    so a step has one collective call. With `on_features`, `load` gives features, not images.
    """

    def __init__(
        self, method: Method, stage: Stage, load: Load, group: Group, on_features: bool = False
    ) -> None:
        self.method, self.stage, self.group = method, stage, group
        self._load, self._on_features = load, on_features
        self._weights = [weight for weight in method.parameters() if weight.requires_grad]
        self._statistics = method.backbone.statistics()
        shapes = [tensor.shape for tensor in (*self._weights, *self._statistics.values())]
        sizes = [shape.numel() for shape in shapes]
        # In float64 the order of a sum of float32 terms does not show once it is rounded back, so
        # any number of CPU workers gives the same bits. A GPU's kernels would not repeat anyway.
        wide = torch.float64 if group.device.type == "cpu" else None
        self._flat = self._weights[0].new_zeros(sum(sizes) + len(Measures._fields), dtype=wide)
        *parts, self._measures = self._flat.split([*sizes, len(Measures._fields)])
        views = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
        self._sums = views[: len(self._weights)]
        self._drift = dict(zip(self._statistics, views[len(self._weights) :], strict=True))
        self._at_once = stage.micro_batch or (stage.meta_batch if on_features else 1)
        self._work: Work = self._gradients
        self.method.train()
        self.optimizer, self._clipped = self._make_optimizer(), self._asking("own_clip_norm")

    def _make_optimizer(self) -> torch.optim.Optimizer:
        factors = {w: factor for part, factor in self._asking("rate_factor") for w in part}
        # Scales, shifts and learnt rates are not decayed.
        groups = [
            {
                "params": [
                    weight
                    for weight in self._weights
                    if (weight.ndim > 1, factors.get(weight, 1)) == (decayed, factor)
                ],
                "weight_decay": self.stage.weight_decay * decayed,
                "factor": factor,
            }
            for factor in dict.fromkeys([1, *factors.values()])
            for decayed in (True, False)
        ]
        if self.stage.optimizer == "sgd":
            return torch.optim.SGD(
                groups, momentum=self.stage.momentum, nesterov=self.stage.momentum > 0
            )
        # The fused kernel takes a weight and its gradient to have one layout.
        fused = all(weight.is_contiguous() for weight in self._weights)
        return torch.optim.AdamW(groups, fused=fused, foreach=not fused)

    def _asking(self, setting: str) -> list[tuple[list[nn.Parameter], float]]:
        """The weights of each module that has its own `rate_factor` or `own_clip_norm`."""
        found = ((module, getattr(module, setting, None)) for module in self.method.modules())
        return [(list(module.parameters()), value) for module, value in found if value]

    def warm_up(self, step: int) -> None:
        """Compile or capture what step `step` needs. It changes nothing."""
        if self.group.device.type == "cuda" and self.method.adapts_backbone:
            one_task = partial(self._gradients, first := self._load([0]))
            one_task()
            if self.method.batches_on(self.group.device) and not first.support.padded:
                mine = len(self.group.share(range(self.stage.meta_batch)))
                self._at_once = self.stage.micro_batch or even_share(
                    mine, tasks_that_fit(one_task, self.group.device)
                )
                self._work = Replayed(self._gradients)
        self.accumulate(step)

    def accumulate(self, step: int) -> Tensor:
        """Leave the mean gradient of step `step`'s tasks in `.grad`.

        It returns a tensor for `read`, so that nothing here waits for a GPU.
        """
        tasks, self.method.progress = self.stage.meta_batch, step / self.stage.steps
        mine = self.group.share(range(step * tasks, (step + 1) * tasks))
        self._flat.zero_()
        self.optimizer.zero_grad()  # It frees the last step's gradients.
        with self.method.backbone.deferring_statistics(self._drift):
            for start in range(0, len(mine), self._at_once):
                began = time.perf_counter()
                episodes = self._load(mine[start : start + self._at_once])
                self._measures[2].add_((time.perf_counter() - began) * tasks / self.group.size)
                torch._foreach_add_([*self._sums, *self._measures[:2]], self._work(episodes))
        self.group.sum(self._flat).div_(tasks)
        for weight, mean in zip(self._weights, self._sums, strict=True):
            weight.grad = mean.to(weight.dtype)
        # Every worker holds the same sums, so all of them stop together.
        return self._measures + 0 * self._flat.sum()

    @staticmethod
    def read(accumulated: list[Tensor]) -> list[Measures | None]:
        """None for a step whose loss or gradient was not finite."""
        rows = torch.stack(accumulated).tolist()
        return [Measures(*row) if math.isfinite(row[0]) else None for row in rows]

    def _gradients(self, episodes: Episodes) -> list[Tensor]:
        """Summed over the tasks, and followed by the sums of their losses and accuracies."""
        method = self.method if self.method.training else self.method.train()
        loss, logits = method.loss(episodes if self._on_features else method.embed(episodes))
        gradients = torch.autograd.grad(loss.sum(), self._weights, materialize_grads=True)
        return [*gradients, loss.detach().sum(), accuracy(logits, episodes.answers).sum().to(loss)]

    def apply(self, step: int) -> None:
        """Clip the accumulated gradient and step."""
        for weights, norm in self._clipped:
            nn.utils.clip_grad_norm_(weights, norm)
        if self.stage.clip_value:
            nn.utils.clip_grad_value_(self._weights, self.stage.clip_value)
        if self.stage.clip_norm:
            nn.utils.clip_grad_norm_(self._weights, self.stage.clip_norm)
        for group in self.optimizer.param_groups:
            group["lr"] = rate_at(self.stage, step) * group["factor"]
        self.optimizer.step()
        for name, statistic in self._statistics.items():
            statistic += self._drift[name]
