"""Class vectors as users bring them, and the methods that use them."""

from dataclasses import replace

import numpy as np
import open_clip
import pytest
import torch
import torch.nn.functional as F

from helpers import needs_weights, tiny, tiny_job
from metashot.data_prep.class_vectors import read_attributes, read_word_vectors, words_of
from metashot.data_prep.errors import UserError
from metashot.methods.backbones import clip
from metashot.methods.randomness import TaskNoise
from metashot.pipelines import semantics
from metashot.pipelines.evaluate import evaluate
from metashot.pipelines.group import Group
from metashot.pipelines.recipe_files import load_recipe
from metashot.pipelines.stage_settings import Stage
from metashot.pipelines.update import Updater
from metashot.tuning.space import Space
from references import MEANING, WAYS, WIDTH, build, logits_of, parts, task

CLIP = "clip:ViT-B-32.openai"


@pytest.mark.parametrize(
    "text",
    [
        "class,size,legs\n007,0.5,1250\nNA,-2,4\n",
        "\ufeffAnimals;;\r\n\r\nClass;Size;Legs\r\n007;0,5;1250\r\n;;\r\nNA;-2;4,0\r\n",
        "\tname\tlegs\tsize\n0\t007\t1.25E+03\t50%\n1\tNA\t4\t-2\n",
    ],
)
def test_an_attribute_table_is_read_however_it_was_saved(tmp_path, text):
    (tmp_path / "a.csv").write_bytes(text.encode())
    found = read_attributes(tmp_path / "a.csv", ["007", "farm/NA", "absent"])
    assert {k: v.tolist() for k, v in found.items()} == {"007": [1250, 0.5], "farm/NA": [4, -2]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("class;a\ncat;1,250\n", "line 2: a comma in a number could mark decimals or thousands"),
        ("class;a;b\ncat;1.250;0,5\n", "decimals or thousands"),
        ("class;a;b\ncat;1.250;987\n", "a point in a number"),
        ("class,a,b\ncat,1,\n", "line 2: the column 'b' holds ''"),
        ("class,a\ncat,nan\n", "not a finite number"),
        ("class,a\ncat,1\ncat,2\n", "line 3: the class 'cat' has a row already"),
        ("cat,1,2\ndog,3,4\n", "no header row"),
    ],
)
def test_an_ambiguous_attribute_table_names_the_cause(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        read_attributes(tmp_path / "a.csv", ["cat"])


def test_a_name_gets_its_own_word_vector_or_the_mean_of_its_words(tmp_path):
    (file := tmp_path / "w.txt").write_text(
        "5 2\nSea 9 9\nsea 1 0\nlake 0 3\nmaple_tree 4 4\ntree 0 0\n"
    )
    found = read_word_vectors(file, ["SeaLake", "Maple tree", "012.Sea_Gull", "axolotl"])
    expected = {"SeaLake": [0.5, 1.5], "Maple tree": [4, 4], "012.Sea_Gull": [1, 0]}
    assert {name: vector.tolist() for name, vector in found.items()} == expected
    assert words_of("birds/001.Black_footed_Albatross") == "birds black footed albatross"
    with pytest.raises(UserError, match="nothing for the classes 'axolotl'"):
        semantics.meanings_of(semantics.Semantics(source=str(file)), "conv4", ["axolotl", "sea"])


def test_an_encoder_reads_the_prompt_and_then_the_description(tmp_path, monkeypatch):
    read = []
    monkeypatch.setattr(
        semantics, "encode_texts", lambda _, texts: read.extend(texts) or torch.eye(2)
    )
    (file := tmp_path / "d.csv").write_text('class,description\nsea_lake,"Blue, flat {water}."\n')
    given = semantics.Semantics(source=CLIP, prompt="a map of {}.", descriptions=str(file))
    semantics.meanings_of(given, "conv4", ["Sea Lake"], ["River"])
    assert read == ["a map of sea lake. Blue, flat {water}.", "a map of river."]


def test_zero_shot_prototypes_are_unit_maps_of_the_vectors_and_ignore_the_support(float64):
    method, tasks = build("zero-shot-protonet", width=5), task()
    prototypes = F.normalize(method.of_classes(F.normalize(tasks.support.semantics[0])))
    expected = -torch.cdist(method.of_images(tasks.query[0]), prototypes).square()
    blind = tasks.with_inputs(tasks.support.inputs * 0, tasks.query)
    torch.testing.assert_close(logits_of(method, blind), expected)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"prototype": "mean", "threshold": 0.82},
        {"prototype": "median"},
        {"ablation": "no-alignment"},
        {"ablation": "no-weighting"},
        {"train_vectors": True},
    ],
    ids=str,
)
def test_semantic_modulation_equals_a_loop_over_classes_and_samples(float64, settings):
    method = build("semantic-modulation", samples=5, warmup=0, contrast_weight=0.5, **settings)
    method.modulator.film.weight.data *= 2
    module, tasks, ablation = method.train().modulator, task(), settings.get("ablation")
    (support, labels, query), vectors = parts(tasks), F.normalize(tasks.support.semantics[0])
    if settings.get("train_vectors"):
        vectors = vectors + module.corrections[[5, 0, 3]]
    noise = 0.02 * TaskNoise((0,)).normal(torch.empty(1, WAYS, 5, MEANING))[0]

    def aligned(vector):
        if ablation == "no-alignment":
            return vector
        network, norm = module.alignment
        return module.scale * F.layer_norm(network(vector), (WIDTH,), norm.weight, norm.bias)

    prototypes, dropped = [], 0
    for way in range(WAYS):
        own = support[labels == way]
        kept = [(example, 1) for example in own]
        for sample in range(5):
            scale, shift = module.film(aligned(vectors[way] + noise[way, sample])).chunk(2)
            made = (1 + scale) * own[sample % 2] + shift
            similarity = torch.cosine_similarity(made, own.mean(0), dim=0)
            plain = ablation == "no-weighting" or "prototype" in settings
            weight = 1 if plain else module.judge(similarity[None]).sigmoid()
            kept += [(made, weight)] * bool(similarity >= settings.get("threshold", -1))
        dropped += 7 - len(kept)
        if settings.get("prototype") == "median":
            prototypes.append(torch.stack([each for each, _ in kept]).median(0).values)
        else:
            prototypes.append(sum(each * w for each, w in kept) / sum(w for _, w in kept))
    assert (0 < dropped < 15) == ("threshold" in settings)
    expected = F.cross_entropy(
        -torch.cdist(query, torch.stack(prototypes)).square(), tasks.answers[0]
    )
    if ablation != "no-alignment":
        scores = 10 * torch.cosine_similarity(query[:, None], aligned(vectors), dim=-1)
        expected = expected + 0.5 * F.cross_entropy(scores, tasks.answers[0])
    torch.testing.assert_close(method.loss(tasks).loss[0], expected)


