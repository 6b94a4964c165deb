"""A GPU against the CPU, through whole jobs and classifiers. Without a GPU, all are skipped."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from helpers import SMALL_METHODS, patterns, tiny, tiny_job, write_store
from metashot.data_prep.several import Source, join
from metashot.methods.parts.composition import AUGMENTERS
from metashot.methods.parts.transforms import TRANSFORMS
from metashot.pipelines.deploy.classifier import Classifier
from metashot.pipelines.deploy.onnx_file import export_onnx
from metashot.pipelines.extras import Extras
from metashot.pipelines.group import Group
from metashot.pipelines.job import Job
from metashot.pipelines.recipe_files import load_recipe

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
GPU = "cuda"
PRETRAINED = {"pretrain.steps": 3, "pretrain.images": 8, "pretrain.val_episodes": 2}
FROZEN = PRETRAINED | {"backbone.frozen": True, "train.steps": 0}
MOVED = {"crop": 1, "flip": True, "jitter": 0.2, "rotate": 10}
PIXELS = patterns(3, 6, seed=3)
OWN_DRAWS = {"mt-net", "reptile"}
"""They draw from the device's own generator."""

VARIANTS = [
    *(("maml", {"method.statistics": statistics}) for statistics in ("query", "running")),
    *(("maml", {"backbone.name": name}) for name in ("resnet10", "resnet12")),
    ("maml", {"train.augment": MOVED, "train.micro_batch": 3}),
    ("protonet", {"train.augment": {"flip": "classes"}, "data.rotations": True, "report": True}),
    ("protonet", {"backbone.name": "timm:resnet10t", "backbone.pretrained": False}),
    ("deepemd", {"method.solver": "exact"}),
    ("tim", {"method.solver": "adam"}),
    *(
        (method, {"protocol.name": name, "protocol.unknown": 2 if name == "open-set" else None})
        for method in ("protonet", "maml")
        for name in ("uneven", "dirichlet", "open-set")
    ),
    ("protonet", {"protocol.name": "meta-dataset", "protocol.ways": 5}),
    ("protonet", {"protocol.name": "incremental", "protocol.sessions": 2, "protocol.ways": 2}),
    ("protonet", FROZEN | {"features.transforms": list(TRANSFORMS), "train.steps": 4}),
    ("protonet", FROZEN | {"features": {"layers": [3], "views": 3, "augment": MOVED}}),
    ("protonet", FROZEN | {"features": {"turns": 8, "upright": True}}),
    *(
        ("protonet", FROZEN | {f"pretrain.{key}": value, "pretrain.augment": MOVED})
        for key, value in {
            "head": "cosine",
            "mixup": 0.5,
            "cutmix": 1,
            "distillations": 1,
            "rotation": 1,
            "contrastive": 0.5,
        }.items()
    ),
]


def assert_same_on_both(job, folder):
    """The weights, every score and baseline, and the answers of a classifier."""
    found = []
    for name, device in (("cpu", "cpu"), ("gpu", GPU)):
        marks = job.execute(folder / name, Group.alone(device)).marks
        weights = load_file(folder / name / "model/weights.safetensors")
        found.append([weights, [score.accuracy for score in marks.scores]])
    torch.testing.assert_close(*found, rtol=1e-5, atol=1e-6)


def probabilities(classifier):
    found = classifier.predict(list(PIXELS[:, 4:].reshape(-1, 16, 16, 3)), none_of_these=True)
    return np.array([list(each.probabilities.values()) for each in found])


def fitted(model, device):
    support = {f"class{label:02}": list(images[:4]) for label, images in enumerate(PIXELS)}
    return Classifier.fit(support, model, device=device)


@pytest.mark.parametrize("method", sorted({*SMALL_METHODS} - OWN_DRAWS))
def test_a_method_reaches_the_weights_and_scores_of_the_cpu(store, tmp_path, float64, method):
    assert_same_on_both(tiny_job(store, method), tmp_path)


