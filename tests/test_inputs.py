"""Sources as people have them. `prepare` and `predict` must read each alike."""

import io
import json
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from sklearn.metrics import pairwise_distances_argmin

from helpers import patterns, tiny
from metashot.data_prep.errors import UserError
from metashot.data_prep.images import decode
from metashot.data_prep.label_tables import read_listing
from metashot.data_prep.layout import find_layout
from metashot.data_prep.opening import open_source
from metashot.data_prep.prepare import prepare
from metashot.data_prep.progress import silent
from metashot.data_prep.reading import labelled_images
from metashot.data_prep.vectors import read_vectors
from metashot.pipelines.deploy.classifier import Classifier
from metashot.pipelines.evaluate import evaluate
from metashot.pipelines.group import Group
from metashot.pipelines.planning import Planner
from metashot.pipelines.recipe_files import load_recipe

CLASSES = ["007", "NA", "café au lait", "红雀"]
PIXELS = patterns(4, 3, seed=11)
EXAMPLES = [(name, n, PIXELS[way, n]) for way, name in enumerate(CLASSES) for n in range(3)]


def encoded(image, kind="PNG", **options):
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    image.save(content := io.BytesIO(), kind, **options)
    return content.getvalue()


def tree(root, folder=lambda name, number: name):
    kinds = [("PNG", "PNG", {}), ("BMP", "bmp", {}), ("WEBP", "WebP", {"lossless": True})]
    for name, number, pixels in EXAMPLES:
        kind, suffix, options = kinds[number]
        (place := root / folder(name, number)).mkdir(parents=True, exist_ok=True)
        (place / f"my {name} {number}.{suffix}").write_bytes(encoded(pixels, kind, **options))
        for stray in (".DS_Store", "Thumbs.db", "notes.txt", f"._my {number}.png"):
            (place / stray).write_text("stray")
    return root


def archive(root):
    tree(root / "in/My Birds (final)")
    tree(root / "in/__MACOSX/My Birds (final)")
    return shutil.make_archive(root / "birds", "zip", root / "in")


def manifest(root):
    files = sorted(tree(root, lambda name, number: "all").glob("all/my*"))
    rows = [f"all\\{file.name};{file.name[3:].rpartition(' ')[0]}" for file in files]
    text = "\r\n".join(["\ufeffMy birds;", "", "File Path;LABEL", *rows[:4], ";", *rows[4:]])
    (root / "list.csv").write_bytes(text.encode())
    return root / "list.csv"


def parquet(root):
    (root / "data").mkdir()
    names = {"info": {"features": {"label": {"names": CLASSES[::-1], "_type": "ClassLabel"}}}}
    for part, rows in (("train", EXAMPLES[::2]), ("test", EXAMPLES[1::2])):
        images = [
            {"bytes": encoded(pixels), "path": f"{n}.png" if n else None} for _, n, pixels in rows
        ]
        labels = [CLASSES[::-1].index(name) for name, _, _ in rows]
        table = pa.table(
            {"image": images, "label": labels}, metadata={"huggingface": json.dumps(names)}
        )
        pq.write_table(table, root / f"data/{part}-00000-of-00001.parquet")
    return root


