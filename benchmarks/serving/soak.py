"""Sends `serve` distinct submissions on CPU, watches its memory, kills it, and looks for every result that it gave.

    python -m benchmarks.serving.soak [REQUESTS] [OVERRIDE ...]

A fifth are right, a fifth wrong, and the rest do not import. Half of them go through KernelGYM's route.
"""

import contextlib
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import requests

from harness.helpers import ONE_CPU
from harness.service import COPY, PROBLEM, WRONG, Service

CLIENTS, KILLED_AMONG = 8, 60
KINDS = (COPY, WRONG, "def broken(:", "", "import no_such_module")


def send(service, number):
    """Returns the result's key, or None if the service has gone."""
    solution = f"{KINDS[number % len(KINDS)]}\n# {number}"
    with contextlib.suppress(requests.RequestException):
        if number % 2:
            task = {"task_id": str(number), "reference_code": PROBLEM, "kernel_code": solution}
            reply = service.call("/evaluate", task).json()
            result = reply["metadata"] | {"passed": reply["correctness"]}
        else:
            result = service.judge(solution)
        assert result["passed"] == (number % len(KINDS) == 0), (number, result)
        return result["key"]


def usage(service):
    server = psutil.Process(service.process.pid)
    children, ray_mib = server.children(recursive=True), 0
    for child in children:
        with contextlib.suppress(psutil.Error):
            is_engine = any("fork_server" in word for word in child.cmdline())
            ray_mib += 0 if is_engine else child.memory_info().rss / 2**20
    own = f"server {server.memory_info().rss / 2**20:.0f} MiB, {server.num_fds()} files, {server.num_threads()} threads"
    return f"{own}; Ray and the worker {ray_mib:.0f} MiB; {len(children)} processes"


def main(count="5000", *overrides):
    count, keys = int(count), []
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(CLIENTS) as clients:
        os.environ["XDG_STATE_HOME"] = folder
        service, started = Service(folder, *ONE_CPU, "cluster.engines=3", *overrides, stderr=None), time.monotonic()
        try:
            for first in range(0, count, step := max(count // 10, 1)):
                keys += clients.map(lambda number: send(service, number), range(first, min(first + step, count)))
                print(f"{len(keys):6,} requests, {time.monotonic() - started:5.0f} s: {usage(service)}", flush=True)
            assert all(keys)
            last = [clients.submit(send, service, number) for number in range(count, count + KILLED_AMONG)]
            last[KILLED_AMONG // 2].result()
            service.process.kill()
            keys += filter(None, (future.result() for future in last))
            started = time.monotonic()
            service.start(stderr=None)
            files = sum(1 for _ in Path(folder).rglob("*.parquet"))
            print(f"Killed under load, and started again in {time.monotonic() - started:.0f} s on {files:,} parts.")
            found = sum(service.call(f"/submissions/{key}").status_code == 200 for key in keys)
            print(f"{found:,} of the {len(keys):,} results that it had given are there.")
        finally:
            service.process.terminate()
            service.process.wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
