"""How a job's model is trained: pre-training, fitting the parts, and meta-training."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch

from ..data_prep.files import Place
from ..data_prep.progress import Event, Report, silent
from ..data_prep.several import source_and_class
from ..methods.backbones.backbone import Backbone
from ..methods.method import Method
from ..methods.optimisation.descent import Descent
from ..methods.parts.base import Base
from ..methods.parts.composition import Composed
from ..methods.pretraining.objective import Pretraining
from ..methods.randomness import seeded
from ..tasks.augment import to_grey
from ..tasks.devices import upload
from ..tasks.draws import Sampler
from ..tasks.episodes import Episodes
from .checkpoints import Position
from .features import feature_fetch, features_of
from .group import Group
from .loop import train
from .update import Updater

if TYPE_CHECKING:
    from .job import Job


class Stages:
    """One worker's way through them. `positions` holds where each has ended, by name."""

    def __init__(self, job: "Job", folder: Place, group: Group, report: Report) -> None:
        self._job, self._recipe, self._pool = job, job.recipe, job.training_pool
        self._folder, self._group, self._report = folder / "checkpoints", group, report
        self.method = job.untrained(job.recipe.seed).to(group.device)
        self.positions: dict[str, Position] = {}

    def pretrain(self) -> "Stages":
        recipe, backbone, teacher = self._recipe, self.method.backbone.core, None
        for generation, name in enumerate(recipe.pretrain.stage_names):
            # A network of its own, since a teacher must outlast the next generation's start.
            student = self._job.untrained(recipe.seed + generation).backbone.core
            student.give_maps(backbone.maps)
            # Weights that a plug-in has frozen itself stay so.
            objective = self._objective(student.thaw() if student.frozen else student, generation)
            objective.teacher = teacher and teacher.eval().teach
            self._train(name, Updater(objective, recipe.pretrain, self._batches, self._group))
            backbone.load_state_dict(student.state_dict())
            teacher = objective
        return self

    def complete(self) -> Method:
        """All the stages. It returns the method."""
        method, recipe = self.pretrain().method, self._recipe
        if recipe.frozen:
            method.backbone.freeze()
        if isinstance(method, Composed) and method.needs_fitting:
            self._fit(method)
        if recipe.train.steps:
            updater = meta_trainer(self._job, method, self._group, self._report)
            self._train("train", updater, self._compiling())
        return method

    def _train(self, name: str, updater: Updater, compiling: Descent | None = None) -> None:
        val = self._job.val if updater.stage.val_episodes else None
        self.positions[name] = train(name, updater, val, self._folder, self._report, compiling)

    def _objective(self, backbone: Backbone, generation: int) -> Pretraining:
        names = [source_and_class(name)[0] for name in self._pool.classes]
        order = {name: number for number, name in enumerate(dict.fromkeys(names))}
        sources = torch.tensor([order[name] for name in names]).repeat_interleave(self._pool.turns)
        settings = self._recipe.pretrain.model_copy(update={"head": self._recipe.pretraining_head})
        with seeded(self._recipe.seed + 1 + generation, torch.device("cpu")):
            return Pretraining(backbone, settings, sources).to(self._group.device)

    def _batches(self, indices: Sequence[int]) -> Episodes:
        def load(sampler: Sampler) -> Episodes:
            images = partial(sampler.pool.images, device=self._group.device)
            return sampler.load(indices, images, self._recipe.pretrain.augment)

        assert self._job.batches
        batches = load(self._job.batches)
        if not self._job.target:
            return batches
        unlabelled = load(self._job.target).query
        if batches.query.shape[2] == 1:
            unlabelled = to_grey(unlabelled)
        unlabelled = unlabelled.expand(-1, -1, *batches.query.shape[2:])
        return replace(batches, support=replace(batches.support, unlabelled=unlabelled))

    def _fit(self, method: Composed) -> None:
        recipe, pool, group = self._recipe, self._pool, self._group
        items = pool.evenly(recipe.features.examples, recipe.train_shape.labelled_share)
        features = features_of(method.eval().backbone, pool, np.unique(items), group, self._report)
        semantics = None
        if pool.meanings is not None:
            semantics = upload(pool.meanings.repeat(pool.turns, 0), group.device)
        self._report(Event("fit parts", 0, 1))
        if group.leads:  # Alone, since two GPUs would not reach the same weights.
            base = features(items)
            method.fit(Base(base, None if semantics is None else semantics.to(base)), recipe.seed)
        for part in filter(None, (method.transforms, method.augmenter)):
            for tensor in part.state_dict().values():
                group.sum(tensor if group.leads else tensor.zero_())
        self._report(Event("fit parts", 1, 1))

    def _compiling(self) -> Descent | None:
        stage = self._recipe.train
        # Uneven shots would compile anew for each size of support set.
        uneven = self._recipe.train_shape.fewest_shots
        if stage.compile is False or self._group.device.type != "cpu" or uneven:
            return None
        return self.method.compile_for(stage.steps * stage.meta_batch, forced=bool(stage.compile))


def meta_trainer(job: "Job", method: Method, group: Group, report: Report = silent) -> Updater:
    stage, tasks = job.recipe.train, job.tasks
    assert tasks
    if tasks.protocol.variable:
        stage = stage.model_copy(update={"micro_batch": 1})
    if method.backbone.frozen and not method.adapts_backbone:
        features = feature_fetch(
            method.backbone, {tasks: stage.steps * stage.meta_batch}, group, report
        )
        return Updater(method, stage, partial(tasks.load, fetch=features), group, True)
    images = partial(tasks.pool.images, device=group.device)
    return Updater(method, stage, partial(tasks.load, fetch=images, augment=stage.augment), group)
