"""Each term of pre-training against its formula, and the stages through a job."""

from copy import deepcopy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from scipy.special import softmax
from scipy.stats import entropy

from helpers import patterns, tiny, tiny_job, write_store
from metashot.data_prep.errors import UserError
from metashot.data_prep.several import Source, join
from metashot.methods.backbones.backbone import Preprocessing
from metashot.methods.backbones.columns import CrossStitch
from metashot.methods.backbones.factory import make_backbone
from metashot.methods.backbones.settings import BackboneSettings
from metashot.methods.pretraining import losses
from metashot.methods.pretraining.objective import CosineHead, Pretraining
from metashot.methods.pretraining.settings import Objective
from metashot.pipelines.evaluate import evaluate
from metashot.pipelines.extras import Extras
from metashot.pipelines.group import Group
from metashot.pipelines.job import Job
from metashot.pipelines.model import Model
from metashot.pipelines.recipe_files import load_recipe
from metashot.pipelines.stage_settings import Stage
from metashot.pipelines.update import Updater
from metashot.tasks.episodes import Episodes, Support

pytestmark = pytest.mark.usefixtures("float64")
SOURCES = torch.tensor([0, 0, 0, 1, 1])
LABELS = torch.tensor([0, 3, 2, 4, 1, 3, 0, 4])
BRIEF = {"pretrain.steps": 2, "pretrain.images": 8, "pretrain.val_episodes": 2, "train.steps": 0}


def objective(**settings):
    """In evaluation mode, so that an image's features do not depend on its batch."""
    torch.manual_seed(0)
    given = Objective(**{"label_smoothing": 0} | settings)
    inputs = Preprocessing(size=16, resize="", input_size=16, mean=[0.5], std=[0.3])
    columns = 2 if given.has_columns else 1, given.sharing == "cross-stitch"
    backbone = make_backbone(BackboneSettings(width=6), inputs, *columns)
    for weight in backbone.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    return Pretraining(backbone, given, SOURCES).eval()


def pictures(count=8, seed=0):
    return torch.rand(count, 1, 16, 16, generator=torch.Generator().manual_seed(seed))


def loss_of(method, images, labels=LABELS, target=None):
    support = Support(images[None, :0], labels[None, :0], 5, (7,), False, target)
    return method.loss(Episodes(support, images[None], labels[None])).loss[0]


def test_the_plain_loss_is_torch_s_smoothed_cross_entropy():
    method = objective(label_smoothing=0.2)
    logits = method.head(method.backbone(pictures()))
    expected = F.cross_entropy(logits, LABELS, label_smoothing=0.2)
    torch.testing.assert_close(loss_of(method, pictures()), expected)


def test_the_cosine_head_sees_only_angles():
    head, features = CosineHead(4, 3), torch.randn(5, 4)
    expected = 10 * torch.cosine_similarity(features[:, None], head.weight, dim=-1)
    torch.testing.assert_close(head(7 * features), expected)


@pytest.mark.parametrize(("mixup", "cutmix"), [(1, 0), (0, 1)])
def test_a_mixed_image_holds_each_class_in_the_share_of_its_target(mixup, cutmix):
    images = torch.eye(3)[..., None, None].expand(-1, -1, 16, 16)  # A colour for each class.
    made, targets = losses.mixed(images, torch.eye(3), mixup, cutmix, seed=3)
    torch.testing.assert_close(made.mean((2, 3)), targets)
    assert 0 < targets[0, 0] < 1
    assert (set(made.unique().tolist()) == {0, 1}) == bool(cutmix)
    assert torch.equal(losses.mixed(images, torch.eye(3), mixup, cutmix, seed=3)[0], made)


def test_rotation_adds_the_loss_of_naming_each_turn():
    method, images = objective(rotation=0.5), pictures()
    turns = np.array([0, 0, 1, 1, 2, 2, 3, 3])
    rotated = np.stack([np.rot90(i, k, (1, 2)) for i, k in zip(images.numpy(), turns, strict=True)])
    logits = method.turn_head(method.backbone(torch.tensor(rotated)))
    expected = loss_of(objective(), images) + 0.5 * F.cross_entropy(logits, torch.tensor(turns))
    torch.testing.assert_close(loss_of(method, images), expected)


@pytest.mark.parametrize("mixup", [0, 1])
def test_the_contrastive_loss_is_simclr_s_on_unmixed_views(mixup):
    method, views = objective(contrastive=1, labels=0, mixup=mixup), pictures(16)
    units = F.normalize(method.projector(method.backbone(views)))
    terms = []
    for one in range(16):
        scores = {k: (units[one] @ units[k] / 0.2).exp() for k in range(16) if k != one}
        terms.append(-(scores[(one + 8) % 16] / sum(scores.values())).log())
    torch.testing.assert_close(loss_of(method, views, LABELS.repeat(2)), sum(terms) / 16)


def test_distillation_is_half_cross_entropy_and_half_the_scaled_divergence():
    student, taught = objective(), 3 * torch.randn(8, 5)
    plain, logits = loss_of(student, pictures()), student.head(student.backbone(pictures()))
    student.teacher = lambda images, labels: taught
    soft = [softmax(each.detach().numpy() / 4, axis=1) for each in (taught, logits)]
    expected = plain / 2 + 16 * entropy(*soft, axis=1).mean() / 2
    torch.testing.assert_close(loss_of(student, pictures()), expected)


