"""MT-net (Lee and Choi, 2018)."""

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn

from ..backbones.backbone import Backbone
from ..method import Method
from .adapting import Adapting, AdaptingSettings
from .inner_loop import Weights, descend


class MTNetSettings(AdaptingSettings):
    name: str = "mt-net"
    inner_steps: int = Field(1, ge=1, le=1000)
    inner_lr: PositiveFloat = 0.4
    masks: bool = True
    """Without them it is the paper's T-net."""


class MTNet(Adapting):
    """Learns a transform after every layer, and which of its units take part in adapting."""

    Settings = MTNetSettings
    sweep_space = Method.sweep_space | {
        "method.inner_steps": {"integer": [1, 5]},
        "method.inner_lr": {"log_uniform": [0.01, 1]},
    }
    settings: MTNetSettings

    def __init__(self, backbone: Backbone, settings: MTNetSettings, ways: int) -> None:
        super().__init__(backbone, settings, ways)
        # A transform mixes units, which a grouped convolution's weights cannot express.
        layers = {
            name: len(layer.weight)
            for name, layer in self.named_modules()
            if isinstance(layer, nn.Linear | nn.Conv2d) and getattr(layer, "groups", 1) == 1
        }
        numbers = {name: number for number, name in enumerate(layers)}
        owners = {name: name.rpartition(".")[0] for name in self._learner}
        self._layer_of = {name: numbers[owner] for name, owner in owners.items() if owner in layers}
        self.transforms = nn.ParameterList(torch.eye(units) for units in layers.values())
        self.mask_logits = nn.ParameterList(torch.zeros(units) for units in layers.values())

    def _descend(self, images: Tensor, labels: Tensor, steps: int) -> Weights:
        start = {name: w for name, w in self._start().items() if name in self._layer_of}
        masks = [self.settings.inner_lr * self._mask(logits) for logits in self.mask_logits]
        rates = {
            name: masks[self._layer_of[name]].view(-1, *[1] * (weight.ndim - 1))
            for name, weight in start.items()
        }

        def loss(at: Weights) -> Tensor:
            return self._support_loss(self._transformed(at), images, labels)

        return self._transformed(descend(start, loss, steps, rates))

    def _mask(self, logits: Tensor) -> Tensor:
        """Zeros and ones, with the gradient of a two-way Gumbel-softmax."""
        if not self.settings.masks:
            return torch.ones_like(logits)
        if not self.training:  # A drawn or a rounded one can keep a whole class from being learnt.
            return logits.sigmoid()
        soft = torch.sigmoid(logits + torch.rand_like(logits).logit(1e-7))
        return soft.round() + (soft - soft.detach())

    def _transformed(self, weights: Weights) -> Weights:
        """T(Wx) is (TW)x, which leaves the network as it is."""
        return {
            name: torch.tensordot(self.transforms[self._layer_of[name]], weight, 1)
            for name, weight in weights.items()
        }
