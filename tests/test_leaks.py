"""Each planted leak stops the run with its names, and an intended one is stamped."""

import pytest

from helpers import patterns, tiny, write_store
from metashot.data_prep.errors import UserError
from metashot.data_prep.opening import open_sources
from metashot.data_prep.prepare import prepare
from metashot.data_prep.splits import Split, published
from metashot.methods.backbones.published import known_overlap, training_data
from metashot.pipelines.evaluate import evaluate
from metashot.pipelines.group import Group
from metashot.pipelines.job import Job
from metashot.pipelines.mlflow_store import connect
from metashot.pipelines.recipe_files import load_recipe
from metashot.pipelines.run import run
from metashot.tasks.pool import Pool

NAMES = [f"{part}_{n}" for part in ("base", "dev", "novel") for n in range(4)]


def job_of(source, split, **changes):
    settings = {"data.source": source, "data.split": split} | changes
    recipe = load_recipe("demo", tiny(changes=settings))
    return Job(recipe, *open_sources(recipe.data.pairs, None))


def split_file(folder, names=NAMES, more=""):
    rows = "".join(f"{name},{NAMES[n].partition('_')[0]}\n" for n, name in enumerate(names))
    (folder / "split.csv").write_text(f"class,split\n{rows}{more}")
    return folder / "split.csv"


def trained(job, folder):
    job.execute(folder, Group())
    return folder / "model"


@pytest.mark.parametrize(("one", "other"), [(0, 8), (0, 4), (4, 8)])
def test_an_image_in_two_parts_stops_is_dropped_or_is_stamped(tmp_path, one, other):
    pixels = patterns(12, 6)
    pixels[one, 2] = pixels[other, 3]
    data = write_store(tmp_path / "store", pixels, classes=NAMES).folder, split_file(tmp_path)
    names = f"'{NAMES[one]}/{6 * one + 2}.png' = '{NAMES[other]}/{6 * other + 3}.png'"
    with pytest.raises(UserError, match=f"share 1 image: {names}.*leaks=drop.*leaks=allow"):
        job_of(*data)

    def images(job):
        return job.training_pool.item_count + job.val_episodes().pool.item_count

    dropped, allowed = (job_of(*data, leaks=policy) for policy in ("drop", "allow"))
    assert (images(dropped), images(allowed)) == (47, 48)
    assert not dropped.execute(tmp_path / "drop", Group()).marks.scores[0].leaks
    assert names in allowed.execute(tmp_path / "allow", Group()).marks.scores[0].leaks[0]
    again = {"data.split": data[1], "report": False}
    assert evaluate(tmp_path / "drop", data[0], again).leaked_images == 1
    with pytest.raises(UserError, match="Leak"):  # A permission does not travel with a model.
        evaluate(tmp_path / "allow", data[0], again)


def test_a_class_in_two_parts_stops_however_it_is_spelt(tmp_path):
    store = write_store(tmp_path / "store", patterns(12, 6), classes=NAMES)
    twice = split_file(tmp_path, more="base_1,test\n")
    with pytest.raises(UserError, match="train and test share 1 class: 'base_1'"):
        job_of(store.folder, twice, leaks="drop")
    with pytest.raises(UserError, match="line 14: the class 'base_1' is in both train and test"):
        prepare(store.folder, tmp_path / "new", split=str(twice))
    untrained = {"data.source": store.folder, "data.split": twice, "train.steps": 0}
    result = run("demo", tiny(changes=untrained | {"leaks": "allow"}))
    assert result.leaks == ["train and test share 1 class: 'base_1'"]
    assert connect()[0].get_run(result.run_id).data.tags["leak"] == result.leaks[0]

    names = [*NAMES[:-1], "Base 1"]
    store = write_store(tmp_path / "spelt", patterns(12, 6), classes=names)
    with pytest.raises(UserError, match="train and test share 1 class: 'Base 1'"):
        job_of(store.folder, split_file(tmp_path, names))
    letters = [*"abcdefghijk", "A"]
    store = write_store(tmp_path / "letters", patterns(12, 6), classes=letters)
    assert job_of(store.folder, split_file(tmp_path, letters)).split.test[0] == "A"


@pytest.fixture(scope="module")
def cifar(tmp_path_factory):
    """CIFAR-100's classes, with one of the pairs of copies that it is known for."""
    names = sorted(" ".join(published()["cifar-fs"][p] for p in ("train", "val", "test")).split())
    pixels = patterns(100, 6)
    pixels[names.index("shark"), 0] = pixels[names.index("whale"), 0]
    return write_store(tmp_path_factory.mktemp("cifar") / "store", pixels, classes=names), pixels


