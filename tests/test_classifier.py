"""From a few images to predictions, through Python and the commands."""

import csv
import io
import json
import shutil
import tracemalloc
from itertools import islice

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.optimize import minimize_scalar

from helpers import CPU, command, needs_weights, patterns, tiny_job, write_folders
from metashot.data_prep.errors import UserError
from metashot.methods.calibration import fit_temperature
from metashot.pipelines.deploy.classifier import Classifier
from metashot.pipelines.deploy.commands import adapt, predict
from metashot.pipelines.deploy.writing import WRITERS
from metashot.pipelines.group import Group
from metashot.pipelines.model import Model
from metashot.pipelines.scoring import answer
from metashot.tasks.protocol import Protocol
from metashot.tasks.sampler import EpisodeSampler

NEW = patterns(4, 8, seed=7, signal=0.8)


@pytest.fixture
def support(tmp_path):
    """Three classes, of 5, 3 and 2 images."""
    return write_folders(tmp_path / "support", [NEW[0, :5], NEW[1, :3], NEW[2, :2]])


def table(predictions):
    return np.array([list(each.probabilities.values()) for each in predictions])


@pytest.mark.parametrize("method", ["protonet", "maml", "leo", "tim", "rfs", "relation"])
def test_a_saved_classifier_gives_the_evaluator_s_answers(models, store, folders, tmp_path, method):
    pool, model = tiny_job(store).exam.pools[0], Model.load(models(method))
    sampler = EpisodeSampler(pool, Protocol(ways=3, shots=2, queries=4), 0)
    draw = sampler.draw([0])

    def files(items):
        return [folders / f"class{row // 12:02}/{row % 12:02}.png" for row in pool.rows[items]]

    support = {f"way {way}": files(draw.support[draw.labels == way]) for way in range(3)}
    Classifier.fit(support, models(method)).save(tmp_path / "saved")
    found = Classifier.load(tmp_path / "saved")
    predictions = found.predict(files(draw.query[0]))

    def fetch(items):
        images = pool.images(items, CPU)
        return images if model.method.adapts_backbone else model.method.backbone(images[0])[None]

    (expected,) = answer(model.method, sampler, draw, fetch)
    assert [each.label for each in predictions] == [f"way {way}" for way in expected.guesses[0]]
    untempered = (torch.tensor(table(predictions)).log() * found.diagnosis.temperature).softmax(1)
    np.testing.assert_allclose(untempered.amax(1), expected.confidence[0], atol=1e-3)


def test_paths_bytes_pil_images_arrays_and_tensors_are_alike(models, support):
    by_folder = Classifier.fit(support, models("protonet"))
    arrays = {f"class0{way}": NEW[way, :shots] for way, shots in enumerate((5, 3, 2))}
    by_array, file = Classifier.fit(arrays, models("protonet")), support / "class01/00.png"
    pixels = NEW[1, 0]
    forms = [file, str(file), file.read_bytes(), Image.open(file), pixels, pixels / 255]
    forms += [torch.tensor(pixels).movedim(-1, 0) / 255, pixels.astype(np.uint16) * 257]
    expected = table(by_folder.predict(file)).repeat(len(forms), 0)
    np.testing.assert_allclose(table(by_array.predict(forms)), expected, atol=1e-5)
    assert len(by_array.predict(NEW[0])) == 8
    assert len(by_array.predict(NEW[0, 0, ..., 0])) == 1


def test_classes_and_examples_come_and_go_without_the_old_images(models, support, tmp_path):
    adapt(support, saved := tmp_path / "saved", models("protonet"))
    shutil.rmtree(support)
    more = write_folders(tmp_path / "more", [NEW[0, 4:6], NEW[1, :0], NEW[2, :0], NEW[3, :2]])
    adapt(more, other := tmp_path / "other", models("protonet"))
    for model in (models("protonet"), other):
        with pytest.raises(UserError, match="holds a classifier already"):
            adapt(more, saved, model)
    adapt(more, saved, saved, remove=["class02", "class01/02.png"])
    whole = {"class00": NEW[0, :6], "class01": NEW[1, :2], "class03": NEW[3, :2]}
    changed, fresh = Classifier.load(saved), Classifier.fit(whole, models("protonet"))
    assert changed.classes == fresh.classes
    np.testing.assert_allclose(*(table(c.predict(NEW[:, 7])) for c in (changed, fresh)), atol=1e-4)
    for names, message in (
        (["class3"], "Did you mean 'class03'"),
        (fresh.classes[1:], "two classes"),
    ):
        with pytest.raises(UserError, match=message):
            adapt(None, saved, saved, remove=names)
    with pytest.raises(UserError, match="no classifier: 'class00'"):
        adapt(None, more, saved)
    assert Classifier.load(saved).classes == fresh.classes


