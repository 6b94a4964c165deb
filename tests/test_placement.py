import pytest
import ray

from helpers import ROOT
from metashot.data_prep.errors import UserError
from metashot.pipelines import placement
from metashot.pipelines.placement import Node, choose_layout, layout_on_cluster, wait_for_room
from metashot.pipelines.recipe_files import load_recipe


def recipe(*overrides):
    return load_recipe("demo", ["train.meta_batch=8", *overrides])


@pytest.mark.parametrize(
    ("overrides", "nodes", "expected"),
    [
        ([], [Node(2)], (2, 1, False)),
        ([], [Node(16)], (8, 2, False)),
        ([], [Node(4)] * 4, (8, 1, False)),
        ([], [Node(8), Node(8, 2), Node(1, 4)], (3, 1, True)),
        (["train.device=cpu"], [Node(4, 4)], (4, 1, False)),
        (["train.workers=1"], [Node(2)], (1, 1, False)),
        (["train.threads=3"], [Node(4), Node(4)], (2, 3, False)),
    ],
)
def test_workers_fill_the_cores_or_the_gpus(overrides, nodes, expected):
    assert choose_layout(recipe(*overrides), nodes) == expected


def test_default_workers_take_only_free_cores():
    assert choose_layout(recipe(), [Node(4)], free=[Node(3)]) == (3, 1, False)


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("train.workers=5", r"need 5 x \(1 CPU\).* room for 4"),
        ("train.threads=3", r"need 1 x \(3 CPU\).* room for 0"),
        ("train.device=cuda", "no GPU"),
    ],
)
def test_a_request_that_can_never_fit_is_refused(override, cause):
    with pytest.raises(UserError, match=cause):
        choose_layout(recipe(override), [Node(2), Node(2)])


def test_a_cluster_that_can_grow_is_waited_for_visibly_but_not_for_ever(cluster, monkeypatch):
    monkeypatch.setattr(placement, "_LAUNCHER_FILE", ROOT / "ray_cluster.yaml")
    monkeypatch.setattr(placement, "is_private", lambda: False)
    monkeypatch.setattr(placement, "WAIT_SECONDS", 3)
    with pytest.raises(UserError, match="room for 8"):
        layout_on_cluster(recipe("train.workers=9"))
    events = []
    with pytest.raises(UserError, match="There was no room"):
        wait_for_room(recipe(), layout_on_cluster(recipe()), events.append)
    assert events[0].note.startswith("Waiting for room for 8 x (1 CPU, 1 GPU)")
    assert "PENDING" not in {group["state"] for group in ray.util.placement_group_table().values()}
