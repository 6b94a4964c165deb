"""Small trees in the layouts that benchmarks come in, and tables of labels and groups."""

import os
import shutil
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from metashot.data_prep.errors import UserError
from metashot.data_prep.labelling import label
from metashot.data_prep.prepare import prepare
from metashot.data_prep.progress import silent
from metashot.data_prep.sources import is_table, list_files, signature
from metashot.data_prep.splits import resolve_split

pytestmark = pytest.mark.usefixtures("cluster")
FINCH, HOUND, WORM, TENCH = "n01532829", "n02091244", "n01930112", "n01440764"
BIRDS = ["001.Black_footed_Albatross", "002.Laysan_Albatross", "004.Groove_billed_Ani"]
ISIC_TRUTH = """image,MEL,NV,BCC,AKIEC,BKL,DF,VASC
ISIC_0024306,0.0,1.0,0.0,0.0,0.0,0.0,0.0
ISIC_0024307,0.0,1.0,0.0,0.0,0.0,0.0,0.0
ISIC_0024308,1.0,0.0,0.0,0.0,0.0,0.0,0.0
"""
CHESTX = """Image Index,Finding Labels,Follow-up #,Patient ID,OriginalImage[Width,Height]
00000001_000.png,Cardiomegaly,0,1,2682,2749
00000001_001.png,Cardiomegaly|Emphysema,1,1,2894,2729
00000001_002.png,Mass,2,1,2500,2048
00000002_000.png,No Finding,0,2,2500,2048
00000003_000.png,Pneumonia,0,3,2582,2991
00000004_000.png,Mass,0,4,2500,2048
"""
# The split; the files; then each part's classes, the images and the groups that are expected.
LAYOUTS = {
    "mini, flat with tables": (
        "mini-imagenet",
        [f"mini/images/{n}0000000{i}.jpg" for n in (FINCH, HOUND, WORM) for i in (1, 2)],
        {
            f"mini/{part}.csv": f"filename,label\n{n}00000001.jpg,{n}\n{n}00000002.jpg,{n}\n"
            for part, n in (("train", FINCH), ("val", HOUND), ("test", WORM))
        },
        ([FINCH], [HOUND], [WORM], 6, 0),
    ),
    "mini, flat alone": (
        "mini-imagenet",
        [f"images/{n}00000005.jpg" for n in (FINCH, WORM)],
        {},
        ([FINCH], [], [WORM], 2, 0),
    ),
    "tiered, from ILSVRC": (
        "tiered-imagenet",
        [f"CLS-LOC/train/{n}/{n}_1.JPEG" for n in (FINCH, TENCH, WORM)] + ["CLS-LOC/val/v_1.JPEG"],
        {},
        ([FINCH], [], [TENCH], 3, 0),
    ),
    "cub, with masks": (
        "cub",
        [f"CUB_200_2011/{top}/{b}/1.png" for top in ("images", "segmentations") for b in BIRDS],
        {},
        (BIRDS[:1], BIRDS[1:2], BIRDS[2:], 3, 0),
    ),
    "cifar-fs, by part": (
        "cifar-fs",
        ["meta-train/apple/1.png", "meta-val/sea/1.png", "meta-test/pickup truck/1.png"],
        {},
        (["apple"], ["sea"], ["pickup truck"], 3, 0),
    ),
    "fc100, by superclass": (
        "fc100",
        ["cifar100/data/people/baby/1.png", "cifar100/data/fish/ray/1.png"],
        {},
        (["fish/ray"], [], ["people/baby"], 2, 0),
    ),
    "eurosat, with all bands and tables": (
        "eurosat",
        [f"{top}/{c}/1.png" for top in ("EuroSAT", "EuroSATallBands") for c in ("Forest", "River")],
        {"EuroSAT/train.csv": ",Filename,Label,ClassName\n0,Forest/1.png,1,Forest\n"},
        ([], [], ["Forest", "River"], 2, 0),
    ),
    "crop-diseases, three renderings": (
        "crop-diseases",
        [
            f"raw/{top}/Apple___{state}/1.JPG"
            for top in ("color", "grayscale", "segmented")
            for state in ("Black_rot", "healthy")
        ],
        {},
        ([], [], ["Apple___Black_rot", "Apple___healthy"], 2, 0),
    ),
    "isic, from the challenge": (
        "isic",
        [f"ISIC2018_Task3_Training_Input/ISIC_002430{n}.jpg" for n in (6, 7, 8)],
        {
            "GroundTruth/ISIC2018_Task3_Training_GroundTruth.csv": ISIC_TRUTH,
            "LesionGroupings.csv": "image,lesion_id\nISIC_0024306,HAM_1\nISIC_0024307,HAM_1\n",
        },
        ([], [], ["MEL", "NV"], 3, 2),
    ),
    "isic, as HAM10000": (
        "isic",
        [f"HAM10000_images_part_{n}/ISIC_{n}.jpg" for n in (1, 2)] + ["masks/ISIC_1_mask.png"],
        {"HAM10000_metadata.csv": "lesion_id,image_id,dx\nHAM_1,ISIC_1,bkl\nHAM_2,ISIC_2,nv\n"},
        ([], [], ["BKL", "NV"], 2, 2),
    ),
    "chestx, in batches": (
        "chestx",
        [f"images_00{n % 2}/images/{row[:16]}" for n, row in enumerate(CHESTX.splitlines()[1:])],
        {"Data_Entry_2017.csv": CHESTX, "BBox_List_2017.csv": "Image Index,Finding Label\n"},
        ([], [], ["Cardiomegaly", "Mass"], 3, 2),
    ),
}
shades = count()


