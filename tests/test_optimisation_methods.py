"""What makes each optimisation method that algorithm, against a peer or a plain loop."""

import copy
import math

import learn2learn as l2l
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import Ridge
from torch import nn
from torch.func import functional_call
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close

from metashot.methods.optimisation.imaml import conjugate_gradients
from metashot.pipelines.recipe_files import load_recipe
from metashot.pipelines.update import rate_at
from references import CHANNELS, WAYS, WIDTH, build, images, logits_of, parts, task

pytestmark = pytest.mark.usefixtures("float64")


def learner(method):
    """The backbone and the head as a plain network that shares their weights."""
    return nn.Sequential(method.backbone.network, method.head)


def same_gradients(method, tasks, expected, weights, theirs=None):
    loss = method.train().loss(method.embed(tasks)).loss[0]
    assert_close(loss, expected)
    ours = torch.autograd.grad(loss, weights)
    assert all(each.abs().max() > 0 for each in ours)
    assert_close(ours, torch.autograd.grad(expected, theirs or weights))


def flat_loss(network, inputs, labels):
    """The loss as a function of all the network's weights in one vector."""
    shapes = {name: weight.shape for name, weight in network.named_parameters()}

    def loss(flat):
        pieces = flat.split([shape.numel() for shape in shapes.values()])
        weights = {n: piece.view(shapes[n]) for n, piece in zip(shapes, pieces, strict=True)}
        return F.cross_entropy(functional_call(network, weights, inputs), labels)

    return loss


def test_meta_sgd_equals_learn2learn_in_weights_and_rates():
    method, tasks = build("meta-sgd", inner_steps=2), images()
    (support, labels, query), network = parts(tasks), learner(method)
    rates = [r.detach().view_as(w) for r, w in zip(method.rates, network.parameters(), strict=True)]
    assert min(rate.min() for rate in rates) < 0
    peer = l2l.algorithms.MetaSGD(network, lrs=nn.ParameterList(rates))
    clone = peer.clone()
    for _ in range(2):
        clone.adapt(F.cross_entropy(clone(support), labels))
    expected = F.cross_entropy(clone(query), tasks.answers[0])
    theirs = torch.autograd.grad(expected, [*network.parameters(), *peer.lrs])
    ours = torch.autograd.grad(
        method.train().loss(tasks).loss[0], [*network.parameters(), *method.rates]
    )
    assert_close(parameters_to_vector(ours), parameters_to_vector(theirs))


def test_anil_equals_learn2learn_s_maml_on_the_head():
    method, tasks = build("anil", inner_steps=3), images()
    (support, labels, query), head = parts(tasks), nn.Linear(WIDTH, WAYS)
    head.weight, head.bias = method.weight, method.bias
    clone = l2l.algorithms.MAML(head, lr=0.1).clone()
    for _ in range(3):
        clone.adapt(F.cross_entropy(clone(method.backbone(support)), labels))
    expected = F.cross_entropy(clone(method.backbone(query)), tasks.answers[0])
    same_gradients(method, tasks, expected, list(method.parameters()))


def test_r2d2_equals_scikit_learn_s_ridge_and_is_differentiated_through():
    for width in (WIDTH, 3):  # Both forms of the solution.
        method, tasks = build("r2d2"), task((width,), shots=(1, 3, 2))
        support, labels, query = parts(tasks)
        support, query = (F.pad(F.normalize(each), (0, 1), value=1) for each in (support, query))
        fit = Ridge(method.log_penalty.exp().item(), fit_intercept=False).fit(
            support, F.one_hot(labels)
        )
        assert_close(
            logits_of(method, tasks), method.log_scale.exp() * torch.tensor(fit.predict(query))
        )
    inputs = tasks.support.inputs.requires_grad_()
    assert torch.autograd.gradcheck(
        lambda x: method.loss(tasks.with_inputs(x, tasks.query)).loss, inputs
    )


def test_imaml_solves_the_proximal_problem_and_equals_the_explicit_hessian_s_gradient():
    settings = {"inner_steps": 300, "inner_lr": 0.05, "proximity": 8, "damping": 0}
    method, tasks = build("imaml", solver_steps=60, **settings), images()
    (support, labels, query), network = parts(tasks), learner(method)
    on_support, on_query = (
        flat_loss(network, support, labels),
        flat_loss(network, query, tasks.answers[0]),
    )
    start = parameters_to_vector(network.parameters()).detach()
    solution = torch.cat(
        [w.detach().flatten() for w in method.adapt(tasks.support)[0].weights.values()]
    )
    assert_close(torch.func.grad(on_support)(solution), 8 * (start - solution))
    system = torch.eye(len(start)) + torch.autograd.functional.hessian(on_support, solution) / 8
    expected = torch.linalg.solve(system, torch.func.grad(on_query)(solution))
    found = torch.autograd.grad(method.train().loss(tasks).loss[0], list(network.parameters()))
    assert_close(torch.cat([each.flatten() for each in found]), expected)
    right = [torch.ones(2)]
    assert conjugate_gradients(lambda vector: [-vector[0]], right, 5) == right


