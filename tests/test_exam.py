"""What a test measures and saves, against plain loops."""

import json
from collections import defaultdict
from functools import partial

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from scipy import stats
from sklearn.metrics import roc_auc_score

from helpers import CPU, patterns, tiny, tiny_job, write_store
from metashot.data_prep.errors import UserError
from metashot.data_prep.opening import open_sources
from metashot.data_prep.splits import published
from metashot.methods.backbones.backbone import Backbone
from metashot.methods.backbones.convnets import resnet10
from metashot.pipelines.evaluate import evaluate
from metashot.pipelines.group import Group
from metashot.pipelines.job import Job
from metashot.pipelines.mlflow_store import connect
from metashot.pipelines.model import Model
from metashot.pipelines.recipe_files import load_recipe
from metashot.pipelines.saved import episode


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    return write_store(tmp_path_factory.mktemp("noisy") / "store", patterns(40, 14, signal=0.25))


@pytest.fixture(scope="module")
def model(noisy, tmp_path_factory):
    tiny_job(noisy).execute(folder := tmp_path_factory.mktemp("model"), Group())
    return folder / "model"


def saved_episodes(result, store):
    """Each saved row, with nearest centroid's logits worked out again from its file names."""
    backbone = Model.load(result.model).method.backbone
    with torch.no_grad():
        pixels = torch.from_numpy(store.gather(np.arange(len(store)))).movedim(-1, 1) / 255
        features = dict(zip(store.paths(np.arange(len(store))), backbone(pixels), strict=True))
    for number in range(result.protocol.episodes):
        row = episode(result.folder, number)
        support, query = (torch.stack([features[p] for p in row[k]]) for k in ("support", "query"))
        labels = torch.tensor(row["support_labels"])
        centroids = torch.stack([support[labels == way].mean(0) for way in range(labels.max() + 1)])
        yield row, -torch.cdist(query.double(), centroids.double()).square()


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"protocol.name": "uneven"},
        {"protocol.name": "dirichlet"},
        {"protocol.name": "meta-dataset"},
        {"protocol.name": "open-set", "protocol.unknown": 2},
        {"protocol.name": "incremental", "protocol.sessions": 2},
    ],
    ids=str,
)
def test_every_measure_follows_from_the_saved_files(model, noisy, changes):
    result = evaluate(model, noisy.folder, changes | {"protocol.episodes": 12, "report": False})
    accuracies, aurocs, firsts = [], [], []
    by_class, by_shots, by_bin = defaultdict(list), defaultdict(list), defaultdict(list)
    for row, logits in saved_episodes(result, noisy):
        answers = np.array(row["query_labels"])
        confidence, guesses = (each.numpy() for each in logits.softmax(1).max(1))
        accuracies.append((guesses == answers)[answers >= 0].mean())
        assert row["accuracy"] == pytest.approx(accuracies[-1])
        firsts.append((logits[:, :3].argmax(1).numpy() == answers)[answers < 3].mean())
        if (answers < 0).any():
            aurocs.append(roc_auc_score(answers >= 0, confidence))
        for path, way, guess, sure in zip(row["query"], answers, guesses, confidence, strict=True):
            if way >= 0:
                assert path.startswith(row["classes"][way])
                by_class[row["classes"][way]].append(way == guess)
                by_shots[row["support_labels"].count(way)].append(way == guess)
                by_bin[min(int(15 * sure), 14)].append(sure - (way == guess))
    close = partial(pytest.approx, abs=1e-5)
    assert 0.2 < result.accuracy == close(np.mean(accuracies)) and result.accuracy < 0.95
    assert result.by_class == close({name: np.mean(each) for name, each in by_class.items()})
    assert result.by_shots == close({shots: np.mean(each) for shots, each in by_shots.items()})
    gaps = by_bin.values()
    assert result.calibration_error == close(sum(abs(sum(g)) for g in gaps) / sum(map(len, gaps)))
    assert result.auroc == (close(np.mean(aurocs)) if aurocs else None)
    if result.protocol.name == "incremental":
        assert result.sessions == close([np.mean(firsts), result.accuracy])


