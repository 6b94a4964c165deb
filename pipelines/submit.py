"""Send a run or a sweep to a Ray cluster through its Jobs API, and look after it there."""

import asyncio
import logging
import os
import secrets
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal
from unittest.mock import patch

from ..data_prep.errors import UserError
from .mlflow_store import without_secrets

if TYPE_CHECKING:
    from .recipe import Recipe

# A job's environment can be read by all who reach the dashboard, so no credential is in this list.
_FORWARDED = (
    *("METASHOT_HOME", "METASHOT_CACHE_GB", "MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME"),
    *("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_REGION", "AWS_DEFAULT_REGION"),
)
_SHARED_SCHEMES = {"METASHOT_HOME": "s3://", "MLFLOW_TRACKING_URI": "http"}
_RESULT_STARTS = ('{"accuracy":', '{"run_id":')  # Of a run, and of a sweep.


@dataclass(frozen=True)
class JobState:
    job_id: str
    name: str
    status: str
    """PENDING, RUNNING, SUCCEEDED, FAILED or STOPPED."""
    exit_status: int | None
    """None until it has ended."""
    message: str = ""
    result: str | None = None
    """The JSON that the run printed."""


class Jobs:
    """The jobs of the cluster whose dashboard is at `address`.

    Ray's own variables (RAY_AUTH_MODE, RAY_AUTH_TOKEN, RAY_AUTH_TOKEN_PATH) authenticate it.
    """

    def __init__(self, address: str) -> None:
        from ray.job_submission import JobSubmissionClient

        self.address = address.rstrip("/") if "://" in address else f"http://{address}"
        if not self.address.startswith("http") or without_secrets(self.address) != self.address:
            raise UserError("Give the dashboard's address without credentials: http://HOST:8265.")
        logging.getLogger("ray.dashboard").setLevel(logging.ERROR)
        for name in ("dashboard_sdk", "job.sdk"):
            logging.getLogger(f"ray.dashboard.modules.{name}").setLevel(logging.ERROR)
        logging.getLogger("ray._private.runtime_env.packaging").setLevel(logging.ERROR)
        # Ray lets its variables overrule the argument.
        with self._explained(), patch.dict(os.environ, RAY_API_SERVER_ADDRESS=self.address):
            self._client = JobSubmissionClient(self.address)

    def submit_run(self, recipe: str | Path = "demo", overrides: Any = ()) -> JobState:
        """Check the recipe here, send it with the code, and return without waiting."""
        from .recipe_files import load_recipe  # It imports torch, which following does not need.

        loaded = load_recipe(recipe, overrides)
        return self.submit("run", loaded.without_sweep())

    def submit(self, command: Literal["run", "sweep"], loaded: "Recipe") -> JobState:
        from .bundle import RECIPE, write_bundle

        job_id = f"metashot-{secrets.token_hex(4)}"
        # Ray's three seconds are too few for a stopped run to close its MLflow record.
        variables = _forwarded() | {"RAY_JOB_STOP_WAIT_TIME_S": "60"}
        with tempfile.TemporaryDirectory() as folder:
            write_bundle(loaded, Path(folder))
            with self._explained():
                self._client.submit_job(
                    entrypoint=f"exec python -m metashot.cli {command} {RECIPE} --json",
                    submission_id=job_id,
                    runtime_env={"working_dir": folder, "env_vars": variables},
                    metadata={"metashot_run": loaded.name},
                )
        return self.state(job_id)

    def states(self) -> list[JobState]:
        """metashot's jobs, oldest first, without their results."""
        with self._explained():
            jobs = sorted(self._client.list_jobs(), key=lambda job: job.start_time or 0)
        return [_state(job) for job in jobs if "metashot_run" in (job.metadata or {})]

    def state(self, job_id: str) -> JobState:
        """`job_id` may also be a run's name, which stands for its latest job."""
        found = [job for job in self.states() if job_id in (job.job_id, job.name)]
        if not found:
            raise UserError(f"There is no job '{job_id}'. `metashot submit status` lists them.")
        if found[-1].status != "SUCCEEDED":
            return found[-1]
        with self._explained():
            lines = self._client.get_job_logs(found[-1].job_id).splitlines()
        results = [line for line in lines if line.startswith(_RESULT_STARTS)]
        return replace(found[-1], result=results[-1] if results else None)

    def follow(self, job_id: str, show: Callable[[str], object] = print) -> JobState:
        """Pass the log's lines to `show`, from the first, until the job ends."""
        job_id = self.state(job_id).job_id

        async def tail() -> None:
            async for text in self._client.tail_job_logs(job_id):
                for line in text.splitlines():
                    if not line.startswith(_RESULT_STARTS):
                        show(line)

        with self._explained():
            asyncio.run(tail())
        return self._ended(job_id)

    def stop(self, job_id: str) -> JobState:
        """Interrupt the job and wait for it to end. Submitting its name again resumes it."""
        job_id = self.state(job_id).job_id
        with self._explained():
            self._client.stop_job(job_id)
        return self._ended(job_id)

    def _ended(self, job_id: str) -> JobState:
        while (state := self.state(job_id)).exit_status is None:
            time.sleep(0.5)
        return state

    @contextmanager
    def _explained(self) -> Iterator[None]:
        from aiohttp import ClientError
        from ray.exceptions import AuthenticationError

        try:
            yield
        except AuthenticationError as error:
            raise UserError(
                f"{self.address} needs Ray's token. Set RAY_AUTH_MODE=token, and put the cluster's "
                "token in RAY_AUTH_TOKEN or ~/.ray/auth_token."
            ) from error
        except (OSError, RuntimeError, ClientError, ValueError) as error:
            raise UserError(
                f"No Ray dashboard answers at {self.address} ({type(error).__name__}). Check the "
                "address and any SSH tunnel. A job that was submitted goes on."
            ) from error


def _state(job: Any) -> JobState:
    status = job.status.value
    # A job that never started has no code, and one that a signal ended has a negative one.
    failure = job.driver_exit_code if (job.driver_exit_code or 0) > 0 else 1
    exit_status = {"SUCCEEDED": 0, "STOPPED": 130, "FAILED": failure}.get(status)
    message = (job.message or "").partition(", last available logs")[0]
    return JobState(job.submission_id, job.metadata["metashot_run"], status, exit_status, message)


def _forwarded() -> dict[str, str]:
    """The settings of this machine that mean the same on the cluster. Its paths do not."""
    variables = {
        name: value
        for name in _FORWARDED
        if (value := os.environ.get(name)) and value.startswith(_SHARED_SCHEMES.get(name, ""))
    }
    for name, value in variables.items():
        if "://" in value and without_secrets(value) != value:
            raise UserError(
                f"{name} holds a password or a query, which the job's metadata would show. "
                "Take that out, and set credentials in the cluster's own environment."
            )
    return variables
