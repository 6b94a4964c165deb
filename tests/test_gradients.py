"""Meta-gradients against independent references, in float64."""

from copy import deepcopy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector

from helpers import CPU, tiny_job
from metashot.methods.optimisation.inner_loop import descend
from metashot.methods.randomness import TaskNoise, seeded
from metashot.tasks.sampler import EpisodeSampler

pytestmark = pytest.mark.usefixtures("float64")


def setup(store, name, changes=None, tasks=2):
    job = tiny_job(store, name, {"protocol.shots": 2} | (changes or {}))
    method = job.card.build()
    # Weights at zero would hide second-order terms, and leave ReLUs on their kink.
    with torch.no_grad(), seeded(0, CPU):
        for weight in method.parameters():
            weight += 0.1 * torch.randn_like(weight) * (weight == 0)
            weight.view(-1)[::3] *= -1  # Conv4 pools before it scales, so a scale's sign matters.
    pool = job.training_pool
    sampler = EpisodeSampler(pool, job.recipe.train_shape, 0)
    return method, sampler.load(range(tasks), partial(pool.images, device=CPU))


def trainable(method):
    return [weight for weight in method.parameters() if weight.requires_grad]


def loss_of(method, episodes):
    return method.loss(method.embed(episodes)).loss.mean()


def gradient(method, episodes):
    found = torch.autograd.grad(
        loss_of(method, episodes), trainable(method), materialize_grads=True
    )
    return torch.cat([each.flatten() for each in found])


def slope_error(method, episodes, step=1e-7):
    """The worst relative gap between the gradient and central differences, in three directions."""
    found, weights = gradient(method, episodes), trainable(method)
    start, errors = parameters_to_vector(weights).detach(), []
    for seed in range(3):
        direction = torch.randn(len(start), generator=torch.Generator().manual_seed(seed))
        direction = F.normalize(direction, dim=0)
        losses = []
        for point in (start + step * direction, start - step * direction, start):
            nn.utils.vector_to_parameters(point, weights)
            losses.append(loss_of(method, episodes).item())
        slope = (losses[0] - losses[1]) / (2 * step)
        errors.append(abs(slope - found @ direction) / (found.norm() / len(start) ** 0.5))
    return max(errors)


class SupportNorm(nn.BatchNorm2d):
    """Normalises a whole batch by the statistics of its first six images."""

    def forward(self, maps):
        variance, mean = torch.var_mean(maps[:6], (0, 2, 3), correction=0, keepdim=True)
        normalised = (maps - mean) / (variance + self.eps).sqrt()
        return normalised * self.weight[:, None, None] + self.bias[:, None, None]


@pytest.mark.parametrize("statistics", ["query", "support", "running"])
@pytest.mark.parametrize("name", ["maml", "fomaml"])
def test_maml_equals_learn2learn(store, name, statistics):
    from learn2learn.algorithms import MAML

    method, episodes = setup(
        store, name, {"method.statistics": statistics, "method.inner_steps": 3}
    )
    norm = SupportNorm if statistics == "support" else nn.BatchNorm2d
    blocks = [
        nn.Sequential(
            nn.Conv2d(n, 8, 3, padding=1, bias=False), norm(8), nn.ReLU(), nn.MaxPool2d(2)
        )
        for n in (3, 8, 8, 8)
    ]
    network = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(8, 3)).train(statistics != "running")
    with torch.no_grad():
        for theirs, ours in zip(network.parameters(), method.parameters(), strict=True):
            theirs.copy_(ours)
    reference = MAML(network, lr=method.settings.inner_lr, first_order=name == "fomaml")

    for task in range(2):
        support, query = (
            (images[task] - method.backbone.mean) / method.backbone.std
            for images in (episodes.support.inputs, episodes.query)
        )
        learner = reference.clone()
        for _ in range(3):
            learner.adapt(F.cross_entropy(learner(support), episodes.support.labels[task]))
        logits = learner(torch.cat([support, query]))[6:] if norm is SupportNorm else learner(query)
        (F.cross_entropy(logits, episodes.answers[task]) / 2).backward()

    expected = torch.cat([weight.grad.flatten() for weight in network.parameters()])
    assert expected.abs().max() > 1e-3
    torch.testing.assert_close(gradient(method, episodes), expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"method.statistics": "query"},
        {"backbone.name": "resnet12", "backbone.width": 2},
        {"backbone.name": "resnet10", "backbone.width": 2, "backbone.input_size": 64},
        {"backbone.name": "timm:test_resnet", "backbone.input_size": 64},
        {"backbone.name": "timm:test_vit", "backbone.input_size": 32},
    ],
    ids=str,
)
def test_maml_equals_finite_differences(store, changes):
    changes = {"backbone.pretrained": False, "method.inner_lr": 0.01} | changes
    assert slope_error(*setup(store, "maml", changes, tasks=1)) < 1e-4