def test_several_shots_embed_once_and_equal_separate_calls(model, noisy, monkeypatch, tmp_path):
    monkeypatch.setenv("METASHOT_HOME", str(tmp_path))
    embedded, forward = [], Backbone.forward
    monkeypatch.setattr(Backbone, "forward", lambda *a: embedded.append(len(a[1])) or forward(*a))
    both = evaluate(model, noisy.folder, ["protocol.shots=[1,5]", "report=false"])
    assert sum(embedded) == both.test_images
    alone = evaluate(model, noisy.folder, ["protocol.shots=5", "report=false"])
    assert both.scores[1].model_dump(exclude="test_seconds") == alone.scores[0].model_dump(
        exclude="test_seconds"
    )
    assert both.accuracy == both.scores[0].accuracy < alone.accuracy
    data = connect()[0].get_run(both.run_id).data
    assert data.metrics["test/5-shot/no_reuse/ci95"] == alone.no_reuse.ci95
    assert data.tags["protocol_fingerprint"] == both.protocol_fingerprint
    assert episode(both.run_id, 1, score=1, no_reuse=True) == episode(alone.run_id, 1, 0, True) | {
        "score": 1
    }
    with pytest.raises(UserError, match="no episode 20"):
        episode(both.run_id, 20)


@pytest.mark.parametrize("method", ["maml", "leo"])
def test_a_trained_run_reports_nearest_centroid_on_its_own_backbone(noisy, tmp_path, method):
    score = tiny_job(noisy, method).execute(tmp_path, Group()).marks.scores[0]
    plain = evaluate(tmp_path, noisy.folder, ["method.name=protonet", "report=false"])
    centroid = score.baselines["centroid"]
    assert centroid.accuracy == pytest.approx(plain.accuracy)
    assert centroid.gain == pytest.approx(score.accuracy - plain.accuracy)
    assert plain.episodes_fingerprint == score.episodes_fingerprint
    saved = pq.read_table(tmp_path / "episodes.parquet", filters=[("no_reuse", "=", False)])
    assert saved["cosine-centroid"].to_numpy().mean() == score.baselines["cosine-centroid"].accuracy


@pytest.mark.parametrize(
    ("method", "protocol", "more"),
    [
        *(("protonet", name, {}) for name in ("uneven", "dirichlet", "meta-dataset")),
        *(("maml", name, {}) for name in ("uneven", "dirichlet")),
        ("leo", "meta-dataset", {}),
        ("semi-protonet", "semi-supervised", {"protocol.unlabelled": 2, "protocol.distractors": 1}),
    ],
)
def test_training_on_a_protocol_does_not_depend_on_the_micro_batch(
    noisy, tmp_path, float64, method, protocol, more
):
    changes = {"protocol.name": protocol, "train.protocol": protocol, "protocol.episodes": 4}
    for size in (1, 3):
        job = tiny_job(
            noisy, method, changes | more | {"train.micro_batch": size, "train.steps": 2}
        )
        job.execute(tmp_path / str(size), Group())
    assert job.recipe.train_shape.name == protocol
    one, three = (Model.load(tmp_path / f"{size}/model").method.state_dict() for size in (1, 3))
    torch.testing.assert_close(one, three, rtol=0, atol=1e-9)


def test_several_stores_train_together_and_are_scored_apart(noisy, tmp_path):
    letters = [f"letter{n:02}" for n in range(30)]
    grey = write_store(tmp_path / "grey", patterns(30, 9, channels=1, seed=1), classes=letters)
    folders = [str(noisy.folder), str(grey.folder)]
    changes = {"data.source": folders, "protocol.name": "meta-dataset", "protocol.episodes": 8}
    recipe = load_recipe("demo", tiny(changes=changes | {"protocol.ways": 6}))
    job = Job(recipe, *open_sources(recipe.data.pairs, None))
    scores = job.execute(tmp_path / "run", Group()).marks.scores
    card = json.loads((tmp_path / "run/model/model.json").read_text())
    assert {name.partition("::")[0] for name in card["training_classes"]} == {"1 test", "2 test"}
    assert [score.test_classes for score in scores] == [8, 6]

    # The model knows each source's test classes, given together or alone.
    together = evaluate(tmp_path / "run", folders, ["report=false"]).scores
    alone = evaluate(tmp_path / "run", grey.folder, ["report=false"])
    for ours, theirs in zip([*together, alone], [*scores, scores[1]], strict=True):
        assert ours.episodes_fingerprint == theirs.episodes_fingerprint
        assert ours.accuracy == pytest.approx(theirs.accuracy)


