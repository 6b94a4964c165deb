"""The transfer methods against scikit-learn, autograd and torch's optimisers."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsClassifier
from torch import nn

from metashot.methods.transfer.aggregate import Aggregate
from references import WAYS, WIDTH, build, images, logits_of, parts, task

pytestmark = pytest.mark.usefixtures("float64")


@given(
    shots=st.lists(st.integers(1, 14), min_size=WAYS, max_size=WAYS),
    c=st.sampled_from([0.1, 1, 30]),
    length=st.sampled_from([0.15, 1, 4]),
    seed=st.integers(0, 99),
)
def test_logistic_regression_agrees_with_scikit_learn_s(shots, c, length, seed):
    tasks = task(shots=shots, seed=seed)
    tasks = tasks.with_inputs(length * tasks.support.inputs + 1, length * tasks.query + 1)
    support, labels, query = parts(tasks)
    reference = LogisticRegression(C=c, tol=1e-12, solver="newton-cholesky").fit(support, labels)
    found = logits_of(build("rfs", c=c), tasks).softmax(1)
    np.testing.assert_allclose(found, reference.predict_proba(query), atol=2e-3)


def descended(weights, logits, labels, steps=30):
    optimizer = torch.optim.SGD(weights, lr=0.05, momentum=0.9, nesterov=True, weight_decay=0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        F.cross_entropy(logits(), labels).backward()
        optimizer.step()


@pytest.mark.parametrize("shots", [(2, 1, 3), (12, 12, 12)], ids=["span", "features"])
def test_both_baselines_take_the_steps_of_torch_s_sgd(shots):
    tasks, settings = task(shots=shots), {"steps": 30, "lr": 0.05, "weight_decay": 0.01}
    support, labels, query = parts(tasks)
    head = nn.Linear(WIDTH, WAYS)
    nn.init.zeros_(head.weight), nn.init.zeros_(head.bias)
    descended(head.parameters(), lambda: head(support), labels)
    torch.testing.assert_close(logits_of(build("baseline", **settings), tasks), head(query))

    means = torch.stack([F.normalize(support)[labels == way].mean(0) for way in range(WAYS)])
    directions, gains = F.normalize(means).requires_grad_(), torch.ones(WAYS, requires_grad=True)

    def cosine(features=support):
        return 2 * gains * torch.cosine_similarity(features[:, None], directions, dim=-1)

    descended([directions, gains], cosine, labels)
    torch.testing.assert_close(logits_of(build("baseline++", **settings), tasks), cosine(query))


@pytest.mark.parametrize("neighbours", [1, 3, 5])
def test_knn_has_scikit_learn_s_votes_and_gives_a_tie_to_the_nearest(neighbours):
    support, labels, query = parts(tasks := task(shots=(4, 2, 3)))
    reference = KNeighborsClassifier(neighbours).fit(support, labels)
    logits = logits_of(build("knn", neighbours=neighbours), tasks)
    votes = reference.predict_proba(query) * neighbours
    np.testing.assert_allclose((logits.exp() - 0.5).floor(), votes)
    for guess, counts, near in zip(
        logits.argmax(1), votes, reference.kneighbors(query)[1], strict=True
    ):
        assert guess == next(way for way in labels[near] if counts[way] == counts.max())


def test_meta_baseline_scales_cosines_to_the_means_of_raw_features():
    method, (support, _, query) = build("meta-baseline"), parts(tasks := task())
    cosines = torch.cosine_similarity(query[:, None], support.view(WAYS, 2, -1).mean(1), dim=-1)
    torch.testing.assert_close(logits_of(method, tasks), method.scale * cosines)
    assert torch.autograd.grad(method.loss(tasks).loss.sum(), method.scale)[0] != 0


def test_aggregate_equals_sur_on_whole_features_and_turns_down_noise():
    (backbone := build("protonet").backbone).parts = [12, 12]
    method, tasks = Aggregate(backbone, Aggregate.Settings(), WAYS), task(shots=(5, 5, 5))
    tasks.support.inputs[..., 12:] = torch.randn(15, 12)
    support, labels, query = parts(tasks)
    scores = torch.zeros(2, 1, requires_grad=True)

    def cosines(features):
        def weighted(values):
            return (F.normalize(values.view(-1, 2, 12), dim=-1) * scores.sigmoid()).flatten(1)

        means = weighted(support).view(WAYS, 5, -1).mean(1)
        return torch.cosine_similarity(weighted(features)[:, None], means, dim=-1)

    optimizer = torch.optim.Adadelta([scores], lr=100)
    for _ in range(40):
        optimizer.zero_grad()
        F.cross_entropy(cosines(support), labels).backward()
        optimizer.step()
    torch.testing.assert_close(logits_of(method, tasks), 10 * cosines(query))
    assert scores[0] > scores[1]


def two_layers():
    return nn.Sequential(nn.Conv2d(1, 4, 2), nn.Tanh(), nn.Conv2d(4, 6, 2), nn.Flatten())


def tuned_copy(method, loss, weights, steps):
    backbone = deepcopy(method.backbone)
    optimizer = torch.optim.Adam(weights(backbone), lr=0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(backbone).backward()
        optimizer.step()
    return backbone


@pytest.mark.parametrize("layers", [None, 1])
def test_fine_tuning_equals_adam_on_a_copy_of_the_chosen_layers(layers):
    settings = {"steps": 4, "lr": 0.01, "head_lr": 0.01, "patience": 0, "augment": {}}
    method = build("finetune", two_layers(), layers=layers, **settings)
    support, labels, query = parts(tasks := images())
    head = F.normalize(method.backbone(support).view(WAYS, 2, -1).mean(1)).detach().requires_grad_()

    def logits(backbone, inputs):
        return 10 * torch.cosine_similarity(backbone(inputs)[:, None], head, dim=-1)

    backbone = tuned_copy(
        method,
        lambda backbone: F.cross_entropy(logits(backbone, support), labels),
        lambda backbone: [head, *(backbone.network[2] if layers else backbone).parameters()],
        steps=4,
    )
    with torch.no_grad():
        torch.testing.assert_close(logits_of(method, tasks), logits(backbone, query))


@torch.no_grad()
def test_fine_tuning_stops_where_held_out_examples_get_worse():
    def logits(tasks, **settings):
        return logits_of(build("finetune", two_layers(), lr=0.02, augment={}, **settings), tasks)

    stops = set()
    for tasks in (images(seed=seed) for seed in range(6)):
        support, labels = tasks.support.inputs, tasks.support.labels
        rest = replace(tasks.support, inputs=support[:, ::2], labels=labels[:, ::2])
        held_out = replace(tasks, support=rest, query=support[:, 1::2])
        losses = [F.cross_entropy(logits(held_out, steps=n), labels[0, 1::2]) for n in range(7)]
        stops.add(best := int(np.argmin(losses)))
        assert torch.equal(
            logits(tasks, steps=6, patience=6), logits(tasks, steps=best, patience=0)
        )
    assert len(stops) > 1


def test_pmf_tunes_on_changed_copies_of_the_support_and_meta_trains_without_steps():
    method = build("pmf", two_layers(), steps=3, lr=0.01)
    method._changed = lambda inputs: inputs.flip(-1)
    support, labels, query = parts(tasks := images())

    def logits(backbone, inputs):
        means = backbone(support).view(WAYS, 2, -1).mean(1)
        return method.scale * torch.cosine_similarity(backbone(inputs)[:, None], means, dim=-1)

    def loss(backbone):
        return F.cross_entropy(logits(backbone, support.flip(-1)), labels)

    backbone = tuned_copy(method, loss, nn.Module.parameters, steps=3)
    with torch.no_grad():
        torch.testing.assert_close(logits_of(method, tasks), logits(backbone, query))
    torch.testing.assert_close(method.loss(tasks).logits[0], logits(method.backbone, query))


@pytest.mark.parametrize("shots", [(1, 2, 4), (10, 20, 12)], ids=["dual", "primal"])
def test_auto_s_head_is_scikit_learn_s_ridge_with_balanced_classes(shots):
    support, labels, query = parts(tasks := task(shots=shots))
    weights = (len(labels) / WAYS / torch.tensor(shots))[labels]
    centred = support - weights @ support / len(labels)
    variance = float(weights @ centred.square().sum(1)) / (len(labels) - 1)
    reference = Ridge(0.1 * variance).fit(support, F.one_hot(labels), sample_weight=weights)
    expected = torch.tensor(reference.predict(query)) - 1 / WAYS
    torch.testing.assert_close(
        logits_of(build("auto", evidence=1e9, familiar=9), tasks), 11 * expected
    )


def test_auto_is_cosine_nearest_centroid_on_familiar_features():
    tasks = task(shots=(1, 2, 4))
    expected = logits_of(build("protonet", normalize=True), tasks)
    assert torch.equal(logits_of(build("auto"), tasks).argsort(1), expected.argsort(1))


@pytest.mark.parametrize("useful", [0, 1])
def test_auto_cross_validates_its_way_to_the_piece_that_holds_the_classes(useful):
    tasks, noisy = task(shots=(8, 8, 8)), slice(12, None) if useful == 0 else slice(12)
    for inputs in (tasks.support.inputs, tasks.query):
        inputs[..., noisy] = torch.randn(inputs[..., noisy].shape, generator=torch.manual_seed(1))
    # Without cross-validation, this offset would make it choose the other piece.
    offset = F.pad(torch.full((12,), 0.0 if useful else 20.0), (0, 12))
    support = replace(tasks.support, inputs=tasks.support.inputs + offset)
    scores = []
    for evidence in (3, 1e9):
        method = build("auto", evidence=evidence)
        method.backbone.parts = [12, 12]
        logits = method.predict(method.adapt(support), tasks.query + offset)
        scores.append((logits.argmax(-1) == tasks.answers).double().mean())
    assert scores[0] > max(0.8, scores[1] + 0.1)