def test_modulation_waits_for_its_warm_up_and_leaves_testing_alone(float64):
    method, tasks = build("semantic-modulation", warmup=0.5), task()
    plain = logits_of(build("protonet"), tasks)
    blind = replace(tasks, support=replace(tasks.support, semantics=None))
    assert torch.equal(logits_of(method, blind), plain)
    assert torch.equal(logits_of(method.train(), tasks), plain)
    method.progress = 0.5
    assert not torch.allclose(logits_of(method, tasks), plain)


def test_random_vectors_keep_a_class_s_identity_and_lose_its_likeness(float64):
    method, support = build("semantic-modulation", ablation="random-vectors"), task().support
    alike = 1 + 0.05 * torch.randn(1, 40, 200)
    vectors = method._vectors(replace(support, semantics=torch.cat([alike, alike[:, :1]], 1)))[0]
    torch.testing.assert_close(vectors[0], vectors[-1])
    assert (vectors[1:-1] @ vectors[0]).abs().max() < 0.3


def test_the_semantic_weights_have_their_own_rate_and_clipping(float64):
    method = build("semantic-modulation", warmup=0, clip_norm=0.01)
    stage = Stage(steps=1, meta_batch=1, optimizer="sgd", momentum=0, lr=2)
    updater = Updater(method, stage, lambda indices: task(), Group(), on_features=True)
    before = torch.nn.utils.parameters_to_vector(method.modulator.parameters())
    updater.accumulate(0)
    updater.apply(0)
    moved = torch.nn.utils.parameters_to_vector(method.modulator.parameters()) - before
    assert moved.norm().item() == pytest.approx(2 * 0.1 * 0.01, rel=1e-3)


def test_the_built_in_sweep_is_the_ablation():
    ablations = {
        point["method.ablation"] for point in Space(load_recipe("cub-semantic-modulation")).grid
    }
    assert ablations == {"no-synthesis", "no-alignment", "no-weighting", "full", "random-vectors"}


def test_only_names_at_test_time_are_stamped_and_asked_for(store, tmp_path):
    job = tiny_job(store, "semantic-modulation")
    assert job.execute(tmp_path, Group()).marks.scores[0].class_names is None
    table = tmp_path / "attributes.csv"
    rows = [",".join([name, *map(str, vector)]) for name, vector in job.extras.meanings.items()]
    table.write_text("\n".join(["class,a,b,c,d", *rows]))
    changes = {"method.at_test": True, "report": False}
    with pytest.raises(UserError, match="does not exist"):
        evaluate(tmp_path / "model", store.folder, changes)
    result = evaluate(tmp_path / "model", store.folder, changes | {"semantics.source": table})
    assert result.stamps() == [("NAMES", "uses the test classes' attributes")]
    assert load_recipe("demo", tiny("semantic-modulation")).semantics_user


