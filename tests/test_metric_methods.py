"""What makes each metric or memory method that algorithm, against a peer or a plain loop."""

import itertools
from dataclasses import replace

import numpy as np
import ot
import pytest
import torch
import torch.nn.functional as F
from easyfsl.methods import FEAT, MatchingNetworks, RelationNetworks
from torch import nn
from torch.testing import assert_close

from metashot.methods.backbones.backbone import Preprocessing
from metashot.methods.backbones.factory import make_backbone
from metashot.methods.backbones.settings import BackboneSettings
from metashot.methods.memory.mann import shuffled
from metashot.methods.solvers import sinkhorn
from references import CHANNELS, SIDE, WAYS, WIDTH, build, images, logits_of, parts, task

pytestmark = pytest.mark.usefixtures("float64")
UNEVEN = (1, 3, 2)


def table(score, tasks):
    """[query, way], from `score(a query, a class's examples)`."""
    support, labels, query = parts(tasks)
    rows = [[score(one, support[labels == way]) for way in range(WAYS)] for one in query]
    return torch.stack([torch.stack(row) for row in rows])


def local(features):
    return features.reshape(-1, CHANNELS)


def test_siamese_averages_the_verdicts_on_pairs_and_trains_on_them():
    method, tasks = build("siamese"), task(shots=UNEVEN)
    expected = table(lambda q, own: method.verdict((own - q).abs()).sigmoid().mean(), tasks)
    assert_close(logits_of(method, tasks).exp(), expected)
    support, labels, query = parts(tasks)
    odds, same = method.verdict((query[:, None] - support).abs())[..., 0], labels == tasks.answers.T
    halves = (F.binary_cross_entropy_with_logits(odds[m], same[m].double()) for m in (same, ~same))
    assert_close(method.loss(tasks).loss[0], sum(halves) / 2)


def test_matching_has_easyfsl_s_context_and_sums_attention_by_class():
    method, tasks = build("matching", reads=sum(UNEVEN)), task(shots=UNEVEN)
    support, labels, query = parts(tasks)
    modules = {"support_encoder": method.context, "query_encoder": method.reader}
    peer = MatchingNetworks(feature_dimension=WIDTH, **modules)
    peer.process_support_set(support, labels)
    read, context = peer.encode_query_features(query), peer.contextualized_support_features
    attention = (20 * F.cosine_similarity(read[:, None], context, dim=-1)).softmax(1)
    assert_close(logits_of(method, tasks).softmax(1), attention @ F.one_hot(labels).double())


def test_relation_equals_easyfsl_on_whole_pairs_and_trains_on_squared_error():
    method, tasks = build("relation", filters=8), task(shots=UNEVEN)
    module = nn.Sequential(method.first, method.rest, nn.Sigmoid())
    peer = RelationNetworks(feature_dimension=CHANNELS, relation_module=module)
    support, labels, query = parts(tasks)
    support, query = (
        each.view(-1, SIDE, SIDE, CHANNELS).permute(0, 3, 1, 2) for each in (support, query)
    )
    peer.process_support_set(support, labels)
    assert_close(logits_of(method, tasks).sigmoid(), peer(query))
    expected = F.mse_loss(peer(query), F.one_hot(tasks.answers[0]).double())
    assert_close(method.loss(tasks).loss[0], expected)


def emd_similarity(one, other):
    ours, theirs = local(one), local(other)
    a, b = (
        np.maximum((u @ v.mean(0)).detach().numpy(), 0) + 1e-3
        for u, v in ((ours, theirs), (theirs, ours))
    )
    ours, theirs = (each - each.mean(1, keepdim=True) for each in (ours, theirs))
    similar = F.cosine_similarity(ours[:, None], theirs, dim=-1)
    flow = ot.emd(len(a) * a / a.sum(), len(a) * b / b.sum(), 1 - similar.detach().numpy())
    return 12.5 / len(a) * (similar * torch.from_numpy(flow)).sum()


def test_deepemd_equals_pot_pair_by_pair_and_sinkhorn_comes_near():
    tasks = task(shots=(1, 1, 1))
    expected = table(lambda query, own: emd_similarity(query, own[0]), tasks)
    assert_close(logits_of(build("deepemd", solver="exact"), tasks), expected)
    assert_close(
        logits_of(build("deepemd", smoothing=0.03, rounds=3000), tasks), expected, atol=0.1, rtol=0
    )


def test_deepemd_s_structured_layer_descends_on_the_support_set():
    tasks = task(shots=UNEVEN)
    support, labels, _ = parts(tasks)
    sets = torch.stack([support[labels == way].mean(0) for way in range(WAYS)]).requires_grad_()
    optimizer = torch.optim.SGD([sets], lr=5)
    for _ in range(3):
        optimizer.zero_grad()
        logits = [emd_similarity(image, each) for image in support for each in sets]
        F.cross_entropy(torch.stack(logits).view(-1, WAYS), labels).backward()
        optimizer.step()
    method = build("deepemd", solver="exact", structured_steps=3, structured_lr=5)
    assert_close(method.adapt(tasks.support)[0].flatten(1), sets)


