"""Run metashot's command and the peers' programs, and take their rates, times and memory."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

CORES = len(os.sched_getaffinity(0))
os.environ.setdefault("MLFLOW_EXPERIMENT_NAME", "benchmarks")


def metashot(*arguments, **settings):
    """The command's JSON, with its `wall_seconds`. Keys have `__` for their dots."""
    line = [Path(sys.executable).with_name("metashot"), *map(str, arguments), "--json"]
    line += [f"{key.replace('__', '.')}={value}" for key, value in settings.items()]
    began = time.perf_counter()
    done = subprocess.run(line, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout) | {"wall_seconds": time.perf_counter() - began}


def metrics_of(result):
    from metashot.pipelines.mlflow_store import connect

    return connect()[0].get_run(result["run_id"]).data.metrics


def peer(library, work, processes=1, **arguments):
    """What `work` in peer_LIBRARY.py returns. Several processes have a thread each; rates add."""
    program = Path(__file__).with_name(f"peer_{library}.py")
    line = [sys.executable, program, work, json.dumps(arguments, default=str)]
    environment = os.environ | ({"OMP_NUM_THREADS": "1"} if processes > 1 else {})
    began, pipes = time.perf_counter(), {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    started = [subprocess.Popen(line, env=environment, **pipes) for _ in range(processes)]
    outputs = [process.communicate() for process in started]
    for process, (_, errors) in zip(started, outputs, strict=True):
        if process.returncode:
            sys.exit(errors.decode())
    found = [json.loads(output.splitlines()[-1]) for output, _ in outputs]
    rate = {"rate": sum(each["rate"] for each in found)} if "rate" in found[0] else {}
    return found[0] | rate | {"wall_seconds": time.perf_counter() - began}


def serve(functions):
    """The main of a peer's program."""
    found = functions[sys.argv[1]](**json.loads(sys.argv[2]))
    print(json.dumps({"peak_mib": peak_mib()} | found))


def peak_mib():
    """Of this process. `getrusage` would count what its parent had at the fork."""
    status = Path("/proc/self/status")
    return int(status.read_text().partition("VmHWM:")[2].split()[0]) / 1024


def calls_a_second(work, seconds, wait=lambda: None):
    work()  # The first call fills caches.
    wait()
    began, calls = time.perf_counter(), 0
    while time.perf_counter() - began < seconds:
        work()
        calls += 1
    wait()
    return calls / (time.perf_counter() - began)
