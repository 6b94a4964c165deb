"""The training loop and the scorer, in one process and without Ray."""

import json
from copy import deepcopy
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.utils import parameters_to_vector

from helpers import CPU, TINY_METHODS, marks, tiny_job
from metashot.data_prep.errors import UserError
from metashot.data_prep.store import Store
from metashot.methods.backbones.backbone import Backbone
from metashot.methods.backbones.convnets import conv4
from metashot.methods.backbones.settings import OWN
from metashot.methods.method import accuracy
from metashot.pipelines.checkpoints import load_checkpoint
from metashot.pipelines.features import feature_store
from metashot.pipelines.group import Group
from metashot.pipelines.model import Model
from metashot.pipelines.scoring import score
from metashot.pipelines.stage_settings import Stage
from metashot.pipelines.update import Updater, rate_at
from metashot.tasks.pool import Pool
from metashot.tasks.sampler import EpisodeSampler

AUGMENTED = {"train.augment": {"crop": 1, "flip": True, "jitter": 0.2}}


def weights(folder):
    return load_file(folder / "model/weights.safetensors")


def updater_of(job, indices=lambda tasks: tasks, rank=0, workers=1):
    sampler = EpisodeSampler(job.training_pool, job.recipe.train_shape, 0)
    images = partial(sampler.pool.images, device=CPU)
    method, group = job.card.build(), Group(rank, workers)
    return Updater(method, job.recipe.train, lambda t: sampler.load(indices(t), images), group)


def gradient(updater):
    updater.accumulate(0)
    return parameters_to_vector(w.grad for w in updater.method.parameters() if w.requires_grad)


@pytest.mark.parametrize("method", TINY_METHODS)
def test_any_micro_batch_gives_the_same_weights_and_statistics(store, tmp_path, float64, method):
    for size in (8, 4, 3, 1):
        changes = {"train.steps": 2, "train.meta_batch": 8, "train.micro_batch": size}
        job = tiny_job(store, method, changes | ({} if method == "leo" else AUGMENTED))
        job.execute(tmp_path / str(size), Group())
        torch.testing.assert_close(
            weights(tmp_path / str(size)), weights(tmp_path / "8"), rtol=0, atol=1e-9
        )


def test_the_gradient_is_the_mean_over_all_tasks(store, float64):
    job = tiny_job(store, "maml", {"train.micro_batch": 3})
    each = [gradient(updater_of(job, lambda tasks, i=i: [i] * len(tasks))) for i in range(4)]
    assert not torch.allclose(each[0], each[1])
    torch.testing.assert_close(gradient(updater_of(job)), torch.stack(each).mean(0))


@pytest.mark.parametrize("workers", [2, 3, 4, 6])
def test_workers_share_four_tasks_once_and_weigh_them_exactly(store, float64, monkeypatch, workers):
    monkeypatch.setattr(Group, "sum", lambda group, values: values)
    job, loaded = tiny_job(store, "maml"), []
    shares = [
        gradient(updater_of(job, lambda tasks: loaded.extend(tasks) or tasks, rank, workers))
        for rank in range(workers)
    ]
    assert sorted(loaded) == [0, 1, 2, 3]
    torch.testing.assert_close(sum(shares), gradient(updater_of(job)), rtol=0, atol=1e-9)


@pytest.mark.parametrize("stage", ["pretrain", "train"])
def test_the_frozen_half_of_a_network_stays_fixed(store, tmp_path, monkeypatch, stage):
    def half_frozen(*arguments):
        network = conv4(*arguments)
        network[:2].requires_grad_(False)
        return network

    monkeypatch.setitem(OWN, "conv4", half_frozen)
    changes = {"train.steps": 0, "pretrain.images": 8, "pretrain.val_episodes": 0}
    job = tiny_job(store, "maml", changes | {f"{stage}.steps": 2, f"{stage}.weight_decay": 0.1})
    job.execute(tmp_path, Group())
    before, after = job.card.build().backbone, Model.load(tmp_path / "model").method.backbone
    pairs = zip(before.network[:4], after.network[:4], strict=True)
    assert [torch.equal(a[0].weight, b[0].weight) for a, b in pairs] == [True, True, False, False]


def test_running_statistics_follow_plain_batch_normalisation(store, float64):
    job = tiny_job(store, changes={"train.meta_batch": 1})
    updater, plain = updater_of(job), job.card.build()
    sampler = EpisodeSampler(job.training_pool, job.recipe.train_shape, 0)
    plain.backbone(sampler.pool.images(sampler.draw([0]).items[0], CPU))
    updater.accumulate(0)
    updater.apply(0)
    torch.testing.assert_close(updater.method.backbone.statistics(), plain.backbone.statistics())