def test_a_benchmark_s_known_copies_are_left_out_and_one_more_stops(cifar, tmp_path):
    store, pixels = cifar[0], cifar[1].copy()
    assert job_of(store.folder, "fc100").training_pool.item_count == 60 * 6 - 1
    names = store.manifest.classes
    pixels[names.index("shark"), 1] = pixels[names.index("whale"), 1]
    with pytest.raises(UserError, match="share 2 images: 'shark/"):
        job_of(write_store(tmp_path / "more", pixels, classes=names).folder, "fc100")


def test_a_cifar_fs_model_is_refused_on_fc100_and_taken_on_eurosat(cifar, tmp_path):
    store = cifar[0]
    model = trained(job_of(store.folder, "cifar-fs"), tmp_path)
    with pytest.raises(
        UserError, match=r"on 15 test classes, by name: 'beaver', 'bee', .* on 90 test images"
    ):
        evaluate(model, store.folder, ["data.split=fc100"])
    with pytest.raises(UserError, match="train and test share"):
        job_of([str(store.folder)] * 2, ["cifar-fs", "fc100"])
    result = evaluate(model, store.folder, ["data.split=fc100", "leaks=allow", "report=false"])
    assert "15 test classes" in "".join(result.leaks)

    nested = write_store(
        tmp_path / "n", patterns(3, 6, seed=3), classes=["a/b", "c/d", "people/girl"]
    )
    with pytest.raises(UserError, match="by name: 'people/girl'"):
        evaluate(model, nested.folder)

    land = published()["eurosat"]["test"].split()  # Its Forest is not CIFAR's forest.
    other = write_store(tmp_path / "land", patterns(10, 6, seed=1), classes=land)
    assert evaluate(model, other.folder, ["report=false"]).split == "eurosat (subset)"
    other = write_store(tmp_path / "mine", patterns(3, 6, seed=1), classes=["Forest", "x", "y"])
    with pytest.raises(UserError, match="1 test class, by name: 'Forest'"):
        evaluate(model, other.folder)


def test_one_training_image_under_another_name_is_found(tmp_path):
    pixels, other = patterns(12, 6), patterns(3, 6, seed=1)
    store = write_store(tmp_path / "store", pixels, classes=NAMES)
    model = trained(job_of(store.folder, split_file(tmp_path)), tmp_path / "run")
    other[1, 0] = pixels[2, 5]
    with pytest.raises(UserError, match=r"on 1 test image, such as 'class01/6\.png'"):
        evaluate(model, write_store(tmp_path / "other", other).folder, ["leaks=drop"])


def test_a_test_alphabet_that_training_saw_stops_within_alphabet_episodes(tmp_path):
    names = [f"{'greek' if n in (0, 8, 9, 10, 11) else 'latin'}/{n:03}" for n in range(12)]
    data = (
        write_store(tmp_path / "s", patterns(12, 6), classes=names).folder,
        split_file(tmp_path, names),
    )
    job_of(*data)
    with pytest.raises(UserError, match="saw 1 test alphabet: 'greek'"):
        job_of(*data, **{"protocol.name": "within-alphabet"})


def test_published_weights_are_named_with_what_they_are_known_to_have_seen(tmp_path):
    ids = published()["mini-imagenet"]["test"].split()[:3]
    classes = [*ids, "n99999999"]
    store = write_store(tmp_path / "store", patterns(4, 2), classes=classes)
    pool = Pool(store, store.manifest.split.model_copy(update={"test": classes}), "test")
    assert training_data("timm:resnet18") == "ImageNet-1k (a1_in1k)"
    assert training_data("timm:vit_small_patch16_224").startswith("ImageNet-21k, then ImageNet-1k")
    for name in ("resnet18.a1_in1k", "vit_small_patch14_dinov2.lvd142m"):
        assert known_overlap(f"timm:{name}", pool).startswith(
            "3 of the 4 test classes are ImageNet"
        )
    assert known_overlap("timm:vit_base_patch32_clip_224.openai", pool) is None
    birds = write_store(tmp_path / "birds", patterns(2, 2), classes=["001.Auklet", "002.Wren"])
    pool = Pool(birds, Split(name="all", test=birds.manifest.classes), "test")
    assert known_overlap("timm:resnet18", pool).startswith("CUB")
