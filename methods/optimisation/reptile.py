"""Reptile (Nichol, Achiam and Schulman, 2018)."""

from collections.abc import Iterator
from itertools import count

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from ...tasks.episodes import Episodes
from ..adam import Adam
from ..backbones.normalisation import Affine
from ..method import Outcome, cross_entropy
from .adapting import Adapting, AdaptingSettings
from .inner_loop import Weights, gradients


class ReptileSettings(AdaptingSettings):
    name: str = "reptile"
    test_inner_steps: int | None = Field(50, ge=1, le=1000)
    inner_lr: PositiveFloat = 1e-3
    """Of Adam without momentum."""
    inner_batch: int = Field(10, ge=2)


class Reptile(Adapting):
    """Trains on each task's support set, and moves the start towards where that ended."""

    Settings = ReptileSettings
    training_settings = ("inner_steps",)
    sweep_space = {
        "train.optimizer": ["sgd"],
        "train.momentum": [0],
        "train.lr": {"log_uniform": [0.1, 1]},
        "method.inner_steps": {"integer": [2, 10]},
        "method.inner_lr": {"log_uniform": [3e-4, 1e-2]},
    }
    settings: ReptileSettings

    def loss(self, episodes: Episodes) -> Outcome:
        """Its gradient is the start less the adapted weights. The queries only give its value."""
        with torch.no_grad():
            tasks = self.adapt(episodes.support)
            logits = self.predict(tasks, episodes.query)
        own = self._named_weights()
        pulls = [
            sum(
                (own[name] * (own[name].detach() - end)).sum() for name, end in task.weights.items()
            )
            for task in tasks
        ]
        pull = torch.stack(pulls)  # type: ignore[arg-type]
        return Outcome(cross_entropy(logits, episodes.answers) + (pull - pull.detach()), logits)

    def _recorded(self, weights: Weights, images: Tensor) -> list[Affine]:
        """In training the statistics serve only the curves, so a batch's worth will do."""
        stride = -(-len(images) // self.settings.inner_batch) if self.training else 1
        return super()._recorded(weights, images[::stride])

    def _descend(self, images: Tensor, labels: Tensor, steps: int) -> Weights:
        weights = {name: weight.detach().clone() for name, weight in self._start().items()}
        optimizer = Adam(list(weights.values()), self.settings.inner_lr, momentum=0.0)
        batches = _batches(len(images), self.settings.inner_batch, images.device)
        for _, batch in zip(range(steps), batches, strict=False):

            def loss(at: Weights, batch: Tensor = batch) -> Tensor:
                return self._support_loss(at, images[batch], labels[batch])

            optimizer.step(gradients(weights, loss, False))
        return weights


def _batches(examples: int, size: int, device: torch.device) -> Iterator[Tensor]:
    """Shuffled passes over the examples. What does not fill a batch waits for the next pass."""
    size = min(size, examples)
    for _ in count():
        yield from torch.randperm(examples, device=device)[: examples // size * size].split(size)