def test_added_examples_find_their_class_and_keep_names_of_their_own(models, tmp_path):
    write_folders(tmp_path / "old/Greek", NEW[:2, :2])
    write_folders(tmp_path / "old/Latin", NEW[2:3, :2])
    write_folders(tmp_path / "new/Greek", NEW[:1, 2:3])
    old, name = Classifier.fit(tmp_path / "old", models("protonet")), "Greek/class00/00.png"
    both, replaced = (old.add(tmp_path / "new", replacing=names) for names in ([], [name]))
    assert both.classes == old.classes
    assert sorted(both.remove(name).examples.hashes) == sorted(replaced.examples.hashes)
    with pytest.raises(UserError, match="looks like 'Greek/class00'"):
        old.add({"greek/class00": NEW[0, 5]})


def test_a_save_that_is_stopped_between_its_renames_keeps_the_old_one(tmp_path, monkeypatch):
    classifier, rename = Classifier.fit(gaussians(0, (2, 2, 2))[0]), type(tmp_path).rename
    classifier.save(tmp_path / "saved")

    def stopping(source, target):
        if source.name == ".saved.partial":
            raise KeyboardInterrupt
        return rename(source, target)

    monkeypatch.setattr(type(tmp_path), "rename", stopping)
    with pytest.raises(KeyboardInterrupt):
        classifier.remove("c0").save(tmp_path / "saved")
    assert Classifier.load(tmp_path / "saved").classes == classifier.classes


def test_a_column_in_other_units_does_not_drown_the_rest():
    support, _ = gaussians(0, (8, 8), gap=2, width=4)
    random = np.random.default_rng(0)
    wide = {name: np.c_[own, random.normal(3000, 500, 8)] for name, own in support.items()}
    assert Classifier.fit(wide).diagnosis.expected_accuracy > 0.9


def test_what_a_method_cannot_do_is_refused_with_the_way_round_it(models):
    four = {str(way): NEW[way, :2] for way in range(4)}
    with pytest.raises(UserError, match=r"among 3 ways, not 4.*method.name=protonet"):
        Classifier.fit(four, models("maml"))
    assert len(Classifier.fit(four, models("maml"), ["method.name=protonet"]).classes) == 4
    with pytest.raises(UserError, match=r"transductive.*not 1"):
        Classifier.fit(four, models("tim")).predict(NEW[0, 3])
    with pytest.raises(UserError, match=r"transductive.*not 1"):
        list(Classifier.fit(four, models("tim")).stream([NEW[0, 3], *[b"broken"] * 4]))


def gaussians(seed, counts, gap=1.0, width=16):
    random = np.random.default_rng(seed)
    centres = gap * random.normal(size=(len(counts) + 1, width))

    def draw(way, count):
        return centres[way] + random.normal(size=(count, width))

    return {f"c{way}": draw(way, count) for way, count in enumerate(counts)}, draw


def test_probabilities_the_expected_accuracy_and_none_of_these_hold_on_new_examples():
    found = []
    for seed in range(25):
        support, draw = gaussians(seed, (12, 6, 8), gap=0.45)
        classifier = Classifier.fit(support)
        known = classifier.predict(np.concatenate([draw(way, 30) for way in range(3)]), True)
        right = table(known).argmax(1) == np.arange(3).repeat(30)
        low, high = classifier.diagnosis.interval
        strange = classifier.predict(draw(3, 10) + 2, none_of_these=True)
        kept, refused = [each.label is not None for each in known], [not s.label for s in strange]
        figures = right, table(known).max(1), classifier.diagnosis.expected_accuracy
        found.append(list(map(np.mean, (*figures, low <= right.mean() <= high, kept, refused))))
    accuracy, confidence, expected, covered, kept, refused = np.mean(found, axis=0)
    assert 0.6 < accuracy < 0.85
    assert (confidence, expected) == pytest.approx((accuracy, accuracy), abs=0.06)
    assert covered >= 0.8
    assert kept == pytest.approx(0.95, abs=0.04)
    assert refused > 0.95
    assert classifier.predict(draw(3, 1) + 9)[0].label