def test_a_new_network_learns_from_the_last_and_becomes_the_model(store, tmp_path, monkeypatch):
    teachers, teach = [], Pretraining.teach
    monkeypatch.setattr(Pretraining, "teach", lambda *a: teachers.append(a[0]) or teach(*a))
    job = tiny_job(store, changes=BRIEF | {"pretrain.distillations": 1})
    assert list(job.execute(tmp_path, Group()).stages) == ["pretrain", "distil-1"]
    first, second = (
        load_file(tmp_path / f"checkpoints/{name}-best.safetensors")
        for name in ("pretrain", "distil-1")
    )
    key = "backbone.network.0.0.weight"
    assert torch.equal(teachers[-1].state_dict()[key], first[f"weights/{key}"])
    assert not teachers[-1].training
    assert (first[f"weights/{key}"] - second[f"weights/{key}"]).abs().mean() > 0.05
    assert torch.equal(
        Model.load(tmp_path / "model").method.state_dict()[key], second[f"weights/{key}"]
    )


@pytest.mark.parametrize("sharing", ["hard", "soft"])
def test_each_source_has_a_head_and_with_soft_sharing_a_network_of_its_own(sharing):
    method, images, total = objective(sharing=sharing, tie=0.3), pictures(), 0
    network, inputs = method.backbone.network, method.backbone.inputs(images)
    for source, classes in enumerate((slice(0, 3), slice(3, 5))):
        mine = SOURCES[LABELS] == source
        features = (network.columns[source] if sharing == "soft" else network)(inputs[mine])
        logits = F.linear(features, method.head.weight[classes], method.head.bias[classes])
        total += F.cross_entropy(logits, LABELS[mine] - classes.start, reduction="sum") / 8
    if sharing == "soft":
        pairs = zip(*(column.parameters() for column in network.columns), strict=True)
        total += 0.3 * sum((a - b).square().sum() / 2 for a, b in pairs if a.ndim > 1)
    torch.testing.assert_close(loss_of(method, images), total)


def test_cross_stitch_units_mix_the_old_maps_quickly_and_without_decay():
    unit, maps = CrossStitch(2, 3), [torch.randn(4, 3, 2, 2) for _ in range(2)]
    torch.testing.assert_close(unit(maps)[1], 0.1 * maps[0] + 0.9 * maps[1])
    unit.shares.data.normal_()
    expected = torch.einsum("abc,bnchw->anchw", unit.shares.view(2, 2, 3), torch.stack(maps))
    torch.testing.assert_close(torch.stack(unit(maps)), expected)

    method = objective(sharing="cross-stitch")
    stage = Stage(steps=1, optimizer="sgd", momentum=0, lr=0.01, weight_decay=0.5)
    updater, before = Updater(method, stage, None, Group()), deepcopy(method.state_dict())
    loss_of(method, pictures()).backward()
    updater.apply(0)
    shares = method.get_parameter(key := "backbone.network.stitches.0.shares")
    assert shares.grad.abs().min() > 0
    torch.testing.assert_close(shares, before[key] - 0.1 * shares.grad)


def test_the_domain_head_descends_and_the_backbone_ascends_on_dann_s_schedule():
    method, source, target = objective(target="given", labels=0), pictures(), pictures(seed=1)
    method.progress, factor = 0.1, 2 / (1 + np.exp(-1)) - 1
    weights = method.domain_head[0].weight, method.backbone.network[0][0].weight
    scores = method.domain_head(method.backbone(torch.cat([source, target])))[:, 0]
    plain = F.binary_cross_entropy_with_logits(scores, torch.arange(16).ge(8).to(scores))
    head, backbone = torch.autograd.grad(plain, weights)
    found = torch.autograd.grad(loss_of(method, source, target=target[None]), weights)
    torch.testing.assert_close(found, (head, -factor * backbone))


def test_target_images_are_never_those_of_an_evaluation(store, tmp_path):
    other = patterns(5, 12, seed=9)
    target = write_store(tmp_path / "target", [*patterns(25, 12), *other])
    recipe = load_recipe("demo", tiny(changes=BRIEF | {"pretrain.target": "given"}))
    job = Job(recipe, store, store.manifest.split, Extras(target=target.folder))
    drawn = job.target.pool.image_ids()[job.target.draw(range(300)).query]
    held_out = np.concatenate([job.exam.pools[0].image_ids(), job.val.pool.image_ids()])
    assert not np.isin(drawn, held_out).any()
    assert len(np.unique(drawn)) == len(target) - len(held_out)

    job.execute(tmp_path, Group())
    assert "unlabelled images" in job.subject.pretraining
    used = write_store(tmp_path / "used", other, classes=list("vwxyz"))
    with pytest.raises(UserError, match="trained or validated on 60 test images"):
        evaluate(tmp_path / "model", used.folder)


def test_a_model_with_columns_is_saved_and_scored_on_each_source(store, tmp_path):
    names = [f"other {number}" for number in range(25)]
    other = write_store(tmp_path / "other", patterns(25, 12, seed=5), classes=names)
    both = join([Source(each, each.manifest.split) for each in (store, other)])
    changes = BRIEF | {"pretrain.sharing": "cross-stitch", "data.source": ["a", "b"]}
    found = Job(load_recipe("demo", tiny(changes=changes)), *both).execute(tmp_path, Group())
    assert len(found.marks.scores) == 2
    assert Model.load(tmp_path / "model").method.backbone.parts == [8, 8]


def test_mixed_precision_rounds_in_training_alone_and_only_where_that_is_quicker(monkeypatch):
    torch.set_default_dtype(torch.float32)
    backbone, images = objective().backbone, pictures()
    exact = [deepcopy(backbone).train(mode)(images) for mode in (False, True)]
    backbone.precision = "mixed"
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    assert torch.equal(deepcopy(backbone).train()(images), exact[1])
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    assert torch.equal(backbone.eval()(images), exact[0])
    assert 0 < (backbone.train()(images) - exact[1]).abs().mean() < 0.1