def test_sinkhorn_equals_pot_s():
    random = torch.Generator().manual_seed(0)
    costs = 5 * torch.rand(4, 5, 6, generator=random)
    rows, columns = (torch.rand(4, n, generator=random).softmax(1) for n in (5, 6))
    for n, plan in enumerate(sinkhorn((-costs).exp(), rows, columns, 300)):
        assert_close(plan, ot.sinkhorn(rows[n], columns[n], costs[n], 1))


@pytest.mark.parametrize("shots", [(1, 1, 1), UNEVEN])
def test_frn_equals_a_least_squares_reconstruction(shots):
    method, tasks = build("frn"), task(shots=shots)

    def score(query, own):
        pool = local(own)
        penalty = len(pool) / CHANNELS * method.log_penalty.exp() + 1e-6
        stacked = torch.cat([pool.T, penalty.sqrt() * torch.eye(len(pool))])
        mix = torch.linalg.lstsq(stacked, F.pad(local(query), (0, len(pool))).T).solution.T
        return (
            -method.scale
            * (local(query) - method.log_gain.exp() * mix @ pool).square().sum()
            / SIDE**2
        )

    assert_close(logits_of(method, tasks), expected := table(score, tasks))
    one_way = method.adapt(tasks.support)[:, :1]  # Few ways take the other form of the error.
    assert_close(method.predict(one_way, tasks.query)[0], expected[:, :1])
    support, labels, _ = parts(tasks)
    pools = [local(support[labels == way]) / support.norm() for way in range(WAYS)]
    overlap = sum((a @ b.T).square().sum() for a, b in itertools.combinations(pools, 2))
    assert_close(
        method.loss(tasks).loss[0], F.cross_entropy(expected, tasks.answers[0]) + 0.03 * overlap
    )


def test_dn4_compares_an_image_with_a_class_in_value_and_gradient():
    def score(query, own):
        return F.cosine_similarity(local(query)[:, None], local(own), dim=-1).topk(3).values.sum()

    tasks = task(shots=UNEVEN)
    given = tasks.support.inputs.requires_grad_(), tasks.query.requires_grad_()
    ours, theirs = logits_of(build("dn4"), tasks), table(score, tasks)
    assert_close(ours, theirs)
    assert_close(*(torch.autograd.grad(each.square().sum(), given) for each in (ours, theirs)))


def test_feat_equals_easyfsl_around_torch_s_attention_and_contrasts_within_classes():
    method, tasks = build("feat"), task()
    attention = nn.MultiheadAttention(WIDTH, 1, batch_first=True)
    attention.in_proj_weight, attention.out_proj = method.projections.weight, method.output

    def block(values, *_):
        return method.norm(values + attention(values, values, values)[0]), None

    peer, (support, labels, query) = FEAT(attention_module=block), parts(tasks)
    peer.process_support_set(support, labels)
    assert_close(logits_of(method, tasks), expected := -peer(query).square() / 64)
    every, labels = torch.cat([support, query]), torch.cat([labels, tasks.answers[0]])
    moved = torch.stack([block(every[labels == way][None])[0][0] for way in range(WAYS)])
    distances = torch.cdist(moved.flatten(0, 1), moved.mean(1)).square()
    contrast = F.cross_entropy(-distances / 32, labels.sort().values)
    assert_close(
        method.loss(tasks).loss[0], F.cross_entropy(expected, tasks.answers[0]) + 0.1 * contrast
    )


def angular(method, features, prototypes):
    placed = (
        method.scale * F.normalize(each, dim=-1) for each in (features @ method.lift.T, prototypes)
    )
    ours, theirs = placed
    return -(ours[:, None] - theirs).square().sum(-1)


@pytest.mark.parametrize("mode", ["mean", "prototypes", "metric", "lifelong"])
def test_each_of_shot_free_s_modes_fits_what_it_names(mode):
    method, tasks = build("shot-free", mode=mode, inner_steps=3, inner_lr=0.1), images(shots=UNEVEN)
    copy, (support, labels, query) = build("shot-free"), parts(tasks)
    lifted = F.normalize(copy.backbone(support) @ copy.lift.T).detach()
    prototypes = torch.stack([lifted[labels == way].mean(0) for way in range(WAYS)])
    weights = [prototypes.requires_grad_(), copy.lift, copy.scale, *copy.backbone.parameters()]
    fitted = weights[: {"mean": 0, "prototypes": 1, "metric": 3, "lifelong": None}[mode]]
    for _ in range(3 if fitted else 0):
        loss = F.cross_entropy(angular(copy, copy.backbone(support), prototypes), labels)
        for weight, slope in zip(fitted, torch.autograd.grad(loss, fitted), strict=True):
            weight.data -= 0.1 * slope
    with torch.no_grad():
        found = logits_of(method, method.embed(tasks))
    assert_close(found, angular(copy, copy.backbone(query), prototypes))


