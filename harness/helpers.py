"""Ways to drive the product as its users do."""

import csv
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

from harness import warm
from orchestrator import notation
from orchestrator.operators.families import family
from orchestrator.records import Case

ROOT = Path(__file__).resolve().parents[1]
# Small rows, written for the tests, of each operator that the corpus has.
EVERY_OPERATOR = str(ROOT / "harness/every_operator.csv")
ONE_CPU = ("cluster=cpu", "cluster.cpu_workers=1")


def start(folder, *argv, env=None, light=False, cold=False, **options):
    """The command line, in a process of its own. With `light`, its workers are those of light_workers.py.

    In tests, it and its workers are forks with the large libraries imported (see warm/), unless `cold`.
    """
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    arguments = ["-m", "harness.light_workers" if light else "orchestrator", *map(str, argv)]
    return (subprocess.Popen if cold else warm.Started)(
        [sys.executable, *arguments] if cold else arguments,
        cwd=folder,
        env=os.environ | {"PYTHONPATH": path} | (env or {}),
        text=True,
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options,
    )


def finish(process, timeout=400):
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert "Traceback" not in stderr, stderr
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run(folder, *argv, **options):
    return finish(start(folder, *argv, **options))


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out waiting"
        time.sleep(0.25)
    return found


def rows(folder, table="measurements"):
    import pyarrow.dataset as ds

    path = Path(folder, "results", table)
    return ds.dataset(path, partitioning="hive").to_table().to_pylist() if path.is_dir() else []


def case(op, args):
    op = op if op.count(".") == 2 else f"aten.{op}" if "." in op else f"aten.{op}.default"
    args = args if args.startswith("((") else f"(({args},), {{}})"
    return Case(notation.case_id(op, notation.parse(args)), op, args, family(op))


def vectors(op, sizes, dtype="f32"):
    return [case(op, f"T([{size}], {dtype})") for size in sizes]


def suite(folder, cases):
    """Writes a suite, and returns the overrides that select it."""
    with Path(folder, "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("operator name", "args"), *((found.op, found.args) for found in cases)])
    return "suite=file", "suite.path=rows.csv"


def kernels(folder, preamble="", root="kernels", **bodies):
    """Writes a kernel folder from the bodies of functions of `x`, and returns the overrides that select it."""
    for name, body in bodies.items():
        name = name if "__" in name else f"{name}__default"
        file = Path(folder, root, name, f"{name}_implementation_v1.py")
        file.parent.mkdir(parents=True, exist_ok=True)
        head = "import ctypes, os, signal, subprocess, sys, time\nimport torch\n" + textwrap.dedent(preamble)
        file.write_text(
            f"{head}\ndef {name}_kernel_impl(x, *args):\n{textwrap.indent(textwrap.dedent(body), '    ')}\n"
        )
    return "backend=directory", f"backend.path={root}"


class Only:
    """A backend with one kernel, for whatever it is asked."""

    def __init__(self, kernel=None):
        self.given = kernel

    def kernel(self, op):
        return self.given or op

    def digest(self):
        return "test"


def measure(op, args, kernel=None, device="cpu", seed=0, queued=None, **settings):
    """One case in this process: against `kernel`, or eager against itself. On a GPU it is `queued`, as in a sweep."""
    from orchestrator.config import MeasureConfig
    from orchestrator.engine.runner import CaseRunner

    config = MeasureConfig(**{"timing": False} | settings)
    runner = CaseRunner(lambda: Only(kernel), device, config, seed)
    runner.queue_calls(device == "cuda" if queued is None else queued)
    return runner.measure(case(op, args))