def test_tip_adapter_adds_the_paper_s_cache_term_and_evens_out_the_shots(float64):
    tasks = task(shots=(1, 2, 3))
    tasks = replace(tasks, support=replace(tasks.support, semantics=torch.randn(1, WAYS, WIDTH)))
    (keys, labels, query), texts = parts(tasks), F.normalize(tasks.support.semantics[0])
    keys, values = (
        F.normalize(keys).requires_grad_(),
        F.one_hot(labels) * 2 / torch.tensor([1, 2, 3]),
    )

    def logits(features, alpha=1.5):
        units = F.normalize(features)
        return 100 * units @ texts.T + alpha * (-5.5 * (1 - units @ keys.T)).exp() @ values

    torch.testing.assert_close(logits_of(build("clip-zero-shot"), tasks), logits(query, 0))
    torch.testing.assert_close(logits_of(build("tip-adapter", alpha=1.5), tasks), logits(query))
    optimizer = torch.optim.Adam([keys], lr=1e-3)
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(logits(tasks.support.inputs[0]), labels).backward()
        optimizer.step()
    torch.testing.assert_close(
        logits_of(build("tip-adapter", alpha=1.5, steps=3), tasks), logits(query)
    )


def test_tip_adapter_reads_names_in_clip_s_features_and_votes_with_the_others_too(float64):
    tasks, texts = task(shots=(2, 2, 2)), F.normalize(torch.randn(WAYS, 2))
    tasks = replace(tasks, support=replace(tasks.support, semantics=texts[None]))
    keys, labels, query = parts(tasks)
    votes = (5.5 * (F.normalize(query) @ F.normalize(keys).T - 1)).exp()
    expected = 100 * F.normalize(query[:, :2]) @ texts.T + votes @ F.one_hot(labels).double()
    torch.testing.assert_close(logits_of(build("tip-adapter"), tasks), expected)


@pytest.fixture
def towers(monkeypatch):
    vision = {"image_size": 4, "patch_size": 2, "layers": 1, "width": 8, "head_width": 4}
    small = open_clip.CLIP(WIDTH, vision, {"width": 16, "heads": 2, "layers": 2})
    monkeypatch.setattr(open_clip, "create_model", lambda *args, **options: small)
    return clip.Towers(CLIP, pretrained=False).eval()


def test_shared_context_gives_open_clip_s_features_of_whole_prompts(towers):
    names = ("river.", "herbaceous vegetation land.", "sea lake.")
    context = towers.clip.token_embedding(clip.tokens_of(CLIP, ("a photo of",))[0, 1:4])
    whole = towers.clip.encode_text(clip.tokens_of(CLIP, tuple(f"a photo of {n}" for n in names)))
    torch.testing.assert_close(towers.prompted(clip.tokens_of(CLIP, names), context), whole)


def test_coop_learns_its_context_and_nothing_else(towers):
    tasks, tokens = task(), clip.tokens_of(CLIP, ("cat.", "sea lion.", "dog.")).float()[None]
    tasks = replace(
        tasks, support=replace(tasks.support, semantics=tokens), query=tasks.support.inputs
    )
    before, losses = {k: v.clone() for k, v in towers.state_dict().items()}, []
    for epochs in (1, 40):
        method = build("coop", epochs=epochs, lr=1e-4)
        method.backbone.network = towers
        losses.append(F.cross_entropy(logits_of(method, tasks), tasks.support.labels[0]))
    assert losses[1] < losses[0] / 2
    torch.testing.assert_close(towers.state_dict(), before, rtol=0, atol=0)


@needs_weights("timm/vit_base_patch32_clip_224.openai", "open_clip_model.safetensors")
def test_real_clip_names_plain_colours():
    from metashot.pipelines.deploy.classifier import Classifier

    colours = {"red": (220, 20, 20), "green": (20, 180, 40), "blue": (20, 40, 220)}
    images = [np.full((32, 32, 3), colour, np.uint8) for colour in colours.values()]
    # The support images are under the wrong names, and only the names may count.
    support = dict(zip(colours, images[1:] + images[:1], strict=True))
    changes = {"method.name": "clip-zero-shot", "semantics.prompt": "the colour {}"}
    classifier = Classifier.fit(support, CLIP, changes)
    assert "QuickGELU" in repr(classifier.model.method.backbone)
    assert [each.label for each in classifier.predict(images)] == list(colours)
