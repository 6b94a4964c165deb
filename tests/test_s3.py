"""Sources, stores and runs on an S3 server at a custom endpoint."""

import io
import logging
import os
import secrets
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import boto3
import numpy as np
import pytest
from moto.server import ThreadedMotoServer
from PIL import Image

from helpers import command, marks, patterns, tiny_job, write_store
from metashot.data_prep.errors import UserError
from metashot.data_prep.files import local_home, place, write_file
from metashot.data_prep.prepare import prepare
from metashot.data_prep.s3 import S3Path, patiently
from metashot.data_prep.store import Store, is_store
from metashot.pipelines.evaluate import evaluate
from metashot.pipelines.group import Group
from metashot.pipelines.mlflow_store import connect


class Server:
    """moto keeps its objects while it is stopped."""

    def start(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        port = int(os.environ["AWS_ENDPOINT_URL"].rpartition(":")[2])
        self._server = ThreadedMotoServer("127.0.0.1", port, verbose=False)
        self._server.start()

    def stop(self):
        self._server.stop()
        self._server._server.server_close()


@pytest.fixture(scope="module")
def server():
    (server := Server()).start()
    yield server
    server.stop()


@pytest.fixture
def bucket(server, tmp_path, monkeypatch):
    monkeypatch.setenv("METASHOT_LOCAL", str(tmp_path / "node"))
    boto3.client("s3").create_bucket(Bucket=(name := secrets.token_hex(4)))
    return place(f"s3://{name}")


def test_a_folder_of_over_1000_keys_is_prepared_and_its_changes_are_noticed(bucket, cluster):
    client, pixels = boto3.client("s3"), patterns(3, 340, size=8)

    def put(key, image):
        Image.fromarray(image).save(buffer := io.BytesIO(), "PNG")
        client.put_object(Bucket=bucket.key, Key=key, Body=buffer.getvalue())

    for label, number in np.ndindex(3, 340):
        put(f"images/class [{label}]/{number:03}*.png", pixels[label, number])
    put("images-other/class/1.png", pixels[0, 0])
    client.put_object(Bucket=bucket.key, Key="images/class [0]/", Body=b"")
    store = prepare(bucket / "images", bucket / "store", size=8)
    assert np.array_equal(store.gather(np.arange(1020)), pixels.reshape(-1, 8, 8, 3))

    events = []
    prepare(bucket / "images", bucket / "store", size=8, report=events.append)
    assert not events
    pixels[0, 0] = 0
    put("images/class [0]/000*.png", pixels[0, 0])
    with pytest.raises(KeyboardInterrupt):
        prepare(bucket / "images", bucket / "store", size=8, report=interrupt)
    assert Store(bucket / "store").manifest == store.manifest


def interrupt(event):
    if event.stage == "prepare" and event.done:
        raise KeyboardInterrupt


def test_an_archive_gives_the_same_store_and_a_rebuild_leaves_no_old_shard(
    bucket, folders, store, tmp_path, cluster
):
    source, target = bucket / "images.zip", bucket / "store"
    source.upload(shutil.make_archive(tmp_path / "images", "zip", folders))
    prepare(source, target, size=8)
    rebuilt = prepare(source, target, size=16).manifest
    assert rebuilt.fingerprint == store.manifest.fingerprint
    assert set(target.files()) == {"manifest.json", *rebuilt.shards}
    with pytest.raises(UserError, match="no part of a store"):
        prepare(source, bucket, size=8)


def test_a_node_fetches_each_shard_once_and_mends_a_damaged_copy(bucket, monkeypatch):
    shards = write_store(bucket / "store", patterns(4, 6)).manifest.shards
    shutil.rmtree(local_home() / "shards")
    fetched, download = [], S3Path.download
    monkeypatch.setattr(S3Path, "download", lambda s, f: (fetched.append(s.name), download(s, f)))
    with ThreadPoolExecutor(3) as workers:
        list(workers.map(Store, [bucket / "store"] * 3))
    assert fetched == shards
    with (local_home() / "shards" / shards[1]).open("r+b") as copy:
        copy.seek(2000)
        copy.write(b"damage")
    rows = Store(bucket / "store").gather(np.arange(24))
    assert np.array_equal(rows, patterns(4, 6).reshape(rows.shape))
    assert fetched == [*shards, shards[1]]


def test_a_shard_that_is_damaged_on_s3_is_refused(bucket):
    shard = bucket / "store" / write_store(bucket / "store", patterns(4, 6)).manifest.shards[0]
    shutil.rmtree(local_home() / "shards")
    write_file(shard, shard.read_bytes()[:2000] + b"!" + shard.read_bytes()[2001:])
    with pytest.raises(UserError, match="does not match its checksum"):
        Store(bucket / "store")


def test_the_cache_drops_the_least_recently_used_and_refuses_what_cannot_fit(bucket, monkeypatch):
    monkeypatch.setenv("METASHOT_CACHE_GB", "0.00005")  # Room for two stores of 20 kB.
    first, second = (write_store(bucket / f"{n}", patterns(4, 6, seed=n), 1) for n in range(2))
    Store(first.folder)
    third = write_store(bucket / "2", patterns(4, 6, seed=2), 1)
    kept = {file.name for file in (local_home() / "shards").iterdir()}
    assert kept == {*first.manifest.shards, *third.manifest.shards}
    assert np.array_equal(second.gather(np.array([0]))[0], patterns(4, 6, seed=1)[0, 0])
    with pytest.raises(UserError, match="raise METASHOT_CACHE_GB"):
        write_store(bucket / "large", patterns(20, 6))


def test_an_outage_is_not_mistaken_for_a_missing_file(bucket, server):
    assert not is_store(bucket / "absent")
    server.stop()
    try:
        with pytest.raises(UserError, match="cannot be reached"):
            is_store(bucket / "absent")
    finally:
        server.start()


def test_a_bad_endpoint_and_a_missing_bucket_are_named(server):
    wrong = command("prepare", "s3://images", "store", AWS_ENDPOINT_URL="127.0.0.1:9000")
    assert (wrong.returncode, "must be a whole URL" in wrong.stderr) == (2, True)
    with pytest.raises(UserError, match=r"s3://absent/file.*does not exist"):
        write_file(place("s3://absent/file"), "text")


def test_a_job_on_s3_sits_out_an_outage_and_its_model_is_evaluated_there(
    bucket, server, store, tmp_path, monkeypatch
):
    changes = {"train.steps": 6, "protocol.episodes": 100}
    expected = marks(tiny_job(store, "leo", changes).execute(tmp_path / "local", Group()))
    monkeypatch.setenv("METASHOT_HOME", str(bucket / "home"))
    remote = write_store(bucket / "store", patterns(25, 12))

    def outage(event):
        if (event.stage, event.done) == ("train", 3):
            server.stop()
            threading.Timer(5, server.start).start()

    notes = []
    with patiently(notes.append):
        findings = tiny_job(remote, "leo", changes).execute(bucket / "run", Group(), outage)
    assert marks(findings) == expected
    assert "S3 does not answer" in notes[0].note
    assert (bucket / "home/features").files()
    result = evaluate(bucket / "run/model", remote.folder)
    assert result.accuracy == expected.accuracy
    assert connect()[0].get_run(result.run_id).info.artifact_uri.startswith(f"{bucket}/home")
    assert (bucket / f"home/artifacts/{result.run_id}/artifacts/result.json").is_file()