@pytest.mark.parametrize(("method", "changes"), VARIANTS, ids=str)
def test_so_do_backbones_protocols_and_parts(store, tmp_path, float64, method, changes):
    assert_same_on_both(tiny_job(store, method, changes), tmp_path)


@pytest.mark.parametrize("sharing", ["hard", "soft", "cross-stitch"])
def test_so_does_training_on_several_sources(store, tmp_path, float64, sharing):
    names = [f"other {number}" for number in range(25)]
    other, target = (
        write_store(tmp_path / str(seed), patterns(25, 12, seed=seed), classes=names)
        for seed in (5, 6)
    )
    both = join([Source(each, each.manifest.split) for each in (store, other)])
    changes = {"pretrain.sharing": sharing, "pretrain.target": "given", "data.source": ["a", "b"]}
    recipe = load_recipe("demo", tiny(changes=FROZEN | changes))
    assert_same_on_both(Job(recipe, *both, Extras(target=target.folder)), tmp_path)


@pytest.mark.parametrize("name", AUGMENTERS)
def test_an_augmenter_is_fitted_and_keeps_an_easy_problem_solved(store, tmp_path, name):
    quick = {"steps": 60, "hidden": 64, "samples": 2, "lr": 0.01}
    own = {f"augmenter.{key}": quick[key] for key in quick if key in AUGMENTERS[name].defaults}
    changes = FROZEN | own | {"augmenter.name": name, "protocol.shots": 5, "report": True}
    if name == "trinet":
        changes |= {"features.layers": [2, 3], "semantics.source": "attributes.csv"}
    found = tiny_job(store, "rfs", changes).execute(tmp_path, Group.alone(GPU))
    assert found.marks.scores[0].accuracy > 0.6


@pytest.mark.parametrize("precision", ["mixed", "bfloat16"])
def test_low_precision_learns_as_float32_does(store, tmp_path, precision):
    def trained(name):
        job = tiny_job(store, changes={"backbone.precision": name, "train.steps": 30})
        return job.execute(tmp_path / name, Group.alone(GPU)).marks.scores[0].accuracy

    assert trained(precision) == pytest.approx(trained("float32"), abs=0.06)


@pytest.mark.parametrize("method", ["protonet", "maml", "mt-net", "reptile"])
def test_a_run_resumes_to_the_same_weights(store, tmp_path, float64, method):
    def interrupt(event):
        if (event.stage, event.done) == ("train", 3):
            raise KeyboardInterrupt

    job, group = tiny_job(store, method), Group.alone(GPU)
    with pytest.raises(KeyboardInterrupt):
        job.execute(tmp_path / "cut", group, interrupt)
    for name in ("cut", "whole"):
        job.execute(tmp_path / name, group)
    cut, whole = (load_file(tmp_path / n / "model/weights.safetensors") for n in ("cut", "whole"))
    torch.testing.assert_close(cut, whole)


@pytest.mark.parametrize("method", SMALL_METHODS)
def test_a_classifier_from_a_gpu_answers_alike_on_the_cpu(store, tmp_path, monkeypatch, method):
    monkeypatch.chdir(tmp_path)
    rows = (f"class{label:02},{label},1,0,{label % 2}\n" for label in range(3))
    (tmp_path / "attributes.csv").write_text("class,a,b,c,d\n" + "".join(rows))
    tiny_job(store, method).execute(tmp_path, Group.alone(GPU))
    (classifier := fitted(tmp_path / "model", GPU)).save(tmp_path / "saved")
    expected = probabilities(classifier)
    assert probabilities(Classifier.load(tmp_path / "saved", GPU)) == pytest.approx(expected)
    on_cpu = probabilities(Classifier.load(tmp_path / "saved", "cpu"))
    assert on_cpu == pytest.approx(expected, abs=0.02)


def test_a_classifier_on_a_gpu_is_exported(models, tmp_path):
    export_onnx(fitted(models("protonet"), GPU), tmp_path / "model.onnx")
    assert (tmp_path / "model.onnx").stat().st_size
