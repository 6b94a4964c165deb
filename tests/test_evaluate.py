import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

from helpers import CPU, command, marks, patterns, tiny_job, write_store
from metashot.cli.main import app
from metashot.data_prep.errors import UserError
from metashot.data_prep.splits import Split
from metashot.data_prep.store import Store
from metashot.methods.backbones.factory import make_backbone
from metashot.methods.backbones.preprocessing import choose_preprocessing
from metashot.methods.backbones.settings import BackboneSettings
from metashot.pipelines.evaluate import evaluate
from metashot.pipelines.group import Group
from metashot.pipelines.mlflow_store import connect
from metashot.pipelines.model import Model
from metashot.tasks.pool import Pool


@pytest.fixture(scope="module")
def trained(store, tmp_path_factory):
    """A model folder and its test score, for three methods."""
    folder = tmp_path_factory.mktemp("trained")
    return {
        name: (
            folder / name / "model",
            marks(tiny_job(store, name).execute(folder / name, Group())),
        )
        for name in ("protonet", "maml", "leo")
    }


def test_the_command_repeats_the_score_of_the_run(trained, store):
    model, expected = trained["maml"]
    result = json.loads(command("evaluate", model, "--data", store.folder, "--json").stdout)
    assert (result["accuracy"], result["ci95"]) == (expected.accuracy, expected.ci95)
    assert (result["model"], result["transductive"]) == (str(model), False)
    recorded = connect()[0].get_run(result["run_id"]).data
    assert recorded.metrics["test/accuracy"] == expected.accuracy


def test_forked_processes_give_the_score_of_one(trained, store, monkeypatch):
    model, expected = trained["maml"]
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    forks = []
    os.register_at_fork(before=lambda: forks.append(1))
    result = evaluate(model, store.folder, ["device=cpu", "report=false"])
    assert (result.accuracy, result.ci95) == (expected.accuracy, expected.ci95)
    assert len(forks) == 4 or sys.platform != "linux" or torch.cuda.is_available()


def test_the_printed_score_has_its_episodes_and_its_interval(trained, store, capsys):
    model, expected = trained["protonet"]
    app(["evaluate", str(model), "--data", str(store.folder)], standalone_mode=False)
    printed = capsys.readouterr().out
    for part in ("20 episodes", "95% interval", f"{100 * expected.accuracy:.2f}"):
        assert part in printed


def test_query_statistics_mark_the_result_transductive(trained, store):
    result = evaluate(trained["maml"][0], store.folder, ["method.statistics=query"])
    assert result.transductive
    assert connect()[0].get_run(result.run_id).data.tags["transductive"] == "True"


def test_the_protocol_and_the_classifier_can_change(trained, store):
    model, one_shot = trained["protonet"]
    assert evaluate(model, store.folder, ["protocol.shots=8"]).accuracy > one_shot.accuracy
    changes = ["method.name=protonet", "protocol.ways=5"]
    assert evaluate(trained["maml"][0], store.folder, changes).pretraining == "meta-trained as maml"


@pytest.mark.parametrize(
    ("method", "override", "cause"),
    [
        ("protonet", "data.split=all", "trained or validated on 20 test classes"),
        ("protonet", "data.size=32", "trained on 16 px"),
        ("protonet", "method.name=maml", "needs trained weights"),
        ("protonet", "protocol.shot=5", "Did you mean 'protocol.shots'"),
        ("protonet", "method.name=dn4", "this backbone's has only one"),
        ("leo", "method.inner_lr=2", "cannot change after training"),
        ("maml", "protocol.ways=4", "among 3 ways, not 4"),
    ],
)
def test_a_misleading_evaluation_is_refused(trained, store, method, override, cause):
    with pytest.raises(UserError, match=cause):
        evaluate(trained[method][0], store.folder, [override])


def test_a_maml_backbone_has_the_statistics_of_its_training_images(trained, store):
    backbone = Model.load(trained["maml"][0]).method.backbone
    pool = Pool(store, store.manifest.split, "train")
    images = pool.images(torch.arange(pool.item_count).numpy(), CPU)
    convolution, normalisation = backbone.network[0]
    variance = convolution((images - backbone.mean) / backbone.std).var((0, 2, 3))
    torch.testing.assert_close(normalisation.running_var, variance, rtol=0.1, atol=0)


def test_a_chosen_split_wins_and_renamed_training_classes_are_recognised(trained, store, tmp_path):
    copy = Store(shutil.copytree(store.folder, tmp_path / "copy"))
    chosen = Split(name="chosen", test=store.manifest.split.train)
    copy.manifest.model_copy(update={"split": chosen}).write(copy.folder)
    with pytest.raises(UserError, match="trained or validated on 15"):
        evaluate(trained["protonet"][0], copy.folder)
    renamed = [name.replace("class", "KIND") for name in store.manifest.classes]
    store.manifest.model_copy(update={"classes": renamed}).write(copy.folder)
    with pytest.raises(UserError, match=r"validated on 240 test images, .* of 'KIND"):
        evaluate(trained["protonet"][0], copy.folder)


def test_other_data_is_all_test_classes_and_may_be_grey(trained, tmp_path):
    other = write_store(tmp_path / "other", patterns(4, 6, channels=1, seed=1))
    result = evaluate(trained["protonet"][0], other.folder, ["leaks=allow"])
    assert (result.split, result.test_classes) == ("all", 4)


@pytest.mark.parametrize("model", ["nowhere", "0" * 32, "timm:nothing"])
def test_an_unknown_model_is_refused(store, model):
    with pytest.raises(UserError, match=model):
        evaluate(model, store.folder)


@pytest.fixture
def published(tmp_path, monkeypatch):
    """Give timm's smallest ResNet published weights, in a local file."""
    import timm
    from safetensors.torch import save_file

    network = timm.create_model("test_resnet").eval()
    save_file(network.state_dict(), tmp_path / "weights.safetensors")
    config = timm.models._registry._model_pretrained_cfgs["test_resnet"]
    monkeypatch.setattr(config, "file", str(tmp_path / "weights.safetensors"))
    return network, config


def test_a_timm_model_gets_its_own_preprocessing(published, store):
    network, config = published
    pool = Pool(store, Split(name="all", test=store.manifest.classes), "test")
    settings = BackboneSettings(name="timm:test_resnet")
    backbone = make_backbone(settings, choose_preprocessing(settings, pool)).eval()
    images = pool.images(torch.arange(2).numpy(), CPU)
    enlarged = torch.nn.functional.interpolate(
        images, config.input_size[1:], mode="bicubic", antialias=True
    )
    mean, std = (torch.tensor(values)[:, None, None] for values in (config.mean, config.std))
    expected = network.forward_head(network.forward_features((enlarged - mean) / std), True)
    torch.testing.assert_close(backbone(images), expected)
    result = evaluate(settings.name, store.folder, ["protocol.queries=5"])
    assert result.accuracy > 0.3
    assert (result.external_weights, result.pretraining) == (
        True,
        "external: ImageNet-1k (r160_in1k)",
    )
    assert connect()[0].get_run(result.run_id).data.tags["pretraining"] == result.pretraining
    assert result.pretraining in Path(result.report).read_text()