def test_clipping_bounds_the_step(store):
    changes = {"train.optimizer": "sgd", "train.lr": 1, "train.clip_norm": 0.001}
    updater = updater_of(tiny_job(store, changes=changes))
    before = parameters_to_vector(updater.method.parameters())
    assert gradient(updater).norm() > 0.01
    updater.apply(0)
    moved = (parameters_to_vector(updater.method.parameters()) - before).norm().item()
    assert moved == pytest.approx(0.001 * 1.9, rel=0.01)  # Nesterov's first step is 1.9 gradients.


@pytest.mark.parametrize("schedule", ["cosine", "step"])
def test_schedules_equal_torch(schedule):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1)
    schedulers = torch.optim.lr_scheduler
    kinds = {"cosine": (schedulers.CosineAnnealingLR, 40), "step": (schedulers.StepLR, 8, 0.5)}
    kind, *settings = kinds[schedule]
    reference, stage = (
        kind(optimizer, *settings),
        Stage(steps=50, lr=0.1, schedule=schedule, warmup=0.2),
    )
    assert [rate_at(stage, step) for step in (0, 9)] == pytest.approx([0.01, 0.1])
    for step in range(10, 50):
        assert rate_at(stage, step) == pytest.approx(reference.get_last_lr()[0])
        optimizer.step()
        reference.step()


def interrupt_at(step):
    def report(event):
        if (event.stage, event.done) == ("train", step):
            raise KeyboardInterrupt

    return report


@pytest.mark.parametrize("method", ["protonet", "maml", "leo"])
def test_an_interrupted_job_continues_to_the_same_weights(store, tmp_path, method):
    job = tiny_job(store, method, {"train.steps": 10})
    whole = job.execute(tmp_path / "whole", Group())
    with pytest.raises(KeyboardInterrupt):
        job.execute(tmp_path / "cut", Group(), interrupt_at(5))
    events = []
    resumed = job.execute(tmp_path / "cut", Group(), events.append)
    points = [event.done for event in events if event.stage == "train" and event.metrics]
    assert points == list(range(1, 11))
    assert next(e.done for e in events if e.stage == "train" and not e.metrics) == 4
    assert marks(resumed) == marks(whole)
    assert resumed.stages["train"].best_step == whole.stages["train"].best_step
    lasts = (
        load_file(tmp_path / f"{n}/checkpoints/train-last.safetensors") for n in ("cut", "whole")
    )
    torch.testing.assert_close(*lasts, rtol=0, atol=0)


def test_checkpoints_also_follow_the_clock(store, tmp_path):
    job = tiny_job(store, changes={"train.validate_every": 4, "train.checkpoint_seconds": 1e-9})
    with pytest.raises(KeyboardInterrupt):
        job.execute(tmp_path, Group(), interrupt_at(3))
    last = tmp_path / "checkpoints/train-last.safetensors"
    assert load_checkpoint(last, job.card.build()).step == 3


def test_the_model_is_the_best_on_validation_not_the_last(store, tmp_path, monkeypatch):
    def spoil_the_last(updater, step):
        apply(updater, step)
        updater.method.backbone.network[0][0].weight.data *= step < 11

    events, apply = [], Updater.apply
    monkeypatch.setattr(Updater, "apply", spoil_the_last)
    job = tiny_job(store, changes={"train.steps": 12, "train.val_episodes": 30})
    with pytest.raises(KeyboardInterrupt):  # The best score must outlast a restart.
        job.execute(tmp_path, Group(), interrupt_at(11))
    position = job.execute(tmp_path, Group(), events.append).stages["train"]
    curve = {e.done: e.metrics["val_accuracy"] for e in events if "val_accuracy" in e.metrics}
    assert position.best_accuracy == max(curve.values()) > curve[12]
    val = EpisodeSampler(Pool(store, job.split, "val"), job.recipe.protocol, 0)
    saved = Model.load(tmp_path / "model").method
    assert score(saved, val, 30, Group()).accuracy == curve[position.best_step]


@pytest.mark.parametrize("episodes", [0, 4])
def test_training_reads_no_test_image_and_validation_alone_reads_its_own(
    store, tmp_path, monkeypatch, episodes
):
    read, gather = set(), Store.gather

    def spy(self, rows):
        if self is store and not (tmp_path / "model").exists():
            read.update(self.labels[rows].flat)
        return gather(self, rows)

    monkeypatch.setattr(Store, "gather", spy)
    changes = {f"{stage}.val_episodes": episodes for stage in ("pretrain", "train")}
    changes |= {"seed": 5 + episodes, "method.inner_lr": 0.1}
    tiny_job(store, "leo", changes).execute(tmp_path, Group())
    split = store.manifest.split
    allowed = {*split.train, *(split.val if episodes else ())}
    assert {store.manifest.classes[label] for label in read} == allowed


