import os
import tarfile
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from helpers import free_port, patterns, tiny_job, write_folders, write_store
from metashot.data_prep.cluster import need_ray, ray_scope
from metashot.pipelines.group import Group

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests with Ray or a server mostly wait for a process, so the rest can run beside them."""
    for item in items:
        on_ray = {"cluster", "private_clusters", "ui", "bucket", "server"} & set(item.fixturenames)
        item.add_marker(pytest.mark.xdist_group("ray" if on_ray else "rest"))


def pytest_runtest_setup(item):
    """The rest give way, since those have time limits."""
    if item.nodeid.endswith("@rest"):
        os.setpriority(os.PRIO_PROCESS, 0, 19)


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("METASHOT_HOME", str(folder))
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        for name in (
            "METASHOT_LOCAL",
            "MLFLOW_TRACKING_URI",
            "MLFLOW_EXPERIMENT_NAME",
            "RAY_ADDRESS",
        ):
            patch.delenv(name, raising=False)
        # Set before Ray starts, so that its workers inherit them. The server starts on demand.
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
        patch.setenv("AWS_ACCESS_KEY_ID", "test")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "test")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        torch.set_num_threads(1)
        yield folder


@pytest.fixture(scope="session")
def cluster():
    """The one Ray cluster of the tests. Its address, for commands that should join it."""
    import ray

    with ray_scope():
        need_ray()
        yield ray.get_runtime_context().gcs_address


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """25 classes of 12 colour images of 16 px."""
    return write_store(tmp_path_factory.mktemp("stores") / "patterns", patterns(25, 12))


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """The images of `store`, as class folders."""
    return write_folders(tmp_path_factory.mktemp("folders") / "patterns", patterns(25, 12))


@pytest.fixture(scope="session")
def models(store, tmp_path_factory):
    """A method's name -> the folder of a small 3-way model."""

    @cache
    def trained(method):
        tiny_job(store, method).execute(folder := tmp_path_factory.mktemp("model"), Group())
        return folder / "model"

    return trained


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("METASHOT_TEST_DATA"):
        pytest.skip("METASHOT_TEST_DATA names no folder of real data")
    return Path(os.environ["METASHOT_TEST_DATA"])


@pytest.fixture(scope="session")
def eurosat(real_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("eurosat")
    with tarfile.open(real_data / "eurosat.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    return folder