def test_unlabelled_images_help_and_a_full_label_budget_is_stamped(model, tmp_path):
    names = [f"new{n}" for n in range(10)]
    clearer = write_store(tmp_path / "store", patterns(10, 30, signal=0.5, seed=1), classes=names)
    changes = {"protocol.name": "semi-supervised", "protocol.unlabelled": 8, "report": False}
    changes |= {"protocol.episodes": 200, "method.scale": 20}
    plain, semi = (
        evaluate(model, clearer.folder, changes | {"method.name": name})
        for name in ("protonet", "semi-protonet")
    )
    assert semi.accuracy > plain.accuracy + 0.01
    assert semi.departures == ["trained with 100% of the labels"]


@pytest.mark.parametrize("variant", ["soft", "distractor", "masked"])
def test_semi_supervised_prototypes_equal_a_loop(noisy, float64, variant):
    changes = {"protocol.name": "semi-supervised", "protocol.unlabelled": 3, "protocol.shots": 2}
    job = tiny_job(noisy, "semi-protonet", changes | {"method.variant": variant})
    method, test = job.card.build(), job.exam.samplers[0]
    support = method.embed(test.load([0], partial(test.pool.images, device=CPU))).support
    given, points = support.inputs[0].view(3, 2, -1), support.unlabelled[0]
    distances = torch.cdist(points, given.mean(1)).square()
    weights = (-distances).softmax(1)
    if variant == "distractor":
        outside = -points.square().sum(1, keepdim=True) / (2 * 100**2) - np.log(100)
        weights = torch.cat([-distances / 2, outside], 1).softmax(1)
    for way, prototype in enumerate(method.adapt(support)[0]):
        weight = weights[:, way]
        if variant == "masked":
            relative = distances[:, way] / distances[:, way].mean()
            summaries = (np.min, np.max, np.var, stats.skew, stats.kurtosis)
            moments = torch.tensor([summary(relative.detach().numpy()) for summary in summaries])
            threshold, slope = method.thresholds(moments).exp()
            weight = weight * torch.sigmoid(-slope * (relative - threshold))
        expected = (given[way].sum(0) + weight @ points) / (2 + weight.sum())
        torch.testing.assert_close(prototype, expected)


def test_bscd_fsl_names_each_departure(model, tmp_path):
    land = published()["eurosat"]["test"].split()
    store = write_store(tmp_path / "land", patterns(10, 65, seed=2), classes=land)
    changes = ["protocol.name=bscd-fsl", "protocol.episodes=5", "protocol.ways=3", "report=false"]
    result = evaluate(model, store.folder, changes)
    assert [score.protocol.shots for score in result.scores] == [5, 20, 50]
    assert result.departures == [
        "trained on the split default, not mini-imagenet",
        "3 ways, not 5",
        "5 episodes, not 600",
        "the backbone is not ResNet-10",
        "16 px images, not 224",
        "the split eurosat (subset) is not one of its four whole test sets",
    ]


def test_resnet10_has_the_weights_of_torchvision_s_network_of_that_depth():
    from torchvision.models.resnet import BasicBlock, ResNet

    ours, theirs = resnet10(3, 64).eval(), ResNet(BasicBlock, [1, 1, 1, 1]).eval()
    theirs.fc = torch.nn.Identity()
    theirs.load_state_dict(ours.state_dict())
    torch.testing.assert_close(ours(images := torch.rand(2, 3, 32, 32)), theirs(images))