def test_reptile_moves_towards_the_weights_that_adam_reaches():
    method, tasks = build("reptile", inner_steps=4, inner_batch=2, inner_lr=0.01), images()
    (support, labels, _), network = parts(tasks), learner(method)
    trained = copy.deepcopy(network)
    optimizer = torch.optim.Adam(trained.parameters(), 0.01, betas=(0.0, 0.999))
    torch.manual_seed(tasks.support.seeds[0])
    for batch in torch.cat([torch.randperm(6), torch.randperm(6)]).view(-1, 2)[:4]:
        optimizer.zero_grad()
        F.cross_entropy(trained(support[batch]), labels[batch]).backward()
        optimizer.step()
    found = torch.autograd.grad(method.train().loss(tasks).loss[0], list(network.parameters()))
    ends = zip(network.parameters(), trained.parameters(), strict=True)
    assert_close(list(found), [start - end for start, end in ends])
    outer = load_recipe("omniglot-reptile").train
    assert (outer.optimizer, outer.momentum, rate_at(outer, outer.steps // 2)) == (
        "sgd",
        0,
        outer.lr / 2,
    )


@pytest.mark.parametrize(
    ("progress", "early"), [(0, 1 / 3), (0.05, 1 / 6), (0.0999, 0.01), (0.1, 0)]
)
def test_maml_plus_has_each_step_s_loss_rates_and_normalisation(progress, early):
    network = nn.Sequential(
        nn.Conv2d(1, CHANNELS, 3, bias=False), nn.BatchNorm2d(CHANNELS), nn.Tanh(), nn.Flatten()
    )
    method, tasks = build("maml++", network, inner_steps=3, statistics="query"), images()
    method.progress, (support, labels, query) = progress, parts(tasks)
    weights, losses = [network[0].weight, method.head.weight, method.head.bias], []
    for step in range(3):
        norm = [
            w + o.view(3, -1)[step]
            for w, o in zip(network[1].parameters(), method.offsets, strict=True)
        ]

        def forward(inputs, weights, norm=norm):
            maps = F.batch_norm(F.conv2d(inputs, weights[0]), None, None, *norm, training=True)
            return F.linear(maps.tanh().flatten(1), *weights[1:])

        loss = F.cross_entropy(forward(support, weights), labels)
        slopes = torch.autograd.grad(loss, weights, create_graph=True)
        rates = [method.rates[number][step] for number in (0, 3, 4)]
        weights = [w - rate * g for w, rate, g in zip(weights, rates, slopes, strict=True)]
        losses.append(F.cross_entropy(forward(query, weights), tasks.answers[0]))
    expected = early * (losses[0] + losses[1]) + (1 - 2 * early) * losses[2]
    same_gradients(method, tasks, expected, [network[0].weight, method.rates[0], *method.offsets])


@torch.no_grad()
def test_mt_net_learns_a_class_whose_unit_is_as_often_masked_as_not():
    method, tasks = build("mt-net").eval(), images()
    method.mask_logits[-1].fill_(-1e-4)
    (adapted,) = method.adapt(tasks.support)
    start = method.transforms[-1] @ method.head.weight
    assert (adapted.weights["head.weight"] - start).norm(dim=1).min() > 1e-3


def test_mt_net_equals_layers_followed_by_transforms_with_masked_units():
    method, tasks = build("mt-net", inner_steps=2), images()
    (support, labels, query), (first, second) = parts(tasks), method.transforms
    torch.manual_seed(tasks.support.seeds[0])
    masks = []
    for logits in method.mask_logits:
        uniform = torch.rand_like(logits)  # The difference of two Gumbel draws is logistic.
        soft = torch.stack([logits + (uniform / (1 - uniform)).log(), 0 * logits]).softmax(0)[0]
        masks.append(((soft > 0.5).double() - soft).detach() + soft)
    assert 0 < masks[0].sum() < CHANNELS

    def forward(inputs, weights):
        maps = F.conv2d(F.conv2d(inputs, *weights[:2]), first[..., None, None])
        return F.linear(F.linear(maps.tanh().flatten(1), *weights[2:]), second)

    weights = list(learner(method).parameters())
    by_unit = [masks[0].view(-1, 1, 1, 1), masks[0], masks[1][:, None], masks[1]]
    for _ in range(2):
        loss = F.cross_entropy(forward(support, weights), labels)
        slopes = torch.autograd.grad(loss, weights, create_graph=True)
        weights = [w - 0.4 * m * g for w, m, g in zip(weights, by_unit, slopes, strict=True)]
    expected = F.cross_entropy(forward(query, weights), tasks.answers[0])
    same_gradients(method, tasks, expected, list(method.parameters()))


def test_the_lstm_learner_gates_each_weight_by_its_own_state():
    method, tasks = build("lstm-learner", inner_steps=2, hidden=3), images()
    (support, labels, query), network = parts(tasks), learner(method)
    on_support = flat_loss(network, support, labels)

    def preprocessed(x):
        large = abs(x) >= math.exp(-10)
        return [math.log(abs(x)) / 10, math.copysign(1, x)] if large else [-1, math.exp(10) * x]

    cells = list(parameters_to_vector(network.parameters()))
    states, gates = [None] * len(cells), [torch.zeros(2)] * len(cells)
    for _ in range(2):
        slopes, loss = torch.func.grad_and_value(on_support)(torch.stack(cells).detach())
        for n, slope in enumerate(slopes.tolist()):
            states[n] = method.lstm(
                torch.tensor(preprocessed(loss.item()) + preprocessed(slope)), states[n]
            )
            own = method.from_weight * cells[n] + method.from_gate * gates[n]
            gates[n] = (method.from_state(states[n][0]) + own).sigmoid()
            cells[n] = gates[n][0] * cells[n] - gates[n][1] * slope
    expected = flat_loss(network, query, tasks.answers[0])(torch.stack(cells))
    same_gradients(method, tasks, expected, list(method.parameters()))
