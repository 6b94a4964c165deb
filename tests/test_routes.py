"""The quicker and the leaner ways to a meta-gradient give the plain one, in float64."""

import json
import os
import subprocess
import sys
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from test_gradients import gradient, setup, slope_error
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from helpers import CPU, ROOT, tiny_job
from metashot.data_prep.files import local_home
from metashot.methods import compiling
from metashot.methods.backbones import pooling
from metashot.methods.backbones.backbone import Backbone
from metashot.methods.backbones.convnets import conv4
from metashot.methods.optimisation import descent, recomputing
from metashot.methods.optimisation.maml import MAML
from metashot.methods.randomness import seeded
from metashot.pipelines.gpu import Replayed, even_share
from metashot.pipelines.group import Group
from metashot.pipelines.stages import meta_trainer
from metashot.tasks import pool as pools

pytestmark = pytest.mark.usefixtures("float64")


def assert_same(ours, theirs):
    assert theirs.abs().max() > 1e-3
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-9)


@given(st.integers(16, 23), st.integers(2, 5), st.sampled_from([1, 3]), st.integers(0, 99))
def test_the_fused_block_equals_torch_s_layers(side, images, channels, seed):
    with seeded(seed, CPU), pytest.MonkeyPatch.context() as patch:
        patch.setattr(pooling, "_CACHED_BYTES", 2 * 8 * 3 * side**2)  # Two images at a time.
        ours, maps = conv4(channels, 3), torch.randn(images, channels, side, side)
        for weight in ours.parameters():
            nn.init.normal_(weight)
        layers = [
            layer for block in deepcopy(ours)[:4] for layer in (*block, nn.ReLU(), nn.MaxPool2d(2))
        ]
        theirs, found = nn.Sequential(*layers, nn.Flatten()), []
        for network in (ours, theirs):
            outputs = network.train()(maps)
            slopes = torch.autograd.grad(outputs.cos().sum(), list(network.parameters()))
            with torch.no_grad():
                found.append([outputs, slopes, list(network.buffers()), network.eval()(maps)])
    torch.testing.assert_close(*found, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("statistics", ["support", "query", "running"])
@pytest.mark.parametrize("kept", [0, 2**26])
def test_recomputing_is_chosen_for_a_large_graph_and_changes_nothing(
    store, monkeypatch, statistics, kept
):
    changes = {"method.inner_steps": 7, "method.statistics": statistics, "method.inner_lr": 0.01}
    method, episodes = setup(store, "maml", changes)
    plain = gradient(method, episodes)
    assert not method._large
    monkeypatch.setattr(descent, "CPU_GRAPH_BYTES", 10_000)
    monkeypatch.setattr(recomputing, "KEPT_WEIGHT_BYTES", kept)
    assert_same(gradient(method, episodes), plain)
    assert method._large


def with_network(method, network):
    with seeded(0, CPU):
        other = MAML(Backbone(network(), method.backbone.preprocessing), method.settings, 3)
        nn.init.normal_(other.head.weight, std=0.1)
    return other


@pytest.mark.parametrize("graph_bytes", [2**30, 0])
def test_other_networks_take_a_right_second_order_step(store, monkeypatch, graph_bytes):
    from learn2learn.vision.models import ConvBase

    monkeypatch.setattr(descent, "CPU_GRAPH_BYTES", graph_bytes)
    monkeypatch.setattr(recomputing, "KEPT_WEIGHT_BYTES", 0)
    changes = {"method.inner_steps": 3, "method.inner_lr": 0.01, "backbone.pretrained": False}
    method, episodes = setup(store, "maml", changes, tasks=1)
    peer = with_network(method, lambda: nn.Sequential(ConvBase(8, 3, True), nn.Flatten()))
    dropping = with_network(method, lambda: nn.Sequential(conv4(3, 8), nn.Dropout(0.3)))
    method.backbone.network[:2].requires_grad_(False)
    attention = {"backbone.name": "timm:test_vit", "backbone.input_size": 32}
    for each in (peer, dropping, method, setup(store, "maml", changes | attention)[0]):
        assert slope_error(each, episodes) < 1e-4


def test_the_compiled_step_equals_the_plain_one_at_any_rate(store):
    # 20 px pools an odd map, and the weights' signs are mixed.
    method, episodes = setup(store, "maml", {"backbone.input_size": 20})
    chosen = method.compile_for(1, forced=True)
    for rate in (0.05, 0.02):
        method.settings = method.settings.model_copy(update={"inner_lr": rate})
        chosen.compiles = False
        plain = gradient(method, episodes)
        chosen.compiles = True
        with seeded(0, CPU):
            assert_same(gradient(method, episodes), plain)
        assert (chosen.obstacle, len(chosen._compiled)) == ("", 1)
    assert any((local_home() / "compiled").rglob("*.so"))


def test_compiled_code_that_disagrees_is_not_used(monkeypatch):
    def wrong(graph, *_):
        return lambda *inputs: [1.5 * each for each in graph(*inputs)]

    monkeypatch.setattr("torch._inductor.compile", wrong)
    with pytest.raises(ArithmeticError):
        compiling.compiled(lambda x: [x - x.sin()], [torch.ones(3, requires_grad=True)])


def test_only_a_long_run_is_compiled(store):
    method = tiny_job(store, "maml").card.build()
    assert method.compile_for(10_000, forced=False)
    assert not method.compile_for(9_999, forced=False)
    assert not tiny_job(store, "fomaml").card.build().compile_for(10**9, forced=True)


WITHOUT_COMPILER = """
import sys, pathlib
from helpers import tiny_job
from metashot.data_prep.store import Store
from metashot.pipelines.group import Group

for wish in (True, False):
    job = tiny_job(Store(sys.argv[1]), "maml", {"train.compile": wish})
    folder = pathlib.Path(sys.argv[2], str(wish))
    found = job.execute(folder, Group(), lambda event: event.note and print(event.note))
    print([point["loss"] for point in found.stages["train"].curves.values()])
"""


def test_without_a_compiler_it_runs_uncompiled(store, tmp_path):
    missing = {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    environment = os.environ | missing | {"PYTHONPATH": str(ROOT / "tests")}
    line = [sys.executable, "-c", WITHOUT_COMPILER, store.folder, tmp_path]
    _, said, asked, plain = subprocess.check_output(line, env=environment, text=True).splitlines()
    assert said.startswith("It runs uncompiled") and "compiler" in said
    assert asked == plain


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    def switch():
        monkeypatch.setattr(MAML, "batches_on", lambda self, device: True)

    return switch


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("maml", {}),
        ("fomaml", {}),
        ("maml", {"method.statistics": "query"}),
        ("maml", {"method.statistics": "running"}),
        ("maml", {"backbone.name": "resnet12", "backbone.width": 2}),
        ("maml", {"backbone.name": "resnet10", "backbone.width": 2, "backbone.input_size": 64}),
    ],
    ids=str,
)
def test_tasks_batched_with_vmap_equal_the_loop(store, as_on_a_gpu, name, changes):
    method, episodes = setup(store, name, changes, tasks=3)

    def results():
        with torch.no_grad():
            logits = method.eval().predict(method.adapt(episodes.support), episodes.query)
        return torch.cat([logits.flatten(), gradient(method.train(), episodes)])

    looped = results()
    as_on_a_gpu()
    assert_same(results(), looped)
    assert not isinstance(method.adapt(episodes.support), list)


