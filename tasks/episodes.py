"""A batch of tasks, as methods receive it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

PADDING = -1
"""The label of a support slot that holds no image, and of a query that is of no known class."""

_BY_TASK = ("inputs", "labels", "seeds", "unlabelled", "classes", "semantics")


@dataclass(frozen=True)
class Support:
    """The labelled examples of each task."""

    inputs: Tensor
    """[task, example, ...]: images [channel, height, width] in 0..1, or features."""
    labels: Tensor
    """[task, example], from 0 to ways - 1, or PADDING."""
    ways: int
    seeds: tuple[int, ...]
    """One for each task: the source of all of a method's randomness on that task."""
    padded: bool = True
    """False promises that no label is PADDING, which spares a GPU the question."""
    unlabelled: Tensor | None = None
    """[task, example, ...], in semi-supervised episodes. They are never the queries."""
    classes: Tensor | None = None
    """[task, way]: which of the split's classes each way is."""
    semantics: Tensor | None = None
    """[task, way, width]: what each class means, for a method that asks."""

    @property
    def meanings(self) -> Tensor:
        """`semantics`, where they cannot be absent."""
        assert self.semantics is not None
        return self.semantics

    @property
    def mask(self) -> Tensor:
        """[task, example]: true where there is an image."""
        return self.labels != PADDING

    @property
    def members(self) -> Tensor:
        """[task, way, example]: true where the example is of that class."""
        return self.labels[:, None] == torch.arange(self.ways, device=self.labels.device)[:, None]

    @property
    def shots(self) -> Tensor:
        """[task, way]"""
        return self.members.sum(-1)

    def task(self, number: int) -> "Support":
        """A batch of that one task."""
        parts = {name: getattr(self, name) for name in _BY_TASK}
        return replace(
            self, **{n: p[number : number + 1] for n, p in parts.items() if p is not None}
        )

    def examples(self, task: int) -> tuple[Tensor, Tensor]:
        """One task's inputs and labels, without padding."""
        real = self.mask[task] if self.padded else slice(None)
        return self.inputs[task, real], self.labels[task, real]

    def newest(self, known: int) -> "Support":
        """The classes from `known` on, numbered from 0. The examples must be in class order."""
        first = int((self.labels[0] < known).sum()) if known else 0
        inputs, labels = self.inputs[:, first:], self.labels[:, first:] - known
        return replace(self, inputs=inputs, labels=labels, ways=self.ways - known, classes=None)

    def oldest(self, ways: int, examples: int) -> "Support":
        """The first `ways` classes, which hold the first `examples`."""
        inputs, labels = self.inputs[:, :examples], self.labels[:, :examples]
        semantics = None if self.semantics is None else self.semantics[:, :ways]
        return replace(self, inputs=inputs, labels=labels, ways=ways, semantics=semantics)

    def in_turn(self, count: int) -> Tensor:
        """Features [task, way, count, width]: each class's own, over and over."""
        grouped, real = self.by_class(self.inputs)
        turn = torch.arange(count, device=real.device) % real.sum(-1, keepdim=True)
        return grouped.take_along_dim(turn[..., None], 2)

    def joined_by(self, features: Tensor) -> "Support":
        """With more examples [task, way, count, width]."""
        labels = torch.arange(self.ways, device=features.device)[:, None].expand(features.shape[:3])
        return replace(
            self,
            inputs=torch.cat([self.inputs, features.flatten(1, 2)], dim=1),
            labels=torch.cat([self.labels, labels.flatten(1)], dim=1),
        )

    def by_class(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """`values` [task, example, width] as [task, way, shot, width], and which shots are real.

        The others, of classes that have fewer than the most, are zero.
        """
        if torch.compiler.is_exporting():  # There no shape may depend on a value.
            return values[:, None] * self.members[..., None], self.members
        real, order = self.members.int().sort(dim=-1, descending=True, stable=True)
        real, order = (each[..., : int(self.shots.max())] for each in (real.bool(), order))
        return values[:, None].take_along_dim(order[..., None], 2) * real[..., None], real

    def class_logsumexp(self, scores: Tensor) -> Tensor:
        """`scores` [task, query, example] -> [task, query, way]."""
        grouped, real = self.by_class(scores.mT)
        return grouped.masked_fill(~real[..., None], -torch.inf).logsumexp(2).mT

    def class_means(self, values: Tensor) -> Tensor:
        """Average `values` [task, example, width] within each class: [task, way, width]."""
        members = self.members.to(values.dtype)
        return members @ values / members.sum(-1, keepdim=True)


@dataclass(frozen=True)
class Episodes:
    """Support sets with their queries."""

    support: Support
    query: Tensor
    """[task, query, ...]"""
    answers: Tensor
    """[task, query]: the queries' labels."""

    def with_inputs(
        self, support: Tensor, query: Tensor, unlabelled: Tensor | None = None
    ) -> "Episodes":
        """The same tasks with other inputs, such as features in place of images."""
        return Episodes(
            replace(self.support, inputs=support, unlabelled=unlabelled), query, self.answers
        )
