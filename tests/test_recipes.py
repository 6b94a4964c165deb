import re

import pytest
import yaml

from helpers import ROOT, tiny_job
from metashot.data_prep.errors import UserError
from metashot.methods.optimisation.adapting import AdaptingSettings
from metashot.methods.registry import METHODS
from metashot.methods.transductive.inference import InferenceSettings
from metashot.pipelines.overrides import apply, flatten
from metashot.pipelines.recipe import Recipe
from metashot.pipelines.recipe_files import load_recipe
from metashot.recipes.catalogue import built_in
from metashot.tuning.space import Space


@pytest.mark.parametrize("name", built_in())
def test_a_built_in_recipe_is_what_its_name_says_and_survives_being_saved(name, tmp_path):
    recipe = load_recipe(name)
    data = "mixed" if len(recipe.data.pairs) > 1 else recipe.data.split
    assert re.sub("-(short|best|paper|pretrained|turned)$", "", name) in (
        "demo",
        f"{data}-{recipe.method.name}",
    )
    transductive = recipe.method_type.is_transductive(recipe.method)
    assert transductive == (recipe.method_type.family == "transductive")
    (tmp_path / "saved.yaml").write_text(yaml.safe_dump(recipe.model_dump(mode="json")))
    assert load_recipe(tmp_path / "saved.yaml") == recipe


@pytest.mark.parametrize("method", METHODS)
def test_every_method_has_a_recipe_a_sweep_space_and_its_settings_in_the_docs(method):
    own = f"(omniglot|cifar-fs|cub|eurosat)-{re.escape(method)}"
    name = next(name for name in built_in() if re.fullmatch(own, name))
    assert Space(load_recipe(name)).dimensions
    sections = (ROOT / "docs/methods.md").read_text().split("\n### ")
    (section,) = (each for each in sections if method in each.partition("\n")[0].split(", "))
    shared = {"name", *AdaptingSettings.model_fields, *InferenceSettings.model_fields}
    assert all(
        f"`{key}`" in section for key in METHODS[method].Settings.model_fields.keys() - shared
    )


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stpes=3", "Did you mean 'train.steps'"),
        ("trian.lr=3", "Did you mean 'train.lr'"),
        ("method.iner_lr=3", "Did you mean 'method.inner_lr'"),
        ("workers=2", "Did you mean 'train.workers'"),
        ("method=leo", "Did you mean 'method.name'"),
        ("method.name=mamal", "Did you mean 'maml'"),
        ("method.latents=3", "a setting of leo, but the method is maml"),
        ("backbone.name=timm:resnet81", "Did you mean 'timm:resnet18'"),
        ("backbone.name=timm:resnet18.a1_in1", "Did you mean 'resnet18.a1_in1k'"),
        ("train.lr=fast", "train.lr cannot be 'fast'"),
        ("train.lr=nan", "train.lr cannot be 'nan'"),
        ("method.inner_steps=0", "method.inner_steps cannot be '0'"),
        ("protocol.ways=1", "protocol.ways cannot be '1'"),
        ("train.ways=20", "train.ways is 20 and protocol.ways is 5"),
        ("train.val_episodes=1", "0, or at least 2"),
        ("data.source=s3://key:secret@bucket/a", "^A URL must hold no credentials"),
        ("data.source=gs://bucket/a", "A gs:// URL cannot be used"),
        ("method.name=absent:Method", "Cannot import 'absent:Method'"),
        ("method.name=os:getcwd", "not a subclass of metashot"),
        ("backbone.name=os:getcwd", "not a subclass of torch"),
        ("train.lr", "Write KEY=VALUE"),
    ],
)
def test_a_bad_setting_is_refused_with_its_remedy(override, message):
    with pytest.raises(UserError, match=message):
        load_recipe("omniglot-maml", [override])


def test_values_mean_what_the_user_typed(tmp_path):
    (tmp_path / "mine.yaml").write_text("name: no\nseed: 010\ntrain.lr: 1e-3\ndata: {source: 2024}")
    recipe = load_recipe(tmp_path / "mine.yaml", ["data.split=a=b: c.csv"])
    assert (recipe.name, recipe.seed, recipe.train.lr) == ("no", 10, 0.001)
    assert (recipe.data.source, recipe.data.split) == ("2024", "a=b: c.csv")


def test_a_recipe_from_windows_is_the_clean_one(tmp_path):
    text = "\ufeffBase: demo\n\nName: a\nData:\n  Source: .\\my\\birds\nTRAIN: {LR: 0.1}\n"
    (tmp_path / "mine.yaml").write_text(text, "utf-8", newline="\r\n")
    clean = load_recipe("demo", ["name=a", "data.source=./my/birds", "train.lr=0.1"])
    assert load_recipe(tmp_path / "mine.yaml") == clean


def test_null_restores_a_default_and_another_method_drops_the_old_ones_settings():
    recipe = load_recipe("omniglot-maml", ["data.split=null", "train.augment=null"])
    assert recipe.data.split is None
    assert not recipe.train.augment.active
    assert load_recipe("omniglot-maml", ["method.name=protonet"]).method.normalize is False
    assert load_recipe("omniglot-maml", ["method.inner_steps=9"]).method.test_inner_steps is None
    weights = ["method.support_weight=2", "method.temperature=9"]
    saved = flatten(load_recipe("cifar-fs-tim", weights).model_dump(mode="json"))
    changed = apply(Recipe, saved, {"method.name": "alpha-tim"}).method
    assert (changed.support_weight, changed.temperature) == (1, 9)
    first_order = load_recipe("omniglot-maml", ["method.name=fomaml"]).method
    assert first_order.inner_lr == recipe.method.inner_lr != type(first_order)().inner_lr


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {lr: 1}\ntrain: {steps: 2}", "'train' is set twice"),
        ("train: {lr: 1}\ntrain.lr: 2", "'train.lr' is set twice"),
        ("train:\n\tlr: 1", "not valid YAML.*line 2"),
        ("- train", "not a recipe"),
        ("name: !!python/object/apply:os.getcwd []", "name cannot be"),
        ("method: {name: leo}", "frozen backbone with random weights"),
        ("a: &a [*a]", "not valid YAML"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_recipe(tmp_path / "bad.yaml")


def test_a_job_with_nothing_to_train_is_refused(store):
    job = tiny_job(store, changes={"backbone.frozen": True, "pretrain.steps": 1})
    with pytest.raises(UserError, match="nothing to train"):
        job.check_method()
