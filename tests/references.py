"""Small tasks on bare features, for checking a method's arithmetic."""

from dataclasses import replace

import torch
from torch import nn

from metashot.methods.backbones.backbone import Backbone, Preprocessing
from metashot.methods.registry import METHODS
from metashot.tasks.episodes import Episodes, Support

WAYS, SHOTS, QUERIES, CHANNELS, SIDE = 3, 2, 4, 6, 2
WIDTH, MEANING = CHANNELS * SIDE**2, 5


class Features(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(1, CHANNELS, 3)

    def forward_features(self, images):
        return self.convolution(images).tanh()

    def forward(self, images):
        return self.forward_features(images).flatten(1)


def build(name, network=None, **settings):
    """In evaluation mode, with its weights moved off their starting values."""
    torch.manual_seed(0)
    inputs = Preprocessing(size=SIDE + 2, resize="", input_size=SIDE + 2, mean=[0], std=[1])
    kind = METHODS[name]
    method = kind(Backbone(network or Features(), inputs), kind.Settings(**settings), WAYS)
    method.expect_classes(7)
    method.expect_semantics(MEANING)
    for weight in method.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    return method.eval()


def task(shape=(WIDTH,), shots=(SHOTS,) * WAYS, seed=0):
    """One task, whose classes overlap."""
    random = torch.Generator().manual_seed(seed)
    centres = torch.randn(WAYS, *shape, generator=random)

    def draw(counts):
        labels = torch.arange(WAYS).repeat_interleave(torch.tensor(counts))
        return (centres[labels] + torch.randn(len(labels), *shape, generator=random))[None], labels[
            None
        ]

    support = Support(*draw(shots), WAYS, (seed,), False, None, torch.tensor([[5, 0, 3]]))
    query = draw([QUERIES] * WAYS)
    semantics = torch.randn(1, WAYS, MEANING, generator=random)
    return Episodes(replace(support, semantics=semantics), *query)


def images(**options):
    return task((1, SIDE + 2, SIDE + 2), **options)


def parts(tasks):
    """The support, its labels and the queries, without the task's axis."""
    return tasks.support.inputs[0], tasks.support.labels[0], tasks.query[0]


def logits_of(method, tasks):
    return method.predict(method.adapt(tasks.support), tasks.query)[0]
