"""Classifiers on a frozen CLIP, whose text tower turns a class's name into a prototype."""

import math
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from ...tasks.episodes import Support
from ..adam import Adam
from ..method import Method, MethodSettings, cross_entropy
from ..optimisation.inner_loop import gradients
from ..randomness import seeded
from ..solvers import cosines

_SCALE = 100
_CONTEXT_STD, _WARM_RATE, _DECAY = 0.02, 1e-5, 5e-4


class ZeroShotCLIPSettings(MethodSettings):
    name: str = "clip-zero-shot"


class ZeroShotCLIP(Method):
    """A query belongs to the class whose prompt is nearest (Radford et al., 2021)."""

    Settings: ClassVar[type[MethodSettings]] = ZeroShotCLIPSettings
    family = "semantic"
    needs_frozen_backbone = needs_semantics = needs_clip = True
    differentiable = uses_support = False
    sweep_space: ClassVar[dict[str, Any]] = {
        "semantics.prompt": ["{}", "a photo of a {}.", "a low resolution photo of a {}."]
    }

    def adapt(self, support: Support) -> Any:
        return support.meanings

    def predict(self, state: Any, query: Tensor) -> Tensor:
        return _SCALE * cosines(query, state)


class TipAdapterSettings(MethodSettings):
    name: str = "tip-adapter"
    alpha: NonNegativeFloat = 1
    """The cache's weight."""
    beta: PositiveFloat = 5.5
    """Its sharpness."""
    steps: int = Field(0, ge=0, le=100_000)
    """Of Adam on the cache's keys, which makes it Tip-Adapter-F."""
    lr: PositiveFloat = 1e-3


class Cache(NamedTuple):
    texts: Tensor
    keys: Tensor
    """[task, example, width]"""
    values: Tensor
    """[task, example, way]"""


class TipAdapter(ZeroShotCLIP):
    """Adds a vote of the similar support images to zero-shot CLIP (Zhang et al., 2022)."""

    Settings = TipAdapterSettings
    uses_support = takes_others = True
    sweep_space = {"method.alpha": {"log_uniform": [0.5, 30]}, "method.beta": {"uniform": [1, 10]}}

    def adapt(self, support: Support) -> Cache:
        members = support.members.mT.to(support.inputs)
        # A class with more examples would otherwise get more votes.
        shots = members.sum(1, keepdim=True)
        values = members * shots.mean(2, keepdim=True) / shots
        cache = Cache(support.meanings, F.normalize(support.inputs.detach(), dim=-1), values)

        def loss(at: dict[str, Tensor]) -> Tensor:
            logits = self.predict(cache._replace(keys=at["keys"]), support.inputs)
            return cross_entropy(logits, support.labels).sum()

        optimizer = Adam([cache.keys], self.settings.lr)
        for _ in range(self.settings.steps):
            optimizer.step(gradients({"keys": cache.keys}, loss, through=False))
        return cache

    def predict(self, state: Cache, query: Tensor) -> Tensor:
        affinity = F.normalize(query, dim=-1) @ state.keys.mT
        votes = (self.settings.beta * (affinity - 1)).exp() @ state.values
        # Names live in CLIP's space, which comes first. The cache compares all the features.
        own = query[..., : state.texts.shape[-1]]
        return super().predict(state.texts, own) + self.settings.alpha * votes


class CoOpSettings(MethodSettings):
    name: str = "coop"
    context: int = Field(16, ge=1, le=64)
    """The learnt vectors before a class's name."""
    epochs: PositiveInt | None = None
    """Default: the paper's 50 for one shot, 100 for up to four, and else 200."""
    batch: PositiveInt = 32
    lr: PositiveFloat = 0.002


class CoOp(ZeroShotCLIP):
    """Learns the words of the prompt on the support set (Zhou, Yang, Loy and Liu, 2022)."""

    Settings = CoOpSettings
    reads_tokens = uses_support = True
    sweep_space = {"method.context": [4, 16], "method.lr": {"log_uniform": [5e-4, 1e-2]}}

    def adapt(self, support: Support) -> Tensor:
        texts = []
        for task, seed in enumerate(support.seeds):
            with seeded(seed, torch.device("cpu")):
                texts.append(self._learn(support.meanings[task], *support.examples(task)))
        return torch.stack(texts)

    def _learn(self, tokens: Tensor, features: Tensor, labels: Tensor) -> Tensor:
        """The text features [way, width] under the learnt context."""
        given, backbone, shots = self.settings, self.backbone.core, len(labels) / len(tokens)
        towers: Any = backbone.network
        epochs = given.epochs or (50 if shots < 2 else 100 if shots <= 4 else 200)
        context = (_CONTEXT_STD * torch.randn(given.context, towers.token_width)).to(features)
        optimizer = torch.optim.SGD([context.requires_grad_()], momentum=0.9, weight_decay=_DECAY)

        def texts() -> Tensor:
            with backbone.precise(features):
                return towers.prompted(tokens, context).to(features)

        for epoch in range(epochs):
            rate = given.lr * (1 + math.cos(math.pi * epoch / epochs)) / 2
            optimizer.param_groups[0]["lr"] = rate if epoch else _WARM_RATE
            for batch in torch.randperm(len(labels)).split(given.batch):
                with torch.enable_grad():
                    loss = F.cross_entropy(self.predict(texts(), features[batch]), labels[batch])
                    (context.grad,) = torch.autograd.grad(loss, context)
                optimizer.step()
        return texts().detach()
