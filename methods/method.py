"""The interface of a few-shot method."""

from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data_prep.errors import UserError
from ..data_prep.schema import Schema
from ..tasks.episodes import PADDING, Episodes, Support
from .backbones.backbone import Backbone
from .optimisation.descent import Descent


class MethodSettings(Schema):
    """A method's `method.*` recipe keys."""

    name: str


class Outcome(NamedTuple):
    loss: Tensor
    """[task]"""
    logits: Tensor
    """[task, query, way]"""


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Each task's mean loss [task], from `logits` [task, example, way], leaving out padding."""
    losses = F.cross_entropy(
        logits.flatten(0, 1), labels.flatten(), ignore_index=PADDING, reduction="none"
    )
    return losses.view(labels.shape).sum(1) / (labels != PADDING).sum(1)


def accuracy(logits: Tensor, answers: Tensor) -> Tensor:
    """The share of each task's queries that are right: [task]."""
    return (logits.argmax(-1) == answers).double().mean(1)


class Method(nn.Module):
    """A backbone, and a way to turn a support set into a classifier. All calls take many tasks."""

    Settings: ClassVar[type[MethodSettings]] = MethodSettings
    family: ClassVar[str]
    adapts_backbone: bool = False
    """Whether `adapt` and `predict` take images. Otherwise they take the backbone's features."""
    needs_frozen_backbone: ClassVar[bool] = False
    needs_maps: ClassVar[bool] = False
    """Whether the features are whole maps, which `backbone.local` takes apart."""
    uses_unlabelled: ClassVar[bool] = False
    """Whether it reads `Support.unlabelled`."""
    fixed_ways: ClassVar[bool] = False
    """Whether it can only classify among as many ways as it was built for."""
    needs_semantics: ClassVar[bool] = False
    """Whether it reads `Support.semantics`."""
    uses_support: ClassVar[bool] = True
    needs_clip: ClassVar[bool] = False
    takes_others: ClassVar[bool] = False
    """Whether it takes `backbone.others` although it `needs_clip`."""
    reads_tokens: ClassVar[bool] = False
    """Whether the semantics are to be the tokens of a class's name."""
    differentiable: ClassVar[bool] = True
    """Whether training can learn through it."""
    default_transforms: ClassVar[tuple[str, ...]] = ()
    """This and the next are what a recipe gets unless it says otherwise."""
    default_head: ClassVar[str] = "linear"
    training_settings: ClassVar[tuple[str, ...]] = ()
    """The settings that make no difference once it is trained."""
    lessons: ClassVar[tuple[int, int]] = (80, 3)
    """The updates, and the tasks in each, in which it learns the contract's easy problem."""
    sweep_space: ClassVar[dict[str, Any]] = {
        "train.lr": {"log_uniform": [1e-4, 1e-2]},
        "train.meta_batch": [2, 4, 8, 16],
    }
    """What `metashot sweep` ranges over, unless the recipe has a `sweep.space`."""

    def __init__(self, backbone: Backbone, settings: Any, ways: int) -> None:
        super().__init__()
        self.backbone, self.settings, self.ways = backbone, settings, ways
        if self.needs_frozen_backbone:
            backbone.freeze()
        if self.needs_maps:
            backbone.give_maps(True)
            if backbone.map_shape[:2] == (1, 1):
                raise UserError(
                    f"{settings.name} compares the positions of a map, and this backbone's has "
                    "only one. Train it with fewer backbone.poolings, or on larger images."
                )
        self.progress = 0.0
        """The fraction of its training stage that is done."""

    @classmethod
    def poolings(cls, side: int) -> int:
        """How often Conv4 and ResNet-12 halve images of this side, unless the recipe says."""
        return 3 if cls.needs_maps and side < 64 else 4

    def expect_classes(self, count: int) -> None:
        """Called once it is built, with the number of training classes. See `Support.classes`."""

    def expect_semantics(self, width: int) -> None:
        """Called next, if it `needs_semantics`, with the width of a class's vector."""

    @classmethod
    def adapts(cls, settings: Any) -> bool:
        """What `adapts_backbone` is with these settings."""
        return cls.adapts_backbone

    @classmethod
    def uses_names(cls, settings: Any) -> bool:
        """Whether, with these settings, it needs the semantics of the classes that it tests."""
        return cls.needs_semantics

    @property
    def synthetic_examples(self) -> int:
        """How many it adds to each class's support."""
        return 0

    def synthesised(self, support: Support) -> tuple[Tensor, Tensor] | None:
        """To be drawn: the support as the classifier sees it, and [task, way, sample, width]."""
        return None

    @classmethod
    def is_transductive(cls, settings: Any) -> bool:
        """Whether, with these settings, a query's logits can depend on the other queries."""
        return False

    @property
    def transductive(self) -> bool:
        return self.is_transductive(self.settings)

    def embed(self, episodes: Episodes) -> Episodes:
        """Turn episodes of images into what `adapt`, `predict` and `loss` take."""
        return episodes if self.adapts_backbone else self._embedded(episodes)

    def _embedded(self, episodes: Episodes) -> Episodes:
        support = episodes.support
        parts = [support.inputs, episodes.query]
        if self.uses_unlabelled and support.unlabelled is not None:
            parts.append(support.unlabelled)
        images, sizes = torch.cat(parts, dim=1), [part.shape[1] for part in parts]
        real = F.pad(support.mask, (0, sum(sizes[1:])), value=True)
        features = self.backbone.embed_tasks(
            images, real if support.padded else None, support.seeds
        )
        given, query, *rest = features.split(sizes, dim=1)
        return episodes.with_inputs(given, query, rest[0] if rest else None)

    def compile_for(self, tasks: int, forced: bool) -> Descent | None:
        """Before training on a CPU: turn compilation on if `tasks` repay it, and say for what."""
        return None

    def batches_on(self, device: torch.device) -> bool:
        """Whether a method that adapts the backbone takes unpadded tasks there as one batch.

        Its `loss` must then need no random number and no value from the device.
        """
        return False

    def calibrate(self, batches: Iterable[Tensor]) -> None:
        """Called once after training, with batches of training images [image, ...]."""

    def adapt(self, support: Support) -> Any:
        """All that `predict` needs to know about each task."""
        raise NotImplementedError

    def extend(self, state: Any, support: Support, known: int) -> Any:
        """The state for more classes. `state` is for the first `known`, and `support` holds all."""
        return self.adapt(support)

    def predict(self, state: Any, query: Tensor) -> Tensor:
        """Logits [task, query, way] for `query` [task, query, ...]."""
        raise NotImplementedError

    def loss(self, episodes: Episodes) -> Outcome:
        logits = self.predict(self.adapt(episodes.support), episodes.query)
        return Outcome(cross_entropy(logits, episodes.answers), logits)