def write(folder, images, tables):
    for name in (*images, *tables):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    for name in images:
        noise = np.random.default_rng(next(shades)).integers(256, size=(8, 8), dtype=np.uint8)
        Image.fromarray(noise).save(folder / name)
    for name, text in tables.items():
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


def labels_of(source):
    return label(list_files(source, Path(os.devnull), silent), is_table(source))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_benchmark_is_read_as_it_comes(tmp_path, layout):
    name, images, tables, expected = LAYOUTS[layout]
    source = write(tmp_path / "source", images, tables)
    if tables:
        source = shutil.make_archive(tmp_path / "archive", "zip", source)
    store = prepare(source, tmp_path / "store", 8, name)
    split, groups = store.manifest.split, 0 if store.groups is None else len(set(store.groups))
    assert (split.train, split.val, split.test, len(store), groups) == expected
    assert split.name == f"{name} (subset)"


def test_only_the_whole_benchmark_carries_its_plain_name():
    classes = ["AKIEC", "BCC", "BKL", "DF", "MEL", "NV", "VASC"]
    names = [resolve_split("isic", classes, [n, *[1] * 6]).name for n in (10_008, 10_009, 10_010)]
    assert names == ["isic (subset)", "isic", "isic (other images)"]


@pytest.mark.parametrize(
    "text",
    [
        'path,label,group\na/1.png,cat,x\na/2.png,"owl, barn",x\n',
        "\ufeffMy birds\r\n\r\nPatient ID;File name;Class\r\n"
        "x;a\\1.png;cat\r\n;;\r\nx;./a/2.png;owl, barn",
        "video\timage\tlabel\nx\ta/1.png\t cat \nx\ta/2.png\towl, barn\nx\ta/2.png\towl, barn\n",
    ],
)
def test_a_table_is_a_source_however_it_was_saved(tmp_path, text):
    write(tmp_path, ["a/1.png", "a/2.png", "b/3.png"], {"labels.csv": text})
    found = labels_of(tmp_path / "labels.csv")
    assert found.class_of == {"a/1.png": "cat", "a/2.png": "owl, barn"}
    assert (found.group_of, found.skipped) == (
        dict.fromkeys(found.class_of, found.group_of["a/1.png"]),
        [],
    )


def test_a_table_s_parts_missing_files_and_changes_are_noticed(tmp_path):
    rows = f"path,label,split\n1.png,a,test\n{tmp_path}/x/2.png,b,Train\n3.png,b,train\n"
    table = write(tmp_path, ["t/1.png", "x/2.png"], {"t/labels.csv": rows}) / "t/labels.csv"
    manifest, before = prepare(table, tmp_path / "store", 8).manifest, signature(table)
    assert (manifest.split.train, manifest.split.test) == (["b"], ["a"])
    assert [(s.path, s.reason) for s in manifest.skipped] == [
        ("3.png", "not found (labels.csv, line 4)")
    ]
    assert prepare(table, tmp_path / "store", 8, "all").manifest.split.test == ["a", "b"]
    assert prepare(table, tmp_path / "store", 8).manifest == manifest
    write(tmp_path, ["x/2.png"], {})
    assert signature(table) != before


