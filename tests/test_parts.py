"""Feature transforms, readouts and support augmenters, alone and in recipes."""

import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from sklearn.covariance import ShrunkCovariance
from sklearn.neighbors import NearestCentroid, NearestNeighbors
from sklearn.preprocessing import normalize

from helpers import CPU, marks, patterns, tiny, tiny_job, write_store
from metashot.data_prep.errors import UserError
from metashot.methods.backbones.backbone import Backbone, Preprocessing
from metashot.methods.backbones.convnets import conv4
from metashot.methods.backbones.readout import Readout, ReadoutSettings
from metashot.methods.parts.augmenter import AugmenterSettings
from metashot.methods.parts.base import Base, Shapes
from metashot.methods.parts.composition import AUGMENTERS
from metashot.methods.parts.transforms import TRANSFORMS, FeatureSettings
from metashot.methods.randomness import TaskNoise
from metashot.pipelines.evaluate import evaluate
from metashot.pipelines.group import Group
from metashot.pipelines.model import Model
from metashot.pipelines.recipe_files import load_recipe
from metashot.pipelines.run import run
from metashot.tasks.episodes import Support

WIDTH = 8
SPREAD = torch.tensor([1.0, 1.0, *[0.1] * 6])
"""Within a class, features vary along two axes and hardly along the rest."""


def transform(name, features):
    made = TRANSFORMS[name](features.shape[1], FeatureSettings(shrinkage=0.2))
    made.fit(features)
    return made


def test_the_fixed_transforms_equal_numpy_s_and_scikit_learn_s(float64):
    base, features = torch.randn(50, 4) @ torch.randn(4, 4) + 3, torch.randn(6, 4)
    centred = (features - base.mean(0)).numpy()
    np.testing.assert_allclose(transform("centre", base)(features), centred)
    np.testing.assert_allclose(transform("l2", base)(features), normalize(features))
    roots = np.sign(features.numpy()) * np.sqrt(abs(features.numpy()))
    np.testing.assert_allclose(transform("power", base)(features), roots, atol=1e-3)
    lengths = transform("whiten", base)(features).square().sum(1)
    np.testing.assert_allclose(
        4 * lengths, ShrunkCovariance(shrinkage=0.2).fit(base).mahalanobis(features)
    )


def test_the_learnt_transforms_start_as_the_identity_and_are_what_they_say():
    features = torch.randn(6, WIDTH)
    adapter, attention = (transform(name, features) for name in ("adapter", "attention"))
    assert all(torch.equal(each(features), features) for each in (adapter, attention))
    for weight in (*adapter.parameters(), *attention.parameters()):
        weight.data.normal_(0, 0.5)
    torch.testing.assert_close(adapter(features), features @ adapter(torch.eye(WIDTH)))
    gates = attention(features) / features
    assert 0 < gates.min() < gates.max() < 2
    assert (gates.std(0) > 0.01).all()


def backbone_of(network, side=32):
    inputs = Preprocessing(size=side, resize="", input_size=side, mean=[0.5] * 3, std=[0.25] * 3)
    return Backbone(network, inputs).eval()


@pytest.mark.parametrize("kind", ["conv4", "resnet10t", "test_vit"])
@torch.no_grad()
def test_layers_are_the_mean_maps_that_hooks_see(kind):
    options = {"img_size": 32} if kind == "test_vit" else {}
    network = conv4(3, 6) if kind == "conv4" else timm.create_model(kind, num_classes=0, **options)
    plain, images, seen = backbone_of(network), torch.rand(3, 3, 32, 32), []
    block = network.get_submodule({"conv4": "1", "resnet10t": "layer1"}.get(kind, "blocks.1"))
    block.register_forward_hook(lambda module, inputs, output: seen.append(output))
    own = plain(images)
    mean = network.norm(seen[0])[:, 1:].mean(1) if kind == "test_vit" else seen[0].mean((2, 3))
    other = backbone_of(conv4(3, 4))
    readout = Readout([plain, other], ReadoutSettings(layers=[2])).eval()
    pieces = [F.normalize(each) for each in (own, mean, other(images))]
    torch.testing.assert_close(readout(images), torch.cat(pieces, dim=1))
    assert readout.parts == [piece.shape[1] for piece in pieces]


@torch.no_grad()
def test_views_average_an_image_and_its_mirror_and_have_a_cache_of_their_own():
    plain, images = backbone_of(conv4(3, 6)), torch.rand(3, 3, 32, 32)
    two, three = (Readout([plain], ReadoutSettings(views=views)).eval() for views in (2, 3))
    torch.testing.assert_close(two(images), (plain(images) + plain(images.flip(-1))) / 2)
    assert len({each.fingerprint() for each in (plain, two, three)}) == 3


