import pytest
import torch
from torch import nn

from metashot.methods import contract
from metashot.methods.contract import CHECKS, BrokenPromise, check_method, run_check
from metashot.methods.metric.protonet import ProtoNet
from metashot.methods.optimisation.maml import MAML
from metashot.methods.parts.composition import AUGMENTERS
from metashot.methods.registry import METHODS
from metashot.tasks.episodes import Support

SMALLER = {
    "deepemd": {"structured_steps": 2},
    "imaml": {"inner_steps": 5, "solver_steps": 2},
    "mann": {"slots": 16, "slot_width": 16, "hidden": 64, "heads": 2},
    "memory-matching": {"key_width": 16, "hidden": 16},
    "reptile": {"test_inner_steps": 15},
    "aggregate": {"features": {"layers": [1]}, "steps": 5},
    "auto": {"features": {"layers": [1]}},
    "coop": {"epochs": 2, "context": 2},
    "finetune": {"steps": 3, "augment": {"jitter": 0.1}},
    "pmf": {"steps": 2, "augment": {"jitter": 0.1}},
    "zero-shot-protonet": {"width": 64},
}
QUICK = {"steps": 60, "hidden": 64, "samples": 4, "lr": 0.01}
AUGMENTING = [
    {"name": name} | {key: QUICK[key] for key in QUICK if key in kind.defaults}
    for name, kind in AUGMENTERS.items()
]
VARIANTS = [
    *((name, SMALLER.get(name, {})) for name in METHODS),
    ("protonet", {"normalize": True}),
    *(("semi-protonet", {"variant": variant}) for variant in ("distractor", "masked")),
    *(("shot-free", {"mode": m, "inner_steps": 2}) for m in ("prototypes", "metric", "lifelong")),
    ("deepemd", {"solver": "exact", "structured_steps": 1}),
    ("tim", {"solver": "adam"}),
    ("tip-adapter", {"steps": 2}),
    ("semantic-modulation", {"at_test": True, "train_vectors": True, "threshold": 0}),
    ("semantic-modulation", {"at_test": True, "prototype": "median", "ablation": "random-vectors"}),
    ("protonet", {"features": {"transforms": ["power", "whiten", "adapter", "attention"]}}),
    ("frn", {"features": {"transforms": ["centre", "l2"]}}),
    ("tim", {"features": {"views": 2, "augment": {"jitter": 0.1}}, "augmenter": {"name": "noise"}}),
    *(
        ("rfs", {"augmenter": augmenter, "features": {"layers": [1], "transforms": []}})
        for augmenter in AUGMENTING
    ),
    ("maml", {"statistics": "query", "inner_steps": 2}),
    ("maml", {"statistics": "running", "inner_steps": 2}),
]


@pytest.mark.parametrize(("name", "settings"), VARIANTS, ids=str)
def test_every_method_keeps_every_promise(name, settings):
    check_method(METHODS[name], **settings)


class FavoursEarlyQueries(ProtoNet):
    def predict(self, state, query):
        return super().predict(state, query) * torch.linspace(1, 2, query.shape[1])[:, None]


class UndeclaredTransduction(MAML):
    def __init__(self, backbone, settings, ways):
        super().__init__(backbone, settings.model_copy(update={"statistics": "query"}), ways)

    def predict(self, state, query):
        self.declared = True
        try:
            return super().predict(state, query)
        finally:
            self.declared = False

    @property
    def transductive(self):
        return getattr(self, "declared", False)


class MixesTasks(ProtoNet):
    def adapt(self, support):
        return super().adapt(support) - 0.1 * support.inputs.mean((0, 1))


class SharesDropoutAmongTasks(ProtoNet):
    def loss(self, episodes):
        query = nn.functional.dropout(episodes.query)
        return super().loss(episodes.with_inputs(episodes.support.inputs, query))


class CountsPadding(ProtoNet):
    def adapt(self, support):
        labels = support.labels.clamp(min=0)
        return super().adapt(Support(support.inputs, labels, support.ways, support.seeds))


class EvaluatesInTrainingMode(ProtoNet):
    def eval(self):
        return self.train()


class ReadsTheQueryOrder(ProtoNet):
    def predict(self, state, query):
        ways, count = state.shape[1], query.shape[1]
        hint = nn.functional.one_hot(torch.arange(count) * ways // count, ways)
        return super().predict(state, query) + 1000 * hint


class KeepsAnUnsavedWeight(ProtoNet):
    def __init__(self, *args):
        super().__init__(*args)
        self.temperature = 1 + torch.rand(())

    def predict(self, state, query):
        return super().predict(state, query) / self.temperature


class IgnoresTheSupport(ProtoNet):
    def adapt(self, support):
        return super().adapt(support) * 0


BROKEN = {
    FavoursEarlyQueries: contract.queries_permute,
    UndeclaredTransduction: contract.queries_are_independent,
    MixesTasks: contract.tasks_are_independent,
    SharesDropoutAmongTasks: contract.tasks_are_independent,
    CountsPadding: contract.padding_is_ignored,
    EvaluatesInTrainingMode: contract.evaluation_changes_nothing,
    ReadsTheQueryOrder: contract.noise_scores_at_chance,
    KeepsAnUnsavedWeight: contract.saving_changes_nothing,
    IgnoresTheSupport: contract.learns,
}


@pytest.mark.parametrize("method", BROKEN)
def test_a_broken_method_fails_its_check(method):
    with pytest.raises(BrokenPromise, match=method.__name__):
        run_check(BROKEN[method], method)


def test_every_check_has_a_broken_method():
    assert set(BROKEN.values()) == set(CHECKS)
