from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision.transforms.functional as reference
from hypothesis import given
from hypothesis import strategies as st

from helpers import CPU, patterns, write_store
from metashot.data_prep.errors import UserError
from metashot.data_prep.splits import Split
from metashot.tasks.augment import Augment
from metashot.tasks.draws import distinct
from metashot.tasks.pool import Pool
from metashot.tasks.protocol import Protocol
from metashot.tasks.sampler import EpisodeSampler


def sampler_of(store, part="train", seed=0, rotations=False, **shape):
    pool = Pool(store, store.manifest.split, part, rotations)
    return EpisodeSampler(pool, Protocol(**{"queries": 3, **shape}), seed)


def load(sampler, indices, augment=None):
    return sampler.load(indices, partial(sampler.pool.images, device=CPU), augment)


@given(
    st.integers(2, 16), st.integers(1, 6), st.integers(1, 6), st.integers(0, 10**9), st.booleans()
)
def test_an_episode_has_distinct_classes_and_images(store, ways, shots, queries, index, rotations):
    sampler = sampler_of(
        store, rotations=rotations, ways=ways // 2 + 1, shots=shots, queries=queries
    )
    items, episode = sampler.draw([index]).items[0], load(sampler, [index])
    labels = torch.cat([episode.support.labels[0], episode.answers[0]]).tolist()
    assert len(set(items)) == len(items)
    pairs = set(zip(labels, sampler.pool.class_of(items), strict=True))
    assert len(pairs) == len({number for _, number in pairs}) == sampler.protocol.ways


@given(st.lists(st.integers(0, 10**6), min_size=2, max_size=5))
def test_an_episode_and_its_augmentation_depend_on_its_index_alone(store, indices):
    augment = Augment(crop=2, flip=True, rotate=10, stretch=0.1, jitter=0.4)
    together = load(sampler_of(store), indices, augment)
    alone = load(sampler_of(store), indices[-1:], augment)
    assert torch.equal(together.query[-1], alone.query[0])
    assert together.support.seeds[-1] == alone.support.seeds[0]


def test_a_class_is_mirrored_as_a_whole_or_not_at_all(store):
    sampler = sampler_of(store, rotations=True, ways=8, shots=2, queries=2)
    plain, changed = (load(sampler, range(5), each) for each in (None, Augment(flip="classes")))
    before, after = (torch.cat([e.support.inputs, e.query], 1) for e in (plain, changed))
    kept, mirrored = ((after - x).abs().amax((2, 3, 4)) < 1e-4 for x in (before, before.flip(-1)))
    ways = F.one_hot(torch.cat([plain.support.labels, plain.answers], 1))
    assert torch.equal(kept, ~mirrored)
    assert set((ways * mirrored[..., None]).sum(1).flatten().tolist()) == {0, 4}


def test_seed_and_part_change_the_episodes(store):
    samplers = sampler_of(store, "val"), sampler_of(store, "val", seed=1), sampler_of(store, "test")
    assert len({sampler.draw(range(3)).items.tobytes() for sampler in samplers}) == 3


def test_with_exactly_five_classes_every_image_takes_both_roles_and_every_label(store):
    sampler = sampler_of(store, "test", ways=5)
    items = sampler.draw(range(1000)).items
    everything = set(range(sampler.pool.item_count))
    assert sampler.pool.class_count == 5
    assert set(items[:, 0]) == set(items[:, 5:].flat) == everything


def test_distinct_draws_are_uniform_over_ordered_choices():
    picks = distinct(np.random.default_rng(0).random((24_000, 3)), 4)
    counts = np.unique(picks, axis=0, return_counts=True)[1]
    assert len(counts) == 24
    assert ((counts - 1000) ** 2 / 1000).sum() < 49.7  # Chi-squared, 23 degrees, p = 0.001.


def test_each_quarter_turn_is_a_class(store):
    pool = Pool(store, store.manifest.split, "test", rotations=True)
    images = pool.images(np.arange(4), CPU)
    assert pool.class_count == 20
    assert pool.class_of(np.arange(4)).tolist() == [0, 1, 2, 3]
    assert all(torch.equal(images[turn], images[0].rot90(turn, (1, 2))) for turn in range(4))


def test_too_few_classes_or_images_are_refused_with_both_counts(tmp_path):
    pixels = list(patterns(3, 6))
    store = write_store(tmp_path / "store", [pixels[0], pixels[1][:3], pixels[2]])
    pool = Pool(store, Split(name="mine", val=store.manifest.classes), "val")
    with pytest.raises(UserError, match=r"val split \(mine\) of test has 3, .* need 5"):
        EpisodeSampler(pool, Protocol(), 0)
    with pytest.raises(UserError, match=r"'class01' in the val .* has 3 distinct .* need 4"):
        EpisodeSampler(pool, Protocol(ways=2, queries=3), 0)


def test_copies_count_once_and_test_images_never_train(tmp_path):
    pixels = patterns(2, 5)
    pixels[0, 1] = pixels[0, 0]
    pixels[0, 4] = pixels[1, 0]
    store = write_store(tmp_path / "store", pixels)
    split = Split(name="mine", train=["class00"], test=["class01"])
    assert store.leaks(split).nonzero()[0].tolist() == [4]
    assert [Pool(store, split, part).item_count for part in ("train", "test")] == [3, 5]


def test_a_class_that_copies_leave_short_repeats_a_query_not_a_support_image(tmp_path):
    pixels = patterns(2, 6)
    pixels[0, 1:3] = pixels[0, 0]
    store = write_store(tmp_path / "store", pixels)
    pool = Pool(store, Split(name="mine", test=store.manifest.classes), "test")
    for items in (
        EpisodeSampler(pool, Protocol(ways=2, shots=2, queries=4), 0).draw(range(50)).items
    ):
        assert len(set(items)) == 10
        assert not set(items[:4]) & set(items[4:])
    with pytest.raises(UserError, match=r"'class00' .* has 4 distinct images"):
        EpisodeSampler(pool, Protocol(ways=2, shots=4, queries=2), 0)


def test_crops_and_flips_move_whole_pixels():
    image = torch.rand(1, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    padded = F.pad(image, (2, 2, 2, 2), mode="replicate")[0]
    crops = torch.stack([padded[:, y : y + 8, x : x + 8] for y in range(5) for x in range(5)])
    uniform = torch.rand(600, Augment.DRAWS, generator=torch.Generator().manual_seed(0))
    made = Augment(crop=2, flip=True)(image.expand(600, -1, -1, -1), uniform)
    gaps = (made[:, None] - torch.cat([crops, crops.flip(-1)])).abs().amax((2, 3, 4))
    assert gaps.min(1).values.max() < 1e-5
    assert len(set(gaps.argmin(1).tolist())) == 50


def test_colour_jitter_equals_torchvision():
    image = torch.rand(1, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    uniform = torch.tensor([[0.5] * 7 + [1, 0, 0.75]])
    expected = reference.adjust_contrast(reference.adjust_brightness(image, 1.4), 0.6)
    expected = reference.adjust_saturation(expected, 1.2)
    torch.testing.assert_close(Augment(jitter=0.4)(image, uniform), expected, atol=1e-3, rtol=0)
