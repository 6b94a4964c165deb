"""Serve MLflow's web interface for the recorded runs."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from urllib.request import ProxyHandler, build_opener

from ..data_prep.errors import UserError
from .mlflow_store import connect, tracking_uri, without_secrets

_HOST = "127.0.0.1"


def serve_ui(port: int = 5000, ready: Callable[[str], object] = print) -> None:
    """Serve on the loopback address until interrupted. `ready` gets the runs' address.

    If MLFLOW_TRACKING_URI is a server, that has its own interface, and nothing is started.
    """
    page = f"/#/experiments/{connect()[1]}/runs"
    if tracking_uri().startswith(("http://", "https://")):
        ready(without_secrets(tracking_uri()).rstrip("/") + page)
        return
    try:
        socket.create_server((_HOST, port)).close()
    except OSError as error:
        raise UserError(f"Cannot serve on port {port} ({error.strerror}). Try --port.") from error

    command = [sys.executable, "-m", "mlflow", "server", "--host", _HOST, "--port", str(port)]
    options = ["--workers", "1", "--no-serve-artifacts", "--uvicorn-opts=--log-level warning"]
    environment = os.environ | {
        # Not an argument, where other users could read a database's password.
        "MLFLOW_BACKEND_STORE_URI": tracking_uri(),
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    server = subprocess.Popen(command + options, env=environment, stdout=subprocess.DEVNULL)
    try:
        while server.poll() is None and not _answers(f"http://{_HOST}:{port}/health"):
            time.sleep(0.2)
        if server.poll() is None:
            ready(f"http://{_HOST}:{port}{page}")
        if server.wait():
            raise UserError("MLflow's server stopped with an error. Its message is above.")
    finally:
        server.terminate()
        server.wait()


def _answers(url: str) -> bool:
    try:
        build_opener(ProxyHandler({})).open(url, timeout=1).close()
    except OSError:
        return False
    return True