def test_a_nan_stops_before_the_update_and_keeps_the_checkpoint(store, tmp_path, monkeypatch):
    load = EpisodeSampler.load

    def poisoned(self, indices, *args, **kwargs):
        episodes = load(self, indices, *args, **kwargs)
        if self.pool.part == "train" and 9 in indices:
            episodes.query.fill_(torch.nan)
        return episodes

    monkeypatch.setattr(EpisodeSampler, "load", poisoned)
    job = tiny_job(store)
    with pytest.raises(UserError, match=r"before step 3 of train.*train-last"):
        job.execute(tmp_path, Group())
    method = job.card.build()
    assert load_checkpoint(tmp_path / "checkpoints/train-last.safetensors", method).step == 2
    assert parameters_to_vector(method.parameters()).isfinite().all()


def test_running_out_of_memory_names_the_settings(store, tmp_path, monkeypatch):
    monkeypatch.setattr(Backbone, "embed_tasks", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(UserError, match=r"Out of memory. Lower train.micro_batch"):
        tiny_job(store).execute(tmp_path, Group())


@pytest.mark.parametrize("episodes", [3, 200])
@pytest.mark.parametrize("frozen", [False, True])
def test_scoring_features_in_batches_equals_scoring_images_one_by_one(store, episodes, frozen):
    job = tiny_job(store, changes={"data.rotations": True})
    method = job.card.build().eval()
    if frozen:
        method.backbone.freeze()
    each = []
    for index in range(episodes):
        task = method.embed(
            job.exam.samplers[0].load(
                [index], partial(job.exam.samplers[0].pool.images, device=CPU)
            )
        )
        each.append(accuracy(method.loss(task).logits, task.answers).item())
    assert score(method, job.exam.samplers[0], episodes, Group()).accuracy == pytest.approx(
        sum(each) / episodes
    )


def test_nan_logits_are_an_error_not_a_score(store):
    job = tiny_job(store, "maml", {"method.inner_lr": 1e30, "method.inner_steps": 4})
    with pytest.raises(UserError, match="NaN logits"):
        score(job.card.build(), job.exam.samplers[0], 2, Group())


def test_features_are_cached_under_the_data_and_the_weights(store, monkeypatch):
    job = tiny_job(store)
    backbone, pool = job.card.build(11).backbone.freeze(), job.exam.samplers[0].pool
    first = feature_store(backbone, pool, Group())
    assert first.paths(torch.arange(3).numpy()) == store.paths(pool.rows[:3])
    others = [
        feature_store(job.card.build(12).backbone.freeze(), pool, Group()),
        feature_store(backbone, job.training_pool, Group()),
    ]
    assert first.folder not in [other.folder for other in others]
    monkeypatch.setattr(Backbone, "forward", lambda *_: pytest.fail("embedded again"))
    assert feature_store(backbone, pool, Group()).folder == first.folder


@pytest.mark.parametrize("method", TINY_METHODS)
def test_a_saved_model_gives_the_score_of_its_run(store, tmp_path, method):
    job = tiny_job(store, method)
    findings = job.execute(tmp_path, Group())
    model = Model.load(tmp_path / "model")
    before = deepcopy(model.method.state_dict())
    scored = score(model.method.train(), job.exam.samplers[0], 20, Group())
    assert scored.accuracy == marks(findings).accuracy
    torch.testing.assert_close(model.method.state_dict(), before, rtol=0, atol=0)
    inputs, pool = model.card.preprocessing, job.training_pool
    assert (inputs.size, inputs.resize) == (16, store.manifest.origin.resize)
    assert inputs.mean == pytest.approx(store.gather(pool.rows).mean((0, 1, 2)) / 255, abs=0.01)
    assert model.card.data_fingerprint == store.manifest.fingerprint
    found = {"train_seconds": findings.train_seconds, "temperature": model.card.temperature}
    assert model.card == job.card.model_copy(update=found)
    assert model.card.training_classes == store.manifest.split.train


def test_a_damaged_or_newer_model_is_refused(store, tmp_path):
    job = tiny_job(store)
    Model(job.card, job.card.build()).save(tmp_path / "model")
    (tmp_path / "model/weights.safetensors").write_bytes(b"cut short")
    with pytest.raises(UserError, match="cannot be read"):
        Model.load(tmp_path / "model")
    (tmp_path / "model/model.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(UserError, match="format version 99"):
        Model.load(tmp_path / "model")
