"""The page on plug-ins, run as it is written, and torch datasets as sources."""

import json
import re
import sys

import learn2learn as l2l
import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import Normalize, ToTensor

from helpers import ROOT, arguments, command, patterns, tiny
from metashot.data_prep.errors import UserError
from metashot.data_prep.prepare import prepare
from metashot.pipelines.mlflow_store import connect

PAGE = (ROOT / "docs/plugins.md").read_text()
MODULE, CONTRACT, _ = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


def test_the_example_keeps_the_contract_and_is_swept(store, cluster, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    exec(CONTRACT)
    del sys.modules["mine"]
    settings = tiny(changes={"data.source": store.folder, "sweep.trials": 2})
    named = re.search(r"metashot run demo (.*) method.power", PAGE)[1].split()
    line = ["sweep", "demo", *arguments(settings), *named, "--json"]
    result = json.loads(command(*line, cwd=tmp_path, RAY_ADDRESS=cluster).stdout)
    assert all("method.power" in trial["settings"] for trial in result["trials"])
    assert result["best"]["accuracy"] > 0.6
    recorded = connect()[0].get_run(result["best"]["run_id"]).data
    assert recorded.params["backbone.name"] == "mine:Patches"


@pytest.mark.parametrize("transform", [None, ToTensor(), np.array])
def test_a_dataset_gives_the_store_of_its_folder(folders, store, tmp_path, transform):
    made = prepare(ImageFolder(folders, transform), tmp_path / "store", size=16)
    assert made.manifest.fingerprint == store.manifest.fingerprint
    assert made.manifest.split == store.manifest.split


def test_learn2learn_s_dataset_of_bytes_as_floats_is_taken_and_read_again(tmp_path):
    for seed in (0, 1):
        pixels = patterns(3, 4, seed=seed).reshape(12, 16, 16, 3)
        images, labels = torch.from_numpy(pixels).movedim(-1, 1).float(), torch.arange(12) // 4
        dataset = l2l.data.MetaDataset(TensorDataset(images, labels))
        made = prepare(dataset, tmp_path / "store", size=16, split="all")
        assert made.manifest.split.test == ["0", "1", "2"]
        assert np.array_equal(made.gather(np.arange(12)), pixels)


def test_normalised_images_are_refused(folders, tmp_path):
    dataset = ImageFolder(folders, lambda image: Normalize(0.5, 0.2)(ToTensor()(image)))
    with pytest.raises(UserError, match=r"Item 0 .* leave out Normalize"):
        prepare(dataset, tmp_path / "store", size=16)
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize("label", [-1, 0.5])
def test_a_label_that_is_no_class_is_refused(tmp_path, label):
    with pytest.raises(UserError, match="not a class's number"):
        prepare([(np.zeros((8, 8), np.uint8), label)], tmp_path / "store", size=8)
