"""torchvision's own download code, against small archives on a loopback server."""

import pickle
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from torchvision.datasets import CIFAR100, Omniglot, utils

from helpers import patterns, write_folders
from metashot.data_prep.errors import UserError
from metashot.data_prep.opening import open_source


@pytest.fixture
def served(tmp_path, monkeypatch, cluster):
    """The folder that stands in for every download host."""
    monkeypatch.setenv("METASHOT_HOME", str(tmp_path / "home"))
    folder = tmp_path / "served"
    folder.mkdir()
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        download = utils.download_url

        def from_loopback(url, root, filename=None, md5=None):
            name = url.rpartition("/")[2]
            checksum = utils.calculate_md5(folder / name) if (folder / name).exists() else md5
            download(f"http://127.0.0.1:{server.server_port}/{name}", root, filename, checksum)

        monkeypatch.setattr(utils, "download_url", from_loopback)
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield folder
        server.shutdown()


def test_omniglot(served, tmp_path, monkeypatch):
    for half, alphabet in (("images_background", "Greek"), ("images_evaluation", "Tibetan")):
        write_folders(tmp_path / half / alphabet, patterns(2, 3, channels=1, seed=len(alphabet)))
        archive = shutil.make_archive(served / half, "zip", tmp_path, half)
        monkeypatch.setitem(Omniglot.zips_md5, half, utils.calculate_md5(archive))
    store, split = open_source(None, None, "omniglot")
    assert (len(store), store.manifest.shape) == (12, (28, 28, 1))
    assert split.test == ["Tibetan/class00", "Tibetan/class01"]

    shutil.rmtree(served)
    assert open_source("omniglot", None, None)[0].folder == store.folder


def test_cifar_fs_and_fc100_pool_both_halves_of_one_download(served, tmp_path, monkeypatch):
    pixels = patterns(2, 2, size=32)
    tables = {
        part: {"data": half.transpose(0, 3, 1, 2).reshape(2, -1), "fine_labels": [0, 1]}
        for part, half in (("train", pixels[:, 0]), ("test", pixels[:, 1]))
    } | {"meta": {"fine_label_names": ["apple", "baby"]}}
    (folder := tmp_path / "cifar-100-python").mkdir()
    for name, table in tables.items():
        (folder / name).write_bytes(pickle.dumps(table))
    shutil.make_archive(served / folder.name, "gztar", tmp_path, folder.name)
    for part in ("train", "test"):
        monkeypatch.setattr(CIFAR100, f"{part}_list", [[part, utils.calculate_md5(folder / part)]])
    monkeypatch.setitem(CIFAR100.meta, "md5", utils.calculate_md5(folder / "meta"))

    store, split = open_source(None, None, "cifar-fs")
    assert (split.train, split.test) == (["apple"], ["baby"])
    babies = store.gather((store.labels == 1).nonzero()[0])
    assert {image.tobytes() for image in babies} == {image.tobytes() for image in pixels[1]}
    assert open_source(None, None, "fc100")[0].folder == store.folder


def test_a_failed_download_names_the_remedy_and_can_be_retried(served, tmp_path):
    with pytest.raises(UserError, match=r"Could not fetch eurosat.*data\.source=PATH"):
        open_source(None, None, "eurosat")
    write_folders(tmp_path / "2750", patterns(2, 3))
    for number, name in enumerate(("Forest", "River")):
        (tmp_path / f"2750/class{number:02}").rename(tmp_path / "2750" / name)
    for file in list(tmp_path.glob("2750/*/*.png")):
        file.rename(file.with_suffix(".jpg"))
    shutil.make_archive(served / "EuroSAT", "zip", tmp_path, "2750")
    assert open_source(None, None, "eurosat")[1].test == ["Forest", "River"]