def test_shot_free_trains_free_prototypes_and_adds_classes_without_the_old_images():
    method, tasks = build("shot-free", dropout=0), task(shots=UNEVEN)
    support, labels, query = parts(tasks)
    logits = angular(method, torch.cat([support, query]), method.prototypes[[5, 0, 3]])
    expected = F.cross_entropy(logits, torch.cat([labels, tasks.answers[0]]))
    assert_close(method.loss(tasks).loss[0], expected)

    first = replace(tasks.support, inputs=support[None, :4], labels=labels[None, :4], ways=2)
    forgotten = replace(tasks.support, inputs=support.where(labels[:, None] == 2, torch.nan)[None])
    grown = method.extend(method.adapt(first), forgotten, 2)
    assert_close(method.predict(grown, tasks.query)[0], logits_of(method, tasks))


def test_mann_equals_a_loop_with_delayed_labels_and_least_used_writes():
    method = build("mann", slots=16, slot_width=5, hidden=7, heads=2)
    tasks = task(shots=(5, 5, 5))  # More writes than slots, so some are cleared.
    support, labels, query = parts(tasks)
    state, told = (torch.zeros(7), torch.zeros(7)), torch.zeros(WAYS)
    memory, usage, before = torch.zeros(16, 5), torch.zeros(16), torch.zeros(2, 16)

    def step(example):
        hidden, cell = method.controller(torch.cat([method.norm(example), told]), state)
        keys = method.keys(hidden).tanh().view(2, 1, 5)
        reads = (10 * F.cosine_similarity(keys, memory + 1e-6, dim=-1)).softmax(1)
        return (hidden, cell), reads, method.output(torch.cat([hidden, *(reads @ memory)]))

    order = shuffled(tasks.support.mask, tasks.support.seeds)[0]
    assert sorted(order.tolist()) == list(range(15)) != order.tolist()
    for position in order:
        state, reads, _ = step(support[position])
        least = sorted(range(16), key=lambda slot, usage=usage: usage[slot].item())[:2]
        memory, usage = memory.index_fill(0, torch.tensor(least[0]), 0), 0.95 * usage + reads.sum(0)
        for head, gate in enumerate(method.gates(state[0]).sigmoid()):
            write = gate * before[head] + (1 - gate) * torch.eye(16)[least[head]]
            memory = memory + write[:, None] * method.additions(state[0]).tanh().view(2, 5)[head]
            usage = usage + write
        told, before = torch.eye(WAYS)[labels[position]], reads
    assert_close(logits_of(method, tasks), torch.stack([step(each)[2] for each in query]))


def test_memory_matching_merges_keys_of_one_class_and_predicts_the_last_layer():
    method, tasks = build("memory-matching", key_width=2, hidden=4), task(shots=(4, 4, 4))
    (support, labels, query), slots, owners = parts(tasks), [], []
    for key, label in zip(F.normalize(method.to_key(support)), labels, strict=True):
        nearest = max(range(len(slots)), key=lambda n, key=key: slots[n] @ key, default=None)
        if nearest is not None and owners[nearest] == label:
            slots[nearest] = F.normalize(slots[nearest] + key, dim=0)
        else:
            slots, owners = [*slots, key], [*owners, label]
    memory = torch.stack(slots)
    assert WAYS < len(memory) < len(support)
    examples = support + method.from_key((method.to_key(support) @ memory.T).softmax(1) @ memory)
    gains = method.to_gains(method.context(memory)[1][0].sum(0))
    attention = (method.after(gains * method.before(query)) @ examples.T / WIDTH**0.5).softmax(1)
    assert_close(logits_of(method, tasks).softmax(1), attention @ F.one_hot(labels).double())


@pytest.mark.parametrize(
    ("name", "poolings", "shape"),
    [
        ("conv4", 2, (8, 8, 4)),
        ("resnet12", 3, (4, 4, 40)),
        ("timm:test_resnet", None, (1, 1, 96)),
        ("timm:test_vit", None, (2, 2, 64)),
    ],
)
def test_backbones_give_their_maps(name, poolings, shape):
    inputs = Preprocessing(size=32, resize="", input_size=32, mean=[0] * 3, std=[1] * 3)
    settings = BackboneSettings(name=name, width=4, poolings=poolings, pretrained=False)
    backbone, pixels = make_backbone(settings, inputs).eval(), torch.rand(2, 3, 32, 32)
    pooled = backbone(pixels)
    backbone.give_maps(True)
    assert backbone.map_shape == shape
    if "resnet" in name:
        assert_close(backbone.local(backbone(pixels)).mean(1), pooled)