def test_a_replayed_graph_sees_new_tasks_and_new_weights(store):
    def capture(work):
        """Like a CUDA graph, it knows only the tensors of its first call."""
        results = work()
        return lambda: torch._foreach_copy_(results, work()), results

    method, episodes = setup(store, "maml")
    replayed = Replayed(lambda tasks: [gradient(method, tasks)], capture)
    first = replayed(episodes)[0].clone()
    other = replace(episodes, query=episodes.query.flip(0), answers=episodes.answers.flip(1))
    with torch.no_grad():
        method.head.weight *= 2
    assert_same(replayed(other)[0], gradient(method, other))
    assert not torch.allclose(replayed(other)[0], first)
    assert len(replayed._graphs) == 1


@given(st.integers(1, 200), st.integers(1, 300))
def test_micro_batches_on_a_gpu_fit_and_have_one_shape(tasks, fitting):
    size = even_share(tasks, fitting)
    assert size <= fitting and tasks % size == 0
    assert all(tasks % larger for larger in range(size + 1, fitting + 1))


class NoWaiting(TorchDispatchMode):
    """Refuses what would make the host wait for a GPU: a value, or a shape that depends on one."""

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        by_position = function is torch.ops.aten.index.Tensor and all(
            index is None or index.dtype != torch.bool for index in arguments[1]
        )
        assert by_position or not waits & set(function.tags), function
        return function(*arguments, **options or {})


def test_a_batched_step_asks_the_device_for_no_value(store, as_on_a_gpu, monkeypatch):
    as_on_a_gpu()
    monkeypatch.setattr(pools, "has_room", lambda size, device: True)
    changes = {"train.micro_batch": 4, "train.augment": {"crop": 2, "flip": True, "jitter": 0.2}}
    job = tiny_job(store, "maml", changes)
    updater = meta_trainer(job, job.card.build(), Group())
    updater.warm_up(0)
    with NoWaiting():
        updater.accumulate(1)
        with pytest.raises(AssertionError):
            bool(F.relu(torch.ones(1)))


def test_images_on_the_device_are_those_of_the_store(store, monkeypatch):
    items = np.random.default_rng(0).integers(0, 700, (3, 40))
    split = store.manifest.split
    mapped = pools.Pool(store, split, "train", rotations=True).images(items, CPU)
    monkeypatch.setattr(pools, "has_room", lambda size, device: True)
    monkeypatch.setattr(pools, "rows_per_shard", lambda *_: 50)
    resident = pools.Pool(store, split, "train", rotations=True)
    assert torch.equal(resident.images(items, CPU), mapped)
    assert resident._resident[CPU] is not None


def test_the_gpu_script_passes_on_a_cpu_without_ray_or_mlflow(tmp_path):
    for absent in ("ray", "mlflow", "s3fs", "optuna", "psutil"):
        (tmp_path / f"{absent}.py").write_text("raise ImportError")
    line = [sys.executable, ROOT / "benchmarks/gpu.py", "--device=cpu", "--seconds=0.01"]
    line += ["--meta-batch=2", "--only=CIFAR-FS 1-shot, 1-step"]
    found = json.loads(
        subprocess.check_output(line, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    )
    assert found["float64_gap"] < 1e-9
    assert found["metashot"] > 0 < found["learn2learn"]
