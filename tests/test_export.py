"""Exported classifiers, from processes that have no support images and no metashot."""

import base64
import json
import os
import re
import shutil
import subprocess
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

from helpers import METASHOT, ROOT, eventually, free_port, patterns, write_folders
from metashot.data_prep.errors import UserError
from metashot.pipelines.deploy.classifier import Classifier
from metashot.pipelines.deploy.onnx_file import export_onnx
from metashot.pipelines.deploy.serving import register
from metashot.pipelines.mlflow_store import tracking_uri

PIXELS = patterns(3, 6, size=24, seed=3, signal=0.3)
BLOCKS = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
NO_TORCH = "import sys; sys.modules.update(torch=None, metashot=None, ray=None)\n"


@pytest.fixture(scope="module")
def tutorial(models, tmp_path_factory):
    """The folder after the tutorial's commands, on a small model, and `predict`'s answer."""
    folder = tmp_path_factory.mktemp("tutorial")
    write_folders(folder / "birds", PIXELS[:, :4])
    (folder / "birds/class00").rename(folder / "birds/红雀 007")
    (folder / "birds/class01").rename(folder / "birds/wren")
    write_folders(folder / "more-birds", patterns(1, 2, seed=4))
    write_folders(folder / "photos", PIXELS[:, 4:])
    shutil.copy(folder / "photos/class00/00.png", folder / "new.jpg")
    lines = [line for kind, text in BLOCKS if kind == "sh" for line in text.splitlines()]
    # One process for all of them, since each would spend its time on imports.
    script = "import shlex, sys\nfrom metashot.cli.main import app\n"
    for line in (line.partition("#")[0] for line in lines if line.startswith("metashot")):
        if "--register" not in line:
            own = "" if re.search("--model|export", line) else f" --model {models('protonet')}"
            script += f"app(shlex.split({line + own!r})[1:], standalone_mode=False)\n"
    script += "assert 'ray' not in sys.modules"
    with (folder / "printed.txt").open("w") as printed:
        subprocess.run([sys.executable, "-c", script], cwd=folder, stdout=printed, check=True)
    return folder, Classifier.load(folder / "bird-classifier").predict(folder / "new.jpg")[0]


def test_the_tutorial_s_commands_and_python_agree(tutorial, models, monkeypatch, capsys):
    folder, _ = tutorial
    assert Classifier.load(folder / "bird-classifier").classes == ["class02", "红雀 007", "class00"]
    assert len((folder / "results.csv").read_text("utf-8-sig").splitlines()) == 7
    monkeypatch.chdir(folder)
    (first,) = Classifier.fit("birds", models("protonet")).predict("new.jpg")
    line = next(line for line in Path("printed.txt").read_text().splitlines() if "new.jpg" in line)
    assert first.label in line and f"{first.probabilities[first.label]:.1%}" in line
    (code,) = (text for kind, text in BLOCKS if kind == "python" and "Classifier.fit" in text)
    exec(code.replace('fit("birds")', f'fit("birds", "{models("protonet")}")'), {})
    assert "new.jpg" in capsys.readouterr().out


def test_the_onnx_file_needs_only_onnxruntime(tutorial, tmp_path):
    folder, expected = tutorial
    for name in ("birds.onnx", "new.jpg"):
        shutil.copy(folder / name, tmp_path)
    (code,) = (text for kind, text in BLOCKS if "onnxruntime" in text and kind == "python")
    code += "print(json.dumps(dict(zip(classes, probabilities[0].tolist()))))"
    printed = subprocess.check_output([sys.executable, "-c", NO_TORCH + code], cwd=tmp_path)
    assert json.loads(printed.splitlines()[-1]) == pytest.approx(expected.probabilities, abs=1e-5)
    assert str(ROOT).encode() not in (folder / "birds.onnx").read_bytes()


@pytest.mark.parametrize("method", ["maml", "matching", "tim"])
def test_other_kinds_of_method_are_exported_and_a_transductive_one_is_not(models, tmp_path, method):
    classifier = Classifier.fit(dict(enumerate(PIXELS[:, :2])), models(method))
    if method == "tim":
        with pytest.raises(UserError, match="transductive"):
            export_onnx(classifier, tmp_path / "c.onnx")
        return
    import onnxruntime

    export_onnx(classifier, tmp_path / "c.onnx")
    images = np.ascontiguousarray(PIXELS[:, 3, :16, :16])
    found = onnxruntime.InferenceSession(tmp_path / "c.onnx").run(None, {"images": images})
    expected = classifier.predict(images, none_of_these=True)
    np.testing.assert_allclose(
        found[0], [list(p.probabilities.values()) for p in expected], atol=1e-4
    )
    assert found[1].tolist() == [each.label is not None for each in expected]


@pytest.fixture
def server(tutorial, tmp_path):
    """A call that posts to the registered classifier."""
    uri, port = register(tutorial[0] / "bird-classifier", "birds").uri, free_port()
    assert uri == "models:/birds/1"
    tools = Path(METASHOT).parent
    environment = {"MLFLOW_TRACKING_URI": tracking_uri(), "PATH": f"{tools}:{os.environ['PATH']}"}
    line = [
        tools / "mlflow",
        "models",
        "serve",
        "-m",
        uri,
        "--env-manager",
        "local",
        "-p",
        str(port),
    ]
    process = psutil.Popen(line, cwd=tmp_path, env=os.environ | environment)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(body):
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/invocations", json.dumps(body).encode(), headers
        )
        with suppress(OSError), opener.open(request) as response:
            return json.load(response)["predictions"]

    yield post
    for each in [*process.children(recursive=True), process]:
        each.kill()
    process.wait()


def test_mlflow_serves_the_registered_classifier(tutorial, server):
    folder, expected = tutorial
    cells = (folder / "new.jpg").read_bytes(), str(folder / "new.jpg").encode()
    body = {"dataframe_records": [{"image": base64.b64encode(cell).decode()} for cell in cells]}
    image, path = eventually(lambda: server(body), 180)
    assert image["label"] == expected.label
    assert image["probabilities"] == pytest.approx(expected.probabilities, abs=1e-5)
    assert (path["label"], path["error"][:12]) == (None, "not an image")