LAYOUTS = {
    "deep": lambda root: tree(root / "a/b/c") and root,
    "parts": lambda root: tree(root, lambda name, n: f"{('train', 'val', 'test')[n]}/{name}"),
    "archive": archive,
    "manifest": manifest,
    "parquet": parquet,
    "parquet in an archive": lambda root: shutil.make_archive(
        root / "p", "gztar", parquet(root), "data"
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_predict_reads_the_same_examples_from_every_layout(models, tmp_path, layout):
    found = Classifier.fit(LAYOUTS[layout](tmp_path), models("protonet"))
    expected = Classifier.fit(dict(zip(CLASSES, PIXELS, strict=True)), models("protonet")).examples
    assert not found.skipped
    assert found.classes == CLASSES
    pairs = (
        sorted(zip(each.labels, each.hashes, strict=True)) for each in (found.examples, expected)
    )
    assert next(pairs) == next(pairs)


def test_tables_beside_class_folders_never_take_over_silently(models, tmp_path):
    (tree(tmp_path) / "loose.png").write_bytes(encoded(PIXELS[0, 0] // 2))
    (table := tmp_path / "t.csv").write_text("path,label,probability,error\nloose.png,NA,1,")
    assert Classifier.fit(tmp_path, models("protonet")).classes == CLASSES
    refusals = {
        "loose.png,NA": "outside the class",
        "007/my 007 0.PNG,NA\nNA/my NA 0.PNG,007": "disagree",
    }
    for rows, message in refusals.items():
        table.write_text(f"path,label\n{rows}")
        with pytest.raises(UserError, match=message):
            Classifier.fit(tmp_path, models("protonet"))


def test_a_table_of_queries_needs_no_labels_and_names_what_is_missing(models, tmp_path):
    classifier = Classifier.fit(tree(tmp_path), models("protonet"))
    (tmp_path / "ids.csv").write_text("image_id\nmy NA 1\ngone\n")
    found = [(each.path, bool(each.error)) for each in classifier.stream(tmp_path / "ids.csv")]
    assert found == [(f"{tmp_path}/NA/my NA 1.bmp", False), (f"{tmp_path}/gone", True)]


def test_a_class_named_train_may_have_subfolders():
    found = find_layout(["bus/1.png", "car/1.png", "train/steam/1.png", "train/diesel/1.png"])
    assert set(found.class_of.values()) == {"bus", "car", "train/steam", "train/diesel"}


def test_prepare_reads_parquet_as_predict_does_and_run_names_what_it_skips(cluster, tmp_path):
    bad = pa.table({"img": [b"no", encoded(PIXELS[0, 0] // 2)], "class": ["NA", None]})
    pq.write_table(bad, parquet(tmp_path) / "more.parquet")
    events = []
    store, _ = open_source(tmp_path, 16, None, events.append)
    assert store.manifest.classes == CLASSES
    assert {row.tobytes() for row in store.gather(np.arange(len(store)))} == {
        p.tobytes() for *_, p in EXAMPLES
    }
    assert [entry.path for entry in store.manifest.skipped] == ["more.parquet#0", "more.parquet#1"]
    assert "more.parquet#0" in events[-1].note


@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        ("P", "GIF"),
        ("P", "PNG"),
        ("CMYK", "TIFF"),
        ("CMYK", "JPEG"),
        ("RGBA", "WEBP"),
        ("LA", "PNG"),
    ],
)
def test_every_mode_gives_the_picture_s_colours(mode, kind):
    colour = (90, 90, 90) if mode == "LA" else (204, 102, 51)
    pixels = decode(encoded(Image.new("RGB", (40, 25), colour).convert(mode), kind), 16)
    assert abs(pixels.astype(int) - colour).max() <= 3


def test_bombs_are_refused_under_a_memory_cap(tmp_path):
    (tmp_path / "huge.png").write_bytes(encoded(Image.new("1", (12_000, 12_000))))
    with zipfile.ZipFile(tmp_path / "bomb.zip", "w", zipfile.ZIP_DEFLATED) as bomb:
        bomb.writestr("a/0.png", bytes(2**23))
        bomb.filelist += bomb.filelist * 200  # Entries that all inflate the same bytes.
    cells = pa.DictionaryArray.from_arrays([0] * 2000, pa.array([bytes(2**20)]))
    pq.write_table(pa.table({"image": cells}), tmp_path / "bomb.parquet", store_schema=False)
    script = """
import resource, sys
from pathlib import Path
from metashot.data_prep import sources
from metashot.data_prep.reading import pixels_of
resource.setrlimit(resource.RLIMIT_DATA, (2**29, 2**29))
sources._ALWAYS_ALLOWED = 2**25
print(pixels_of(sources.SourceFile.of(Path("huge.png"), "huge"), 16).reason)
for name in ("bomb.zip", "bomb.parquet"):
    try:
        sources.list_files(Path(name), Path("spool"), print)
    except sources.UserError as error:
        print(error, Path("spool").stat().st_size <= 2**25)
"""
    line = [sys.executable, "-c", script]
    done = subprocess.run(
        line, cwd=tmp_path, capture_output=True, text=True, env={"OMP_NUM_THREADS": "1"}
    )
    pixels, *archives = done.stdout.splitlines()
    assert (pixels, done.stderr) == ("more than 120,000,000 pixels", "")
    assert [("over 200 times" in each, each[-4:]) for each in archives] == [(True, "True")] * 2


@pytest.fixture
def vectors(tmp_path):
    """A table of 25 classes, and its numbers [class, example, 6]."""
    random = np.random.default_rng(0)
    values = (3 * random.normal(size=(25, 1, 6)) + random.normal(size=(25, 12, 6))).round(3)
    rows = [
        f"s{c}-{n},{c:03},{','.join(map(str, values[c, n]))}" for c in range(25) for n in range(12)
    ]
    (tmp_path / "v.csv").write_text("\n".join(["id,label,a,b,c,d,e,f", *rows]))
    return tmp_path / "v.csv", values


def test_a_table_of_vectors_is_prepared_trained_on_and_predicted(vectors, tmp_path):
    table, values = vectors
    store = prepare(table, tmp_path / "store")
    assert (len(store), store.manifest.classes[7]) == (300, "007")
    changes = {"data.source": store.folder, "train.steps": 30, "train.validate_every": 30}
    job = Planner().job(load_recipe("demo", tiny(changes=changes | {"report": True})))
    assert job.execute(tmp_path, Group()).marks.scores[0].accuracy > 0.85
    maml = Planner().job(load_recipe("demo", tiny("maml", changes | {"backbone.width": 32})))
    assert maml.execute(tmp_path / "maml", Group()).marks.scores[0].accuracy > 0.7

    # Other columns first, decimal commas, and no labels.
    rows = [";".join(map(str, row[::-1])).replace(".", ",") for row in values[:3, 0]]
    (tmp_path / "new.csv").write_text("\n".join(["F;E;D;C;B;A", *rows]))
    for model in (tmp_path / "model", "default"):
        classifier = Classifier.fit(table, model)
        found, expected = (
            classifier.predict(each) for each in (tmp_path / "new.csv", values[:3, 0])
        )
        assert [each.probabilities for each in found] == [each.probabilities for each in expected]
    assert [each.label for each in found] == ["000", "001", "002"]
    assert found[0].path == "new.csv, line 2"
    (tmp_path / "new.csv").write_text("a,b,c,d,e,g\n1,2,3,4,5,6")
    with pytest.raises(UserError, match="'f', 'g' differ"):
        classifier.predict(tmp_path / "new.csv")


def labels_of(support, queries):
    classifier = Classifier.fit({f"{n:03}": list(rows) for n, rows in enumerate(support)})
    return np.array([int(each.label) for each in classifier.predict(list(np.vstack(queries)))])


@pytest.mark.parametrize("shots", [1, 6])
def test_many_classes_in_few_columns_get_the_nearest_centroid(vectors, shots):
    support, queries = vectors[1][:, :shots], vectors[1][:, 6:]
    expected = pairwise_distances_argmin(np.vstack(queries), support.mean(1))
    assert labels_of(support, queries).tolist() == expected.tolist()


def test_vectors_get_a_ridge_head_where_distances_mislead():
    random = np.random.default_rng(0)
    values = 10 * random.normal(size=(2, 40, 1)) + 0.3 * random.normal(size=(2, 40, 4))
    values[1, :, 0] += 3
    assert (labels_of(values[:, :20], values[:, 20:]) == np.repeat([0, 1], 20)).mean() > 0.95


def test_a_label_s_number_is_no_feature_and_a_misspelt_split_is_refused(tmp_path):
    header, table = "label,class_id,Target,fold,split,a,b\n", tmp_path / "v.csv"
    table.write_text(header + "x,0,0,1,train,1,2\ny,1,1,1,test,3,4")
    assert read_vectors(table).columns == ["a", "b"]
    assert read_vectors(table, ["fold", "a", "b"]).columns == ["fold", "a", "b"]
    table.write_text(header + "x,0,0,1,train,1,2\ny,1,1,1,tset,3,4")
    with pytest.raises(UserError, match="line 3: the split 'tset'"):
        read_vectors(table)


def test_vectors_need_no_labels_to_be_a_target_and_cannot_be_turned(vectors, tmp_path):
    rows = (",".join(map(str, row + 50)) for row in vectors[1][0])
    (tmp_path / "target.csv").write_text("\n".join(["a,b,c,d,e,f", *rows]))
    changes = {"data.source": vectors[0], "pretrain.target": tmp_path / "target.csv"}
    recipe = load_recipe("demo", tiny("leo", changes))
    assert len(Planner().job(recipe).target.items) == 12
    with pytest.raises(UserError, match="cannot be turned"):
        evaluate("default", vectors[0], ["data.rotations=true", "protocol.queries=3"])


def test_a_current_store_of_vectors_spares_parsing_its_table(vectors, tmp_path, monkeypatch):
    first = prepare(vectors[0], tmp_path / "store").manifest
    with monkeypatch.context() as patch:
        patch.setattr("metashot.data_prep.prepare.read_vectors", None)
        assert prepare(vectors[0], tmp_path / "store").manifest == first
    vectors[0].write_text(vectors[0].read_text().rpartition("\n")[0])
    assert len(prepare(vectors[0], tmp_path / "store")) == 299


def test_the_working_directory_is_not_replaced_by_a_store(vectors, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    with pytest.raises(UserError, match="you are working in it"):
        prepare(vectors[0], ".")
    with pytest.raises(UserError, match="'~birds/robin' does not exist"):
        prepare("~birds/robin", "store")


def test_groups_are_read_from_parquet_and_under_a_folder_named_submission(tmp_path):
    columns = {"image": [encoded(p) for p in PIXELS[:2, 0]], "label": ["a", "b"]}
    columns |= {"Patient ID": [7, None], "split": ["train", "Test"]}
    pq.write_table(pa.table(columns), tmp_path / "x.parquet")
    found = labelled_images(tmp_path / "x.parquet", tmp_path / "spool", silent)[1]
    assert found.group_of == {"x.parquet#0": "patient 7"}
    assert found.parts == {"a": {"train"}, "b": {"test"}}
    assert read_listing(b"path,group\na/1.png,7", "submission/groups.csv").entries


def test_parquet_holds_vectors_as_lists_or_as_columns(vectors, tmp_path):
    values, labels = vectors[1].reshape(-1, 6), [f"{c:03}" for c in range(25) for _ in range(12)]
    for columns in ({"embedding": values.tolist()}, dict(zip("abcdef", values.T, strict=True))):
        pq.write_table(pa.table(columns | {"Label": labels}), tmp_path / "v.parquet")
        found = read_vectors(tmp_path / "v.parquet")
        assert np.array_equal(found.values, read_vectors(vectors[0]).values)
        assert [entry.label for entry in found.entries] == labels
