import io
import json
import os
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from helpers import patterns, write_folders
from metashot.data_prep import sharding
from metashot.data_prep.errors import UserError
from metashot.data_prep.images import decode
from metashot.data_prep.layout import find_layout
from metashot.data_prep.opening import open_source
from metashot.data_prep.prepare import prepare
from metashot.data_prep.store import Store, is_store


@pytest.fixture
def source(tmp_path, cluster):
    return write_folders(tmp_path / "images", patterns(3, 4))


def encoded(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def test_a_store_holds_the_pixels_labels_and_paths_of_its_folders(folders, tmp_path, cluster):
    events = []
    store = prepare(folders, tmp_path / "store", size=16, report=events.append)
    rows = np.arange(300)
    assert len(store.manifest.shards) > 1
    assert np.array_equal(store.gather(rows), patterns(25, 12).reshape(300, 16, 16, 3))
    assert store.labels.tolist() == (rows // 12).tolist()
    assert store.paths(rows[13:14]) == ["class01/01.png"]
    assert (events[0].done, events[-1].done, events[-1].total) == (0, 300, 300)


def test_archives_give_the_store_of_their_folder(source, tmp_path):
    expected = prepare(source, tmp_path / "plain", size=16).manifest
    for kind in ("zip", "gztar"):
        archive = shutil.make_archive(tmp_path / kind, kind, source.parent, source.name)
        made = prepare(archive, tmp_path / f"{kind}-store", size=16).manifest
        assert (made.fingerprint, made.classes) == (expected.fingerprint, expected.classes)


def test_mixed_images_are_kept_and_bad_files_are_listed(source, tmp_path):
    Image.new("L", (50, 30), 99).save(source / "class00/grey.JPG")
    (source / "class00/cut.png").write_bytes((source / "class00/00.png").read_bytes()[:80])
    (source / "class01/empty.jpg").touch()
    (source / "class01/gone.png").symlink_to("nowhere")
    (source / "class01/._00.png").write_bytes(b"resource fork")
    (source / "class02/notes.txt").write_text("not an image")
    (source / "class02/loop").symlink_to(source)
    shutil.copy(source / "class00/00.png", source / "cover.png")
    store = prepare(source, tmp_path / "store", size=16)
    skipped = [entry.path for entry in store.manifest.skipped]
    assert skipped == ["class00/cut.png", "class01/empty.jpg", "class01/gone.png", "cover.png"]
    assert len(store) == 13
    assert (store.gather(np.array([4])) == 99).all()


def test_preparing_again_decodes_nothing_until_the_source_changes(source, tmp_path, monkeypatch):
    first = prepare(source, tmp_path / "store", size=16).manifest
    with monkeypatch.context() as patch:
        patch.setattr(sharding, "write_shards", lambda *_: pytest.fail("decoded again"))
        assert prepare(source, tmp_path / "store", size=16).manifest == first
    file = source / "class00/00.png"
    before = file.stat()
    Image.new("RGB", (16, 16), "red").save(file)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert prepare(source, tmp_path / "store", size=16).manifest.fingerprint != first.fingerprint


def test_an_interrupted_run_leaves_no_store_and_harms_no_earlier_one(source, tmp_path):
    def interrupt(event):
        if event.done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        prepare(source, tmp_path / "store", size=16, report=interrupt)
    assert not any(is_store(entry) for entry in tmp_path.iterdir())
    prepare(source, tmp_path / "store", size=16)
    with pytest.raises(KeyboardInterrupt):
        prepare(source, tmp_path / "store", size=24, report=interrupt)
    assert Store(tmp_path / "store").manifest.shape == (16, 16, 3)


def test_a_split_that_does_not_fit_leaves_no_store(source, tmp_path):
    with pytest.raises(UserError, match="None of the source's classes"):
        prepare(source, tmp_path / "store", split="omniglot")
    assert not (tmp_path / "store").exists()


def test_a_folder_with_other_files_is_never_replaced(source):
    with pytest.raises(UserError, match="no part of a store"):
        prepare(source, source, size=16)
    assert len(list(source.glob("*/*.png"))) == 12
    (theirs := source.parent / "export/shard-00000.arrow").parent.mkdir()
    theirs.write_text("the user's own")
    with pytest.raises(UserError, match="no part of a store"):
        prepare(source, theirs.parent, size=16)


def test_an_archive_member_cannot_escape(tmp_path, cluster):
    with zipfile.ZipFile(tmp_path / "images.zip", "w") as archive:
        for name in ("../../a/1.png", "/b/1.png"):
            archive.writestr(name, encoded(Image.new("L", (8, 8), len(name))))
    assert prepare(tmp_path / "images.zip", tmp_path / "x/y/store", 8).manifest.classes == [
        "a",
        "b",
    ]
    assert not list(tmp_path.rglob("*.png"))


def test_bad_sources_are_refused_by_name(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "text.zip").write_text("no archive")
    write_folders(tmp_path / "images", patterns(2, 9))
    with tarfile.open(tmp_path / "whole.tgz", "w:gz") as archive:
        archive.add(tmp_path / "images", "images")
    (tmp_path / "cut.tgz").write_bytes((tmp_path / "whole.tgz").read_bytes()[:6000])
    plain = Path(shutil.make_archive(tmp_path / "plain", "tar", tmp_path, "images")).read_bytes()
    header = plain.rindex(b"images/class01/04.png")
    (tmp_path / "cut.tar").write_bytes(plain[: header + 100])
    (tmp_path / "flipped.tar").write_bytes(plain[:header] + b"j" + plain[header + 1 :])
    causes = {
        "cut.tar": "not a readable zip or tar",
        "flipped.tar": "not a readable zip or tar",
        "missing": "does not exist",
        "empty": "no images in class folders",
        "images/class00": "no images in class folders",
        "text.zip": "not a readable zip or tar",
        "cut.tgz": "not a readable zip or tar",
    }
    for name, cause in causes.items():
        with pytest.raises(UserError, match=cause):
            prepare(tmp_path / name, tmp_path / "store")
    assert not (tmp_path / "store").exists()


def test_a_damaged_newer_or_wrongly_sized_store_is_refused(store, tmp_path):
    with pytest.raises(UserError, match="holds 16 px images, and 28 px"):
        open_source(store.folder, 28, None)
    copy = shutil.copytree(store.folder, tmp_path / "copy")
    os.truncate(copy / store.manifest.shards[0], 1000)
    with pytest.raises(UserError, match="cannot be read"):
        Store(copy)
    (copy / "manifest.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(UserError, match="format version 99"):
        Store(copy)


@pytest.mark.parametrize(
    ("files", "classes"),
    [
        ("cat/1 dog/1", "cat dog"),
        ("wrap/more/cat/1 wrap/more/dog/1", "cat dog"),
        ("train/cat/1 test/cat/2 test/dog/1", "cat cat dog"),
        ("Greek/c1/1 Latin/c1/1", "Greek/c1 Latin/c1"),
        ("o/images_background/Greek/c1/1 o/images_evaluation/Latin/c1/1", "Greek/c1 Latin/c1"),
        ("train/1 bus/1", "train bus"),
        ("train/steam/1 bus/school/1", "train/steam bus/school"),
        ("Train/cat/1 dev/cat/1 extra/cat/1 TestSet/dog/1", "cat cat cat dog"),
        (
            "seg_train/seg_train/cat/1 seg_test/seg_test/cat/1 seg_test/seg_test/dog/1",
            "cat cat dog",
        ),
    ],
)
def test_classes_follow_the_folders(files, classes):
    assert list(find_layout(files.split()).class_of.values()) == classes.split()


def test_images_are_turned_upright_and_put_on_white_and_scaled_to_eight_bits():
    pixels = patterns(1, 1)[0, 0]
    exif = Image.Exif()
    exif[0x0112] = 6
    assert np.array_equal(
        decode(encoded(Image.fromarray(pixels), exif=exif), 16), np.rot90(pixels, -1)
    )
    assert (decode(encoded(Image.new("RGBA", (9, 9))), 8) == 255).all()
    assert (decode(encoded(Image.new("I;16", (9, 9), 128 * 257)), 8) == 128).all()


def test_real_photographs_match_torchvision(eurosat, tmp_path, cluster):
    from torchvision.io import decode_image

    store = prepare(eurosat, tmp_path / "store", split="eurosat")
    assert (len(store), store.manifest.split.sizes()["test"]) == (2000, 10)
    for row in np.arange(0, 2000, 250)[:, None]:
        expected = decode_image(eurosat / store.paths(row)[0]).permute(1, 2, 0).numpy()
        assert np.abs(store.gather(row)[0].astype(int) - expected).max() <= 2
