"""What earlier releases wrote, in tests/samples, opens whole. Add to them; never rewrite one."""

import json

import numpy as np
import pytest
import torch

from helpers import ROOT, patterns
from metashot.data_prep import store as stores
from metashot.pipelines import checkpoints, model, results
from metashot.pipelines.deploy import storage
from metashot.pipelines.deploy.classifier import Classifier
from metashot.pipelines.saved import opened
from metashot.tasks.episodes import Support

SAMPLES = ROOT / "tests/samples"
EXPECTED = json.loads((SAMPLES / "expected.json").read_text())
PIXELS = patterns(3, 2)


def samples(kind):
    return sorted(path.name for path in SAMPLES.glob(f"{kind}-*"))


def test_every_current_format_has_a_sample():
    current = {"store": stores, "checkpoint": checkpoints, "model": model, "result": results}
    for kind, module in (current | {"classifier": storage}).items():
        assert any(name.startswith(f"{kind}-{module.FORMAT_VERSION}") for name in samples(kind))


@pytest.mark.parametrize("name", samples("store"))
def test_a_store_has_its_rows(name):
    store = stores.Store(SAMPLES / name)
    rows = store.gather(np.arange(len(store)))
    assert [float(rows.sum()), store.labels.tolist()] == EXPECTED[name]


@pytest.mark.parametrize("name", samples("model"))
@torch.no_grad()
def test_a_model_gives_its_logits(name):
    method, images = (
        model.Model.load(SAMPLES / name).method,
        torch.tensor(PIXELS).movedim(-1, 2) / 255,
    )
    inputs = [x if method.adapts_backbone else method.backbone(x) for x in images.unbind(1)]
    state = method.adapt(Support(inputs[0][None], torch.arange(3)[None], 3, (0,)))
    np.testing.assert_allclose(method.predict(state, inputs[1][None])[0], EXPECTED[name], atol=1e-3)


@pytest.mark.parametrize("name", samples("checkpoint"))
def test_a_checkpoint_resumes(name, store):
    from helpers import tiny_job
    from metashot.pipelines.group import Group
    from metashot.pipelines.update import Updater

    job = tiny_job(store, changes={"backbone.width": 2})
    updater = Updater(job.card.build(), job.recipe.train, None, Group())
    position = checkpoints.load_checkpoint(SAMPLES / name, updater.method, updater.optimizer)
    state = updater.optimizer.state
    assert all(
        state[weight]["exp_avg"].shape == weight.shape for weight in updater.method.parameters()
    )
    total = sum(weight.sum().item() for weight in updater.method.parameters())
    assert [position.step, total] == pytest.approx(EXPECTED[name])


@pytest.mark.parametrize("name", samples("result"))
def test_a_result_has_its_episodes(name):
    with opened(SAMPLES / name) as saved:
        assert saved.accuracies(0, False).mean() == pytest.approx(saved.result.accuracy)


@pytest.mark.parametrize("name", samples("classifier"))
def test_a_classifier_gives_its_probabilities(name):
    found = Classifier.load(SAMPLES / name).predict(PIXELS[0, 1])[0]
    assert found.probabilities == pytest.approx(EXPECTED[name], abs=1e-4)
