"""Pre-training, in the shape of a method so that the one training loop runs it."""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...tasks.episodes import Episodes, Support
from ..backbones.backbone import Backbone
from ..backbones.columns import Columns
from ..layers import mlp
from ..method import Outcome
from ..metric.protonet import ProtoNet, ProtoNetSettings
from ..solvers import cosines
from .losses import contrast, distillation, mixed, reversed_gradient, turned
from .settings import Objective

_HIDDEN, _PROJECTION = 256, 128
_COSINE_SCALE = 10.0
_EXCLUDED = -1e4  # Not infinite, or a target of zero would make its loss NaN.


class CosineHead(nn.Linear):
    """Each class has a learnt scale in place of its weights' length."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__(width, classes, bias=False)
        self.scales = nn.Parameter(torch.full((classes,), _COSINE_SCALE))

    def forward(self, features: Tensor) -> Tensor:
        return self.scales * cosines(features, self.weight)


class Pretraining(ProtoNet):
    """Trains a head over all training classes; validates by cosine nearest centroid.

    A task's queries are its batch, twice over for the contrastive loss, and its unlabelled
    images are the target domain's. `sources` [class] numbers each class's source.
    """

    sources: Tensor

    def __init__(self, backbone: Backbone, objective: Objective, sources: Tensor) -> None:
        super().__init__(backbone, ProtoNetSettings(normalize=True), len(sources))
        self.objective, width = objective, backbone.map_shape[-1]
        tasks = sources if objective.sharing else torch.zeros_like(sources)
        self.register_buffer("sources", tasks, persistent=False)
        self._columns = int(sources.max()) + 1 if objective.has_columns else 1
        head = CosineHead if objective.head == "cosine" else nn.Linear
        self.head = head(width // self._columns, len(sources))
        if objective.rotation:
            self.turn_head = mlp(width, _HIDDEN, 4)
        if objective.contrastive:
            self.projector = mlp(width, _HIDDEN, _PROJECTION)
        if objective.target:
            self.domain_head = mlp(width, _HIDDEN, 1)
        self.teacher: Callable[[Tensor, Tensor], Tensor] | None = None
        """A method of the earlier generation, so that its weights are not counted as these."""

    def embed(self, episodes: Episodes) -> Episodes:
        return episodes  # The loss mixes and turns the images first.

    def adapt(self, support: Support) -> Tensor:
        return super().adapt(replace(support, inputs=self._averaged(support.inputs)))

    def predict(self, state: Tensor, query: Tensor) -> Tensor:
        return super().predict(state, self._averaged(query))

    def loss(self, episodes: Episodes) -> Outcome:
        support = episodes.support
        target = episodes.query[:, :0] if support.unlabelled is None else support.unlabelled
        batches = zip(episodes.query, episodes.answers, target, support.seeds, strict=True)
        losses, logits = zip(*(self._batch_loss(*batch) for batch in batches), strict=True)
        return Outcome(torch.stack(losses), torch.stack(logits))

    @torch.no_grad()
    def teach(self, images: Tensor, labels: Tensor) -> Tensor:
        return self._logits(self._averaged(self.backbone(images)), labels)

    def _batch_loss(
        self, images: Tensor, labels: Tensor, target: Tensor, seed: int
    ) -> tuple[Tensor, Tensor]:
        given, views = self.objective, 2 if self.objective.contrastive else 1
        (first, *_), labels = images.chunk(views), labels[: len(labels) // views]
        inputs, wanted = self._mixed(first, labels, seed)
        # Unmixed, the first view serves the labels and the contrast at once.
        is_mixed = inputs is not first
        others = images if is_mixed and given.contrastive else images[len(first) :]
        rotated, turns = turned(first) if given.rotation else (first[:0], labels)
        parts = [inputs, others, rotated, target]
        whole = self._averaged(self.backbone.embed_tasks(torch.cat(parts)[None], None, (seed,))[0])
        features, contrasted, of_rotated, of_target = whole.split([len(part) for part in parts])

        logits = self._logits(features, labels)
        loss = given.labels * F.cross_entropy(logits, wanted)
        if self.teacher:
            taught = distillation(logits, self.teacher(inputs, labels), given.temperature)
            loss = (loss + taught) / 2
        if given.rotation:
            loss = loss + given.rotation * F.cross_entropy(self.turn_head(of_rotated), turns)
        if given.contrastive:
            pairs = self.projector(contrasted if is_mixed else torch.cat([features, contrasted]))
            loss = loss + given.contrastive * contrast(*pairs.chunk(2))
        if given.target:
            loss = loss + self._domain_loss(features, of_target)
        if isinstance(network := self.backbone.network, Columns) and given.sharing == "soft":
            loss = loss + given.tie * network.disagreement()
        return loss, logits.repeat(views, 1)

    def _mixed(self, images: Tensor, labels: Tensor, seed: int) -> tuple[Tensor, Tensor]:
        """The images, and their targets [image, class], smoothed within their own source."""
        given, own = self.objective, self._own(labels).to(images)
        targets = F.one_hot(labels, len(self.sources)).to(images)
        targets = targets.lerp(own / own.sum(1, keepdim=True), given.label_smoothing)
        return mixed(images, targets, given.mixup, given.cutmix, seed)

    def _own(self, labels: Tensor) -> Tensor:
        """[image, class]: the classes of each image's task."""
        return self.sources[labels, None] == self.sources

    def _logits(self, features: Tensor, labels: Tensor) -> Tensor:
        if self._columns > 1:
            column = self.sources[labels, None, None]
            features = features.unflatten(1, (self._columns, -1)).take_along_dim(column, 1)[:, 0]
        return self.head(features).masked_fill(~self._own(labels), _EXCLUDED)

    def _domain_loss(self, source: Tensor, target: Tensor) -> Tensor:
        both = torch.cat([source, target])
        scores = self.domain_head(reversed_gradient(both, self.progress, self.objective.adversary))
        is_target = torch.arange(len(both), device=both.device) >= len(source)
        return F.binary_cross_entropy_with_logits(scores[:, 0], is_target.to(scores))

    def _averaged(self, features: Tensor) -> Tensor:
        """Over the positions, if the backbone gives maps."""
        return self.backbone.local(features).mean(-2)
