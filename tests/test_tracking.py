"""MLflow's database, its server and its pages."""

import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from helpers import METASHOT, command, curve_steps, free_port, patterns, tiny_job, write_store
from metashot.data_prep.errors import UserError
from metashot.data_prep.progress import Event
from metashot.data_prep.splits import Split
from metashot.pipelines.evaluate import evaluate
from metashot.pipelines.group import Group
from metashot.pipelines.mlflow_store import connect
from metashot.pipelines.model import Model
from metashot.pipelines.saved import episode
from metashot.pipelines.tracking import tracked


@pytest.fixture(scope="module")
def ui():
    """The address of the runs, as `metashot ui` prints it."""
    arguments = [METASHOT, "ui", "--no-browser", "--port", str(free_port())]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as process:
        yield process.stdout.readline().split()[-1]
        servers = psutil.Process(process.pid).children(recursive=True)
        process.terminate()
    assert not psutil.wait_procs(servers, timeout=20)[1]


def test_runs_that_start_together_share_a_new_database(tmp_path, monkeypatch):
    start = "from metashot.pipelines.tracking import connect; c, e = connect(); c.create_run(e)"
    home = tmp_path / "100% new?"
    monkeypatch.setenv("METASHOT_HOME", str(home))
    started = [subprocess.Popen([sys.executable, "-c", start]) for _ in range(4)]
    assert [process.wait() for process in started] == [0] * 4
    client, experiment = connect()
    assert len(client.search_runs([experiment])) == 4
    assert [file.name for file in tmp_path.iterdir()] == [home.name]


def test_an_outage_keeps_the_files_and_delivers_the_metrics_later(monkeypatch, tmp_path):
    from mlflow import MlflowClient

    def down(*args, **kwargs):
        raise ConnectionError

    monkeypatch.setattr("metashot.pipelines.tracking._FLUSH_SECONDS", 0)
    events = []
    with tracked("outage", tmp_path, events.append) as tracker:
        with monkeypatch.context() as patch:
            patch.setattr(MlflowClient, "log_batch", down)
            tracker.report(Event("train", 1, 2, {"loss": 2}))
        tracker.report(Event("train", 2, 2, {"loss": 1}))
    history = connect()[0].get_metric_history(tracker.run_id, "train/loss")
    assert [(point.step, point.value) for point in history] == [(1, 2), (2, 1)]
    assert [event for event in events if str(tmp_path) in event.note]


def test_a_checkpoint_outlasts_an_outage_and_is_sent_with_the_next_start(monkeypatch, tmp_path):
    from mlflow import MlflowClient

    monkeypatch.setattr("metashot.pipelines.tracking.PATIENCE_SECONDS", 0)
    (tmp_path / "train-last.safetensors").write_text("weights")
    with monkeypatch.context() as patch, tracked("unsent", tmp_path) as tracker:
        patch.setattr(MlflowClient, "log_artifact", None)
    assert not connect()[0].list_artifacts(tracker.run_id)
    with tracked("unsent", tmp_path, run_id=tracker.run_id):
        pass
    sent = connect()[0].download_artifacts(tracker.run_id, "train-last.safetensors")
    assert Path(sent).read_text() == "weights"


def test_a_reopened_run_logs_each_point_once_and_a_deleted_one_starts_anew(tmp_path):
    client, run_id = connect()[0], None
    for steps in ([1, 2], [1, 2, 3, 3]):
        with tracked("twice", tmp_path, run_id=run_id) as tracker:
            for step in steps:
                tracker.metrics({"loss": len(steps)}, step)
        assert run_id in (None, tracker.run_id)
        run_id = tracker.run_id
    assert curve_steps(client, run_id, "loss") == [1, 2, 3]
    client.delete_run(run_id)
    with tracked("twice", tmp_path, run_id=run_id) as tracker:
        assert tracker.run_id != run_id


def test_an_unreachable_server_is_refused_without_its_password(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:secret@127.0.0.1:{free_port()}")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with pytest.raises(UserError, match="cannot reach MLflow at http://127") as refusal:
        connect()
    assert "secret" not in str(refusal.value)


def test_a_model_recorded_on_a_server_is_evaluated_by_run_id(ui, store, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", ui.partition("/#")[0])
    job = tiny_job(store)
    with tracked("elsewhere", tmp_path / "run") as tracker:
        Model(job.card, job.card.build()).save(tracker.folder / "model")
    expected = evaluate(tracker.folder, store.folder, ["report=false"]).accuracy
    monkeypatch.setenv("METASHOT_HOME", str(tmp_path))
    assert evaluate(tracker.run_id, store.folder, ["report=false"]).accuracy == expected
    assert not (tmp_path / "mlflow.db").exists()


def test_a_busy_port_is_refused(ui):
    refused = command("ui", "--no-browser", "--port", ui.split("/")[2].partition(":")[2])
    assert refused.returncode == 2
    assert "--port" in refused.stderr


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_the_pages_show_a_run_and_its_report_in_a_browser(ui, tmp_path):
    from playwright.sync_api import expect, sync_playwright

    names = [
        "<img src=x onerror=document.write(1)>",
        'owl, "barn"',
        "it's $x^$ & {{ 1 }}",
        "猫头鹰",
    ]
    store = write_store(tmp_path / "store", patterns(4, 12, signal=0.1), classes=names)
    split = Split(name="</table>", train=[], test=names)
    store.manifest.model_copy(update={"split": split}).write(store.folder)
    job = tiny_job(write_store(tmp_path / "other", patterns(15, 6, seed=1)))
    job.execute(tmp_path, Group())
    result = evaluate(tmp_path, store.folder, ["name=<b>shown</b>", "protocol.shots=1,4"])
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(ui)
        page.get_by_role("link", name="<b>shown</b>").dispatch_event("click")
        for text in ("test/accuracy", str(result.accuracy)[:6], "protocol.ways"):
            expect(page.get_by_text(text).first).to_be_visible()
        page.goto(f"{ui}/{result.run_id}/artifacts/report.html")
        report = page.frame_locator("iframe")
        expect(report.locator("h1")).to_have_text("<b>shown</b>")
        expect(report.locator("#scores tbody tr")).to_contain_text(list(map(str, result.scores)))
        for part in ("#confusions tbody", "#map ul", "#classes"):
            assert sorted(report.locator(f"{part} bdi").all_text_contents()) == sorted(names)
        assert report.locator("#map circle").count() == 48
        worst = min(episode(result.folder, number)["accuracy"] for number in range(20))
        assert report.locator(".episode").first.locator(".wrong").count() == round(9 * (1 - worst))
        loaded = "images => images.map(i => i.src.startsWith('data:') && i.naturalWidth > 0)"
        assert report.locator("img").evaluate_all(loaded) == [True] * (2 + 3 * 12)
