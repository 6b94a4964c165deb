"""Matching Networks (Vinyals et al., 2016)."""

from dataclasses import replace

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn

from ...tasks.episodes import Support
from ..backbones.backbone import Backbone
from ..layers import both_ways
from ..method import Method, MethodSettings
from ..solvers import cosines


class MatchingSettings(MethodSettings):
    name: str = "matching"
    full_context: bool = True
    reads: int = Field(3, ge=1, le=1000)
    """How often a query attends to the support set, with `full_context`."""
    scale: PositiveFloat = 20
    """Multiplies the cosines. Without it the attention is nearly flat."""


class Matching(Method):
    """A query takes the labels of the support examples, weighted by attention."""

    Settings = MatchingSettings
    family = "metric"
    sweep_space = Method.sweep_space | {"method.scale": {"log_uniform": [5, 100]}}
    settings: MatchingSettings

    def __init__(self, backbone: Backbone, settings: MatchingSettings, ways: int) -> None:
        super().__init__(backbone, settings, ways)
        if settings.full_context:
            width = backbone.width
            self.context = nn.LSTM(width, width, batch_first=True, bidirectional=True)
            self.reader = nn.LSTMCell(2 * width, width)

    def adapt(self, support: Support) -> Support:
        """With each example's embedding in the context of the others."""
        if not self.settings.full_context:
            return support
        context = both_ways(self.context, support.inputs, support.mask)[0]
        return replace(support, inputs=support.inputs + context)

    def predict(self, state: Support, query: Tensor) -> Tensor:
        if self.settings.full_context:
            query = self.read(state, query)
        # A softmax of these sums each class's share of the attention.
        return state.class_logsumexp(self.settings.scale * cosines(query, state.inputs))

    def read(self, support: Support, query: Tensor) -> Tensor:
        """Each query's embedding after it has attended to the support set. None sees another."""
        hidden, cell = query, torch.zeros_like(query).flatten(0, 1)
        for _ in range(self.settings.reads):
            scores = (hidden @ support.inputs.mT).masked_fill(~support.mask[:, None], -torch.inf)
            given = torch.cat([query, scores.softmax(-1) @ support.inputs], dim=-1)
            output, cell = self.reader(given.flatten(0, 1), (hidden.flatten(0, 1), cell))
            hidden = output.view_as(query) + query
        return hidden
