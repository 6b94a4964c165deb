"""The memory-augmented neural network of Santoro et al. (2016), with least-recently-used access."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from ...tasks.devices import upload
from ...tasks.episodes import PADDING, Episodes, Support
from ..backbones.backbone import Backbone
from ..method import Method, MethodSettings, Outcome, cross_entropy
from ..solvers import cosines


class MANNSettings(MethodSettings):
    name: str = "mann"
    slots: int = Field(128, ge=16)
    slot_width: PositiveInt = 40
    hidden: PositiveInt = 200
    heads: int = Field(4, ge=1, le=16)
    usage_decay: float = Field(0.95, gt=0, le=1)
    sharpness: PositiveFloat = 10
    """Multiplies the cosines of a read. With the paper's 1, reads are nearly flat."""


class State(NamedTuple):
    """Each is [task, ...]."""

    hidden: Tensor
    cell: Tensor
    memory: Tensor
    """[slot, slot width]"""
    usage: Tensor
    """[slot]"""
    reads: Tensor
    """[head, slot]: the last read weights."""
    label: Tensor
    """[way]: the last example's, which the controller is told one step late."""


class MANN(Method):
    """An LSTM sees examples one by one, and binds each to its label in an external memory."""

    Settings = MANNSettings
    family = "memory"
    fixed_ways = True
    lessons = (1200, 12)  # Unlike a distance, using the memory has itself to be learnt.
    sweep_space = Method.sweep_space | {"method.sharpness": {"log_uniform": [1, 30]}}
    settings: MANNSettings

    def __init__(self, backbone: Backbone, settings: MANNSettings, ways: int) -> None:
        super().__init__(backbone, settings, ways)
        contents = settings.heads * settings.slot_width
        self.norm = nn.LayerNorm(backbone.width)
        self.controller = nn.LSTMCell(backbone.width + ways, settings.hidden)
        self.keys, self.additions = (nn.Linear(settings.hidden, contents) for _ in range(2))
        self.gates = nn.Linear(settings.hidden, settings.heads)
        self.output = nn.Linear(settings.hidden + contents, ways)

    def adapt(self, support: Support) -> State:
        return self.watch(support.inputs, support.labels, support.seeds)[0]

    def predict(self, state: State, query: Tensor) -> Tensor:
        """Every query is the step that follows the support set, so none sees another."""
        return self._step(state, query)[-1]

    def loss(self, episodes: Episodes) -> Outcome:
        """As in the paper, all the examples make one sequence, with a loss at every step."""
        support = episodes.support
        examples = torch.cat([support.inputs, episodes.query], dim=1)
        labels = torch.cat([support.labels, episodes.answers], dim=1)
        logits = self.watch(examples, labels, support.seeds)[1]
        return Outcome(cross_entropy(logits, labels), logits[:, support.labels.shape[1] :])

    def watch(
        self, examples: Tensor, labels: Tensor, seeds: tuple[int, ...]
    ) -> tuple[State, Tensor]:
        """The state after the shuffled examples, and each one's logits before its label is told."""
        settings, tasks = self.settings, len(examples)
        zeros = partial(examples.new_zeros, tasks)
        state = State(
            hidden=zeros(settings.hidden),
            cell=zeros(settings.hidden),
            memory=zeros(settings.slots, settings.slot_width),
            usage=zeros(settings.slots),
            reads=zeros(settings.heads, settings.slots),
            label=zeros(self.ways),
        )
        real, logits = labels != PADDING, []
        order, padded = shuffled(real, seeds), not real.all()
        rows = torch.arange(tasks, device=order.device)
        for position in order.T:
            *seen, found = self._step(state, examples[rows, position, None])
            after = self._write(state, labels[rows, position], *(each[:, 0] for each in seen))
            if padded:
                after = _kept(real[rows, position], after, state)
            state = after
            logits.append(found)
        return state, torch.cat(logits, dim=1).take_along_dim(order.argsort(1)[..., None], 1)

    def _step(self, state: State, examples: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For `examples` [task, n, width], each alone: hidden state, cell, read weights, logits."""
        tasks, count = examples.shape[:2]
        label, *before = (
            each.repeat_interleave(count, 0) for each in (state.label, state.hidden, state.cell)
        )
        given = torch.cat([self.norm(examples).flatten(0, 1), label], dim=1)
        hidden, cell = (each.view(tasks, count, -1) for each in self.controller(given, before))
        keys = self.keys(hidden).tanh().view(tasks, count * self.settings.heads, -1)
        reads = (self.settings.sharpness * cosines(keys, state.memory + 1e-6)).softmax(-1)
        read = (reads @ state.memory).view(tasks, count, -1)
        logits = self.output(torch.cat([hidden, read], dim=-1))
        return hidden, cell, reads.unflatten(1, (count, -1)), logits

    def _write(
        self, state: State, labels: Tensor, hidden: Tensor, cell: Tensor, reads: Tensor
    ) -> State:
        """Each head writes to the slots that it last read, or to a least-used one."""
        settings = self.settings
        least = state.usage.argsort(dim=1, stable=True)[:, : settings.heads]
        unused = F.one_hot(least, settings.slots).to(hidden)
        writes = unused.lerp(state.reads, self.gates(hidden).sigmoid()[..., None])
        added = self.additions(hidden).tanh().unflatten(1, (settings.heads, -1))
        memory = torch.baddbmm(state.memory * (1 - unused[:, 0, :, None]), writes.mT, added)
        usage = settings.usage_decay * state.usage + (reads + writes).detach().sum(1)
        label = F.one_hot(labels.clamp(min=0), self.ways).to(hidden)
        return State(hidden, cell, memory, usage, reads, label)


def _kept(moves: Tensor, after: State, before: State) -> State:
    """`after` for the tasks where `moves`, and `before` for the others."""
    pairs = zip(after, before, strict=True)
    return State(*(new.where(moves.view(-1, *[1] * (new.ndim - 1)), old) for new, old in pairs))


def shuffled(real: Tensor, seeds: tuple[int, ...]) -> Tensor:
    """Positions [task, step]: the real examples in an order of the task's own, then the padding."""
    orders = [
        np.append(np.random.default_rng(seed).permutation(row.nonzero()[0]), (~row).nonzero()[0])
        for row, seed in zip(real.cpu().numpy(), seeds, strict=True)
    ]
    return upload(np.array(orders), real.device)