def test_a_mislabelled_example_is_named_and_one_shot_expects_nothing():
    support, _ = gaussians(0, (6, 6, 6), gap=2)
    assert not Classifier.fit(support).diagnosis.suspects
    support["c0"][2] = support["c1"][0] + 0.1
    suspect = Classifier.fit(support).diagnosis.suspects[0]
    assert (suspect.path, suspect.label, suspect.looks_like) == ("c0/#2", "c0", "c1")
    single = gaussians(0, (1, 1))[0]
    found = Classifier.fit(single | {"copy": single["c0"]}).diagnosis
    assert (found.expected_accuracy, found.suspects[0].looks_like) == (None, "c0")


def test_the_temperature_minimises_the_loss_and_stays_finite_without_mistakes():
    logits = 3 * torch.randn(5000, 4, generator=torch.manual_seed(0))
    labels = torch.multinomial((logits / 2).softmax(1), 1)[:, 0]
    loss = lambda t: torch.nn.functional.cross_entropy(logits / t, labels).item()  # noqa: E731
    best = minimize_scalar(loss, bounds=(0.1, 10)).x
    assert fit_temperature(logits, labels) == pytest.approx(best, rel=0.02)
    sure = torch.eye(2).repeat(4, 1)
    temperature = fit_temperature(sure, sure.argmax(1))
    assert (sure / temperature).softmax(1).max().item() == pytest.approx(0.9, abs=0.01)


def test_unreadable_images_are_named_and_names_stay_text(models, support, tmp_path):
    (support / "class00").rename(support / "=1+1")
    (support / "class01/cut.png").write_bytes(b"\x89PNG")
    queries = write_folders(tmp_path / "new", NEW[:1, 6:])
    (queries / "photo.HEIC").write_text("no")
    (queries / "notes.txt").write_text("no")
    written = {}
    for style, write in WRITERS.items():
        write(*predict([queries], support, models("protonet")), file := io.StringIO())
        written[style] = file.getvalue()
    found = json.loads(written["json"])
    assert [each["path"] for each in found["skipped_support"]] == ["class01/cut.png"]
    assert [each["path"] for each in found["skipped"]] == [f"{queries}/photo.HEIC"]
    assert [each["label"] for each in found["predictions"]] == ["=1+1"] * 2
    rows = list(csv.DictReader(io.StringIO(written["csv"])))
    assert [(row["label"], bool(row["error"])) for row in rows] == [
        *[("'=1+1", False)] * 2,
        ("", True),
    ]
    with pytest.raises(UserError, match=r"photo.HEIC cannot be read"):
        Classifier.fit(support, models("protonet")).predict(queries)
    for file in (support / "class02").iterdir():
        file.write_text("gone")
    with pytest.raises(UserError, match="No example of the class 'class02'"):
        Classifier.fit(support, models("protonet"))


def test_predictions_stream_in_flat_memory(models, support):
    classifier = Classifier.fit(support, models("protonet"))
    stream = classifier.stream([NEW[0, 0]] * 4000)
    next(stream)
    tracemalloc.start()
    sizes = [
        sum(1 for _ in islice(stream, 1024)) and tracemalloc.get_traced_memory()[0]
        for _ in range(3)
    ]
    tracemalloc.stop()
    assert sizes[2] - sizes[0] < 50_000


@needs_weights("timm/vit_small_patch14_dinov2.lvd142m", "model.safetensors")
@needs_weights("timm/resnet18.a1_in1k", "model.safetensors")
def test_the_command_needs_no_model_ray_or_mlflow_and_names_real_photographs(eurosat, tmp_path):
    queries = []
    for name in ("Forest", "Industrial", "SeaLake"):
        files = sorted(next(eurosat.rglob(name)).iterdir())
        queries.append(files[2])
        (tmp_path / name).mkdir()
        for file in files[:2]:
            shutil.copy(file, tmp_path / name)
    done = command(
        "predict", "--support", tmp_path, *queries, "--json", PYTHONPROFILEIMPORTTIME="1"
    )
    assert not {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()} & {
        "ray",
        "mlflow",
    }
    found = json.loads(done.stdout)["predictions"]
    assert [(each["path"], each["label"]) for each in found] == [
        (str(q), q.parent.name) for q in queries
    ]
    assert sum(found[0]["probabilities"].values()) == pytest.approx(1)


def test_training_calibrates_a_model_on_validation_classes(store, tmp_path):
    temperatures = []
    for scale in (1, 50):
        changes = {"method.scale": scale, "train.lr": 1e-12, "train.steps": 1}
        tiny_job(store, changes=changes).execute(tmp_path / str(scale), Group())
        temperatures.append(Model.load(tmp_path / f"{scale}/model").card.temperature)
    assert temperatures[1] / temperatures[0] == pytest.approx(50, rel=0.05)