@torch.no_grad()
@pytest.mark.parametrize("turns", [4, 8])
def test_turns_are_averaged_or_laid_end_to_end(turns):
    plain, images = backbone_of(conv4(3, 6)), torch.rand(3, 3, 32, 32)
    sides = [images, images.flip(-1)][: turns // 4]
    each = [plain(side.rot90(turn, (2, 3))) for side in sides for turn in range(4)]
    averaged = Readout([plain], ReadoutSettings(turns=turns)).eval()
    joined = Readout([plain], ReadoutSettings(turns=turns, upright=True)).eval()
    torch.testing.assert_close(averaged(images), sum(each) / turns)
    torch.testing.assert_close(averaged(images.rot90(1, (2, 3))), averaged(images))
    torch.testing.assert_close(joined(images), torch.cat(each, dim=1))
    assert averaged.fingerprint() != joined.fingerprint()
    assert joined.train()(images).shape[1] == joined.width == sum(joined.parts)


def test_a_large_network_has_the_same_features_with_and_without_gradients():
    backbone = backbone_of(timm.create_model("vit_tiny_patch16_224", img_size=32, depth=1))
    expected = backbone(images := torch.rand(3, 3, 32, 32))
    with torch.no_grad():
        torch.testing.assert_close(backbone(images), expected, atol=1e-5, rtol=1e-4)


def classes(count, examples, seed):
    random = torch.Generator().manual_seed(seed)
    centres = 2 * torch.randn(count, 1, WIDTH, generator=random)
    return centres, centres + SPREAD * torch.randn(count, examples, WIDTH, generator=random)


def augmenter(name, base=None, **settings):
    torch.manual_seed(0)
    base = base or Base(classes(300, 30, seed=0)[1])
    meaning = 0 if base.semantics is None else base.semantics.shape[1]
    shapes = Shapes([WIDTH // 2] * 2, *base.features.shape[:2], meaning)
    made = AUGMENTERS[name](shapes, AugmenterSettings(**settings))
    with torch.no_grad():
        made.fit(base)
    return made


def made_from(augmenter, features):
    """[way, shot, width] -> [way, sample, width]"""
    ways, shots, _ = features.shape
    labels = torch.arange(ways).repeat_interleave(shots)[None]
    return augmenter(Support(features.flatten(0, 1)[None], labels, ways, (0,)), TaskNoise((0,)))[0]


def test_noise_is_centred_and_as_long_as_asked():
    _, support = classes(2, 1, seed=1)
    offsets = made_from(augmenter("noise", samples=4000, noise=0.2), support) - support
    np.testing.assert_allclose(
        offsets.square().sum(-1).mean(1).sqrt(), 0.2 * support.norm(dim=-1)[:, 0], rtol=0.03
    )
    assert offsets.mean(1).abs().max() < 0.05


def test_smote_lies_between_an_example_and_one_of_its_nearest_of_the_same_class(float64):
    _, support = classes(2, 6, seed=1)
    for own, made in zip(
        support, made_from(augmenter("smote", samples=120, neighbours=2), support), strict=True
    ):
        nearest, used = NearestNeighbors(n_neighbors=2).fit(own).kneighbors()[1], set()
        for number, sample in enumerate(made):
            start, ends = own[number % 6], own[nearest[number % 6]]
            detours = (
                (sample - start).norm() + (ends - sample).norm(dim=1) - (ends - start).norm(dim=1)
            )
            assert detours.min() < 1e-9
            used.add(int(detours.argmin()))
        assert used == {0, 1}
    assert made_from(augmenter("smote"), support[:, :1]).std(1).min() > 0


def test_distribution_calibration_draws_from_the_paper_s_gaussian(float64):
    base, (_, support) = torch.randn(6, 20, WIDTH) * torch.rand(6, 1, WIDTH), classes(2, 1, seed=1)
    base += 2 * torch.randn(6, 1, WIDTH)
    made = made_from(augmenter("distribution-calibration", Base(base), samples=10_000), support)
    for (example,), samples in zip(support.numpy(), made.numpy(), strict=True):
        near = base.numpy()[np.linalg.norm(base.mean(1).numpy() - example, axis=1).argsort()[:2]]
        np.testing.assert_allclose(samples.mean(0), (example + near.mean(1).sum(0)) / 3, atol=0.04)
        covariance = np.mean([np.cov(one.T) for one in near], axis=0) + 0.21
        np.testing.assert_allclose(np.cov(samples.T), covariance, atol=0.05)


@pytest.mark.parametrize("name", ["delta-encoder", "vae", "gan", "diffusion"])
def test_a_generator_gives_new_classes_the_spread_of_the_training_classes(name):
    """Given one example, another of its class has about twice the class's variance."""
    centres, support = classes(20, 1, seed=1)
    made = made_from(augmenter(name, samples=200, hidden=64, steps=400, lr=0.004), support)
    spread = made.std(1).mean(0)
    assert 0.7 < spread[:2].min() < spread[:2].max() < 2
    assert spread[2:].max() < spread[:2].min() / 2
    assert (torch.cdist(made.mean(1), centres[:, 0]).argmin(1) == torch.arange(20)).sum() >= 19


def test_deepsmote_decodes_points_between_the_codes_of_a_class():
    made = augmenter("deepsmote", samples=20, hidden=64, latents=16, steps=600, lr=0.01)
    codes, (_, support) = [], classes(20, 2, seed=1)
    made.decoder.register_forward_hook(lambda module, inputs, output: codes.append(inputs[0][0]))
    samples = made_from(made, support)
    ends = made.encoder((support - made.mean) / made.scale)
    detours = torch.cdist(codes[0], ends).sum(-1) - (ends[:, :1] - ends[:, 1:]).norm(dim=-1)
    assert detours.abs().max() < 1e-3
    direct = (support[:, :1] - support[:, 1:]).norm(dim=-1)
    assert torch.cdist(samples, support).sum(-1).mean() < 1.25 * direct.mean()


def test_trinet_finds_a_new_class_s_vector_and_decodes_its_neighbours():
    (centres, features), mixer = classes(300, 10, seed=0), torch.randn(WIDTH, 12)
    meanings = centres[:, 0] @ mixer
    settings = {"samples": 40, "neighbours": 2, "hidden": 64, "steps": 400, "lr": 0.005}
    made = augmenter("trinet", Base(features, meanings), **settings)
    new, support = classes(5, 1, seed=1)
    encoded = made.encode((support - made.mean) / made.scale)[:, 0]
    assert torch.cosine_similarity(encoded, new[:, 0] @ mixer - meanings.mean(0)).mean() > 0.85

    seen, decode = [], made.decode
    made.decode = lambda given: seen.append(given[0]) or decode(given)
    samples = made_from(made, support)
    assert (samples[:, :20].mean(1) - support[:, 0]).norm(dim=1).mean() < 1
    gaps = torch.cdist(encoded, encoded).fill_diagonal_(torch.inf).amin(1)
    np.testing.assert_allclose(
        (seen[0][:, :20] - encoded[:, None]).norm(dim=-1).mean(1), 0.15 * gaps, rtol=0.2
    )
    nearest = NearestNeighbors(n_neighbors=2).fit(made.vocabulary).kneighbors(encoded)[1]
    words = torch.cdist(seen[0][:, 20:], made.vocabulary[None]).argmin(-1)
    assert [set(row) for row in words.tolist()] == [set(row) for row in nearest.tolist()]


@pytest.fixture(scope="module")
def start(store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("start")
    tiny_job(store).execute(folder, Group())
    return folder / "model"


def from_start(start, store, **changes):
    given = {"data.source": store.folder, "backbone.start": start, "train.steps": 0}
    return run("demo", tiny(changes=given | {k.replace("__", "."): v for k, v in changes.items()}))


@torch.no_grad()
def test_simpleshot_is_a_composition_on_the_training_classes_mean(start, store):
    result = from_start(start, store, method__name="simpleshot", features__examples=12)
    assert result.pretraining == "meta-trained as protonet"
    job, model = tiny_job(store), Model.load(result.model)
    backbone, pool, test = (
        Model.load(start).method.backbone,
        job.training_pool,
        job.exam.samplers[0],
    )
    mean = backbone(pool.images(np.arange(pool.item_count), CPU)).mean(0)
    scores = []
    for number in range(result.protocol.episodes):
        draw = test.draw([number])
        support, query = (
            normalize(backbone(test.pool.images(items[0], CPU)) - mean)
            for items in (draw.support, draw.query)
        )
        centroids = NearestCentroid().fit(
            support.repeat(2, 0) + [[0], [1e-9]] * 3, draw.labels[0].repeat(2)
        )
        scores.append(centroids.score(query, draw.answers[0]))
    assert result.accuracy == pytest.approx(np.mean(scores))
    assert model.card.seen_classes
    assert evaluate(result.model, store.folder, ["report=false"]).accuracy == result.accuracy
    with pytest.raises(UserError, match="needs trained weights"):
        evaluate(result.model, store.folder, ["features.layers=2"])
    assert evaluate(result.model, store.folder, ["features.views=2", "report=false"]).run_id


def test_a_starting_model_brings_what_it_has_seen(start, store, tmp_path):
    renamed = write_store(tmp_path / "new", patterns(25, 12), classes=[f"n{n}" for n in range(25)])
    with pytest.raises(UserError, match=r"Leak.*test images"):
        from_start(start, renamed)
    with pytest.raises(UserError, match="trained on 16 px"):
        from_start(start, store, data__size=32)


def test_a_run_from_before_a_key_existed_refuses_another_value_for_it(start, store):
    record = Path(from_start(start, store, name="old").folder, "run.json")
    described = json.loads(record.read_text())
    del described["identity"]["features.views"]
    record.write_text(json.dumps(described))
    assert from_start(start, store, name="old").name == "old"
    with pytest.raises(UserError, match=r"features.views was 1 and is 2"):
        from_start(start, store, name="old", features__views=2)


def test_the_report_draws_synthetic_features_beside_real_ones(start, store):
    changes = {"augmenter__name": "vae", "augmenter__steps": 5, "augmenter__samples": 4}
    result = from_start(start, store, method__name="rfs", report=True, **changes)
    assert Path(result.report).read_text().count('class="synthetic"') == 4 * result.test_classes


def test_an_adapter_trains_on_a_frozen_backbone_and_resumes_to_the_same_score(store, tmp_path):
    def interrupt(event):
        if (event.stage, event.done) == ("train", 3):
            raise KeyboardInterrupt

    changes = {"pretrain.steps": 2, "pretrain.images": 8, "pretrain.val_episodes": 0}
    changes |= {"backbone.frozen": True, "features.transforms": ["whiten", "adapter"]}
    job = tiny_job(store, changes=changes)
    whole = job.execute(tmp_path / "whole", Group())
    assert Model.load(tmp_path / "whole/model").method.transforms[1].change.abs().max() > 0
    with pytest.raises(KeyboardInterrupt):
        job.execute(tmp_path / "cut", Group(), interrupt)
    assert marks(job.execute(tmp_path / "cut", Group())) == marks(whole)


@pytest.mark.parametrize(
    ("recipe", "overrides", "message"),
    [
        ("omniglot-maml", "features.transforms=l2", "adapts the backbone.*features.transforms"),
        ("omniglot-maml", "augmenter.name=noise", "adapts the backbone.*augmenter.name"),
        ("omniglot-maml", "backbone.precision=mixed", "backbone.precision=float32"),
        ("cifar-fs-frn", "features.views=2", "positions of one map"),
        ("omniglot-maml", "features.turns=4", "adapts the backbone.*features.turns"),
        ("demo", "features.upright=true", "Set features.turns"),
        ("demo", "features.transforms=centre", "training would change"),
        ("demo", "augmenter.name=vae", "training would change"),
        ("demo", "augmenter.name=smoot", "Did you mean 'smote'"),
        ("demo", "augmenter.name=noise augmenter.lr=1", "noise has no augmenter.lr"),
        ("demo", "augmenter.samples=3", "needs an augmenter.name"),
        ("cifar-fs-rfs", "features.transforms=adapter", "learnt in meta-training"),
        ("cifar-fs-leo", "features.transforms=adapter,centre", "Put adapter after it"),
        ("cifar-fs-rfs", "augmenter.name=trinet", "several layers"),
        ("cifar-fs-rfs", "augmenter.name=trinet features.layers=2", "needs class semantics"),
        ("cifar-fs-rfs", "semantics.source=a.csv", "Nothing here reads"),
        ("cifar-fs-rfs", "method.name=aggregate", "several sets of features"),
        ("cifar-fs-rfs", "method.name=coop", "needs CLIP"),
        ("cub-zero-shot-protonet", "train.steps=0", "Set train.steps"),
        ("cub-zero-shot-protonet", "semantics.descriptions=a.csv", "need a text encoder"),
        ("cifar-fs-shot-free", "method.mode=lifelong features.views=2", "adapts the backbone"),
        ("cub-zero-shot-protonet", "augmenter.name=noise", "ignores the support"),
        ("cub-semantic-modulation", "features.transforms=l2", "nothing that the test uses"),
        ("cifar-fs-rfs", "pretrain.rotation=1 data.rotations=true", "cannot be learnt"),
        ("demo", "pretrain.mixup=1", "would change nothing"),
        ("demo", "pretrain.steps=5 pretrain.contrastive=1", "Set pretrain.augment"),
        ("demo", "pretrain.steps=5 pretrain.labels=0", "nothing is learnt"),
        ("demo", "pretrain.steps=5 pretrain.sharing=soft", "two or more"),
    ],
)
def test_an_impossible_combination_is_refused_when_the_recipe_is_read(recipe, overrides, message):
    with pytest.raises(UserError, match=message):
        load_recipe(recipe, overrides.split())