@pytest.mark.parametrize("header", ["path,label,video", "img_path,Class Name,PatientID"])
def test_a_folder_for_each_group_is_no_class(tmp_path, header):
    rows = [f"/elsewhere/v{n}/1.png,{'cat' if n < 2 else 'dog'},{n}" for n in range(3)]
    tables = {"t.csv": "\n".join([header, *rows]), "sample_submission.csv": "path,label\n9.png,0"}
    found = labels_of(write(tmp_path, ["v0/1.png", "v1/1.png", "v2/1.png", "v2/9.png"], tables))
    assert found.class_of == {"v0/1.png": "cat", "v1/1.png": "cat", "v2/1.png": "dog"}
    assert len(set(found.group_of.values())) == 3
    assert found.tables[0] == "sample_submission.csv: not used"


def test_ids_accents_and_a_table_s_own_folder_find_their_images(tmp_path):
    tables = {"train.csv": "file,label,patient\n1.png,cat,NA\ncaf\u00e9,dog,NA\n"}
    write(tmp_path, ["train/1.png", "test/1.png", "test/cafe\u0301.png"], tables)
    for source in (tmp_path, tmp_path / "train.csv"):
        found = labels_of(source)
        assert found.class_of == {"train/1.png": "cat", "test/cafe\u0301.png": "dog"}
        assert not found.group_of


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("path,label\na/1.png,x\nb/1.png,x\n", "line 3: the table and the folders disagree"),
        ("path,patient\nc/1.png,7\n", "its groups would be lost"),
    ],
)
def test_a_table_that_does_not_fit_the_class_folders_is_refused(tmp_path, text, cause):
    with pytest.raises(UserError, match=cause):
        labels_of(write(tmp_path, ["a/1.png", "b/1.png"], {"t.csv": text}))


def test_a_benchmark_s_class_in_two_folders_is_refused():
    with pytest.raises(UserError, match="'x/train/A___a' and 'x/valid/A___a' are one class"):
        resolve_split("crop-diseases", ["x/train/A___a", "x/valid/A___a"])


def test_class_folders_keep_their_names_and_take_a_table_s_groups(tmp_path):
    tables = {
        "t.csv": "file,label,patient\n1.png,0,7\n2.png,1,7\n3.png,1,8\n",
        "notes.csv": b'caf\xe9,"\n',
    }
    found = labels_of(write(tmp_path, ["cat/1.png", "dog/2.png", "dog/3.png"], tables))
    assert found.class_of == {"cat/1.png": "cat", "dog/2.png": "dog", "dog/3.png": "dog"}
    assert found.group_of == {
        "cat/1.png": "patient 7",
        "dog/2.png": "patient 7",
        "dog/3.png": "patient 8",
    }


@pytest.mark.parametrize(
    ("source", "text", "cause"),
    [
        ("t.csv", "name,kind\n1.png,cat\n", "header with the columns 'path' and 'label'"),
        ("t.csv", "path,label\n9.png,cat\n", r"9.png: not found \(t.csv, line 2\)"),
        ("t.csv", b"path,label\ntrain/1.png,caf\xe9\n", "not a UTF-8 table"),
        ("t.csv", 'path,label\ntest/1.png,"cat\ntrain/1.png,dog\n', "line 2: .*quotes"),
        ("t.csv", "path,label\ntest/1.png,owl, barn\n", "line 2 has more cells"),
        ("t.csv", "path,label,Label\ntest/1.png,a,b\n", "two columns named 'label'"),
        ("t.csv", "path,label,split\ntest/1.png,a,tset\ntrain/1.png,b,train\n", "line 2.*'tset'"),
        ("", "path,label\n1.png,cat\n", "line 2: '1.png' could be 'test/1.png' or 'train/1.png'"),
        ("", "path,label\ntest/1.png,cat\ntest/1.png,dog\n", "line 3: .* 'dog' here, and 'cat'"),
        ("", "path,label\ntest/1.png,cat\ntrain/1.png,Cat\n", "line 3: .*'Cat' looks like 'cat'"),
    ],
)
def test_an_ambiguous_table_names_its_line(tmp_path, source, text, cause):
    folder = write(tmp_path / "source", ["train/1.png", "test/1.png"], {"t.csv": text})
    with pytest.raises(UserError, match=cause):
        prepare(folder / source, tmp_path / "store", 8)