def test_first_order_maml_drops_a_term_that_finite_differences_see(store):
    method, episodes = setup(store, "fomaml")
    assert gradient(method, episodes).norm() > 1e-3
    assert slope_error(method, episodes) > 1e-2


def test_frozen_weights_stay_out_of_the_inner_loop(store):
    method, episodes = setup(store, "maml")
    method.backbone.network[:2].requires_grad_(False)
    adapted = method.adapt(episodes.support)[0].weights
    assert not any(name.startswith("backbone.network.0") for name in adapted)
    assert slope_error(method, episodes) < 1e-4


@pytest.mark.parametrize("rate", [0.01, 0.3, 0.9])
def test_dropout_takes_its_share_anew_for_each_task_and_call(rate):
    noise, values = TaskNoise((1, 2)), torch.full((2, 301, 333), 3.0)
    kept = torch.cat([noise.drop(values, rate), noise.drop(values, rate)]).flatten(1) / 3
    assert set(kept.unique().tolist()) == {0, 1}
    torch.testing.assert_close(kept.mean(1), torch.full((4,), 1 - rate), rtol=0, atol=0.005)
    torch.testing.assert_close(kept.corrcoef(), torch.eye(4), rtol=0, atol=0.02)


LEO_TERMS = {
    "method.kl_weight": 0.1,
    "method.l2_penalty": 0.01,
    "method.orthogonality_penalty": 0.1,
    "method.weight_lr": 0.1,
    "method.dropout": 0.2,
}


def test_leo_equals_finite_differences_with_its_noise_fixed(store):
    # The encoder penalty has a stop-gradient, so by design it is not the derivative of its value.
    method, episodes = setup(store, "leo", LEO_TERMS | {"method.encoder_penalty": 0})
    assert method.training
    assert slope_error(method, episodes) < 1e-4


@pytest.mark.parametrize(
    "term", ["kl_weight", "encoder_penalty", "l2_penalty", "orthogonality_penalty"]
)
def test_each_leo_regulariser_changes_the_gradient(store, term):
    without, full = (gradient(*setup(store, "leo", {f"method.{term}": w})) for w in (0, 1))
    assert not torch.allclose(without, full, rtol=1e-6, atol=1e-9)


def test_leo_s_orthogonality_term_is_the_mean_squared_cosine(store):
    (method, episodes), (without, _) = (
        setup(store, "leo", {"method.orthogonality_penalty": weight}) for weight in (1, 0)
    )
    rows = method.decoder.weight.T
    expected = (torch.cosine_similarity(rows[:, None], rows, dim=-1) - torch.eye(4)).square().mean()
    torch.testing.assert_close(loss_of(method, episodes) - loss_of(without, episodes), expected)


def test_leo_equals_a_plain_loop_over_pairs_and_steps(store):
    method, episodes = setup(store, "leo", LEO_TERMS, tasks=1)
    episodes = method.eval().embed(episodes)
    features, labels = F.normalize(episodes.support.inputs[0]), episodes.support.labels[0]
    codes = method.encoder(features)
    first, second, third = method.relation

    def relate(one):
        pairs = [third(second(first(torch.cat([one, other])).relu()).relu()) for other in codes]
        return torch.stack(pairs).mean(0)

    related = torch.stack([relate(code) for code in codes])
    latent = torch.stack([related[labels == way].mean(0)[:4] for way in range(3)])

    def loss(weights):
        return F.cross_entropy(features @ weights.T, labels, reduction="sum") / 2

    for _ in range(5):
        step = torch.autograd.grad(loss(method.decoder(latent)[:, :8]), latent)[0]
        latent = latent - method.latent_rates * step
    weights = method.decoder(latent)[:, :8]
    for _ in range(5):
        weights = weights - method.weight_rates * torch.autograd.grad(loss(weights), weights)[0]

    logits = method.predict(method.adapt(episodes.support), episodes.query)
    torch.testing.assert_close(logits[0], F.normalize(episodes.query[0]) @ weights.T)


@pytest.mark.parametrize("normalize", [False, True])
def test_protonet_equals_squared_distances_to_class_means(store, normalize):
    method, episodes = setup(store, "protonet", {"method.normalize": normalize})
    episodes = deepcopy(method).embed(episodes)
    place = partial(F.normalize, dim=-1) if normalize else torch.clone
    prototypes = place(place(episodes.support.inputs).unflatten(1, (3, 2)).mean(2))
    expected = -torch.cdist(place(episodes.query), prototypes).square() * (10 if normalize else 1)
    torch.testing.assert_close(method.loss(episodes).logits, expected)


def test_evaluation_keeps_no_graph():
    start = {"x": torch.ones(2, requires_grad=True)}
    with torch.no_grad():
        end = descend(start, lambda at: at["x"].square().sum(), 3, 0.25)["x"]
    assert end.grad_fn is None
    assert end.tolist() == [0.125, 0.125]
