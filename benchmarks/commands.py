"""Prints how long each command and public function takes on a small and a large input, without a GPU.

    python -m benchmarks.commands FOLDER [--only REGEX] [--repeats 3]

The inputs are generated in FOLDER, and kept for the next time. A cell has the least wall time and the least CPU time of
the repeats. A command's times include Python's start, and its CPU time leaves out Ray's workers. A function is called
in this process, so only its first repeat pays for imports.
"""

import argparse
import compileall
import contextlib
import os
import re
import runpy
import shlex
import shutil
import sys
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import orchestrator
from benchmarks.lake import large_lake
from harness import helpers, service
from harness.repositories import commit, git


class Size(NamedTuple):
    runs: int  # in the lake
    cases: int  # in each of them, and in the suite of `plan`
    swept: int = 0  # cases of a sweep. With 0, only the lake's commands run.
    tries: int = 0  # solutions to evaluate, and settings to tune
    rows: int = 0  # of a tensor of 1,024 columns, and steps of a captured model


SIZES = {"small": Size(10, 380, 1, 1, 16), "large": Size(100, 18_208, 100, 16, 4096), "long": Size(3000, 380)}
ON_A_LAKE = ["runs", "report", "report --html page.html", "report previous latest", "compare previous latest"]
ON_A_LAKE += ["compare accepted latest", "history", "history --cases", "query 'SELECT avg(speedup) FROM results'"]
ON_A_LAKE += ["lake prune --older-than 1d", "accept latest --reason meant", "lake compact"]
WITHOUT_INPUT = ["--help", "report --help", "tune --help", "doctor"]
CPU = " ".join(helpers.ONE_CPU)
SWEEP = f"backend=directory backend.path=kernels suite=file suite.path=rows.csv {CPU}"


def generate(size):
    large_lake.generate(Path(), size.runs, 1, size.cases)
    helpers.suite(".", helpers.vectors("neg", range(size.cases)))
    Path("rows.csv").rename("planned.csv")
    helpers.suite(".", helpers.vectors("neg", range(100, 100 + size.swept)))
    files = {f"solutions/1_Double_v{at}.py": f"{service.SOLUTION}# {at}" for at in range(size.tries)}
    files["problems/1_Double.py"] = service.PROBLEM
    files["model.py"] = f"import torch\nfor step in range({size.rows}):\n    torch.ones(step).relu().sum()\n"
    files["kernels/neg/neg_implementation_v1.py"] = ""
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    git("kernels", "init")
    for body in ("-x", "x", "x.neg()"):  # `bisect` finds the second.
        Path(name).write_text(f"def neg_kernel_impl(x, *, block=0):\n    return {body}\n")
        commit("kernels")


def command(line):
    done = helpers.run(".", *shlex.split(line))
    assert done.returncode == 0, done.stdout + done.stderr


def jobs(size):
    """By name, what to time. Each job finds a fresh copy of the lake in `copy`."""
    lines = {line.partition(" '")[0]: f"{line} lake.uri=copy" for line in ON_A_LAKE}
    lake = orchestrator.Lake("copy")
    functions = {f"Lake.{name}": getattr(lake, name) for name in ("runs", "measurements", "compare")}
    functions["Lake.query"] = partial(lake.query, "SELECT avg(speedup) FROM results")
    if size.swept:
        space = f"operators.top=1 tune.space.block={list(range(size.tries))}".replace(", ", ",")
        lines["plan"] = "plan suite=file suite.path=planned.csv"
        lines["capture"] = "capture --out calls.csv model.py"
        lines["a sweep"] = SWEEP
        lines["evaluate"] = f"evaluate problems solutions {CPU} lake.uri=copy"
        lines["tune"] = f"tune --out tuned.py {SWEEP} {space} lake.uri=copy"
        lines["bisect"] = f"bisect HEAD~2 HEAD~1 {SWEEP} lake.uri=copy"
        args = f"T([{size.rows}, 1024], f32)"
        functions["check()"] = lambda: orchestrator.check(lambda x: -x, "neg", args).raise_for_status()
        functions["benchmark()"] = lambda: orchestrator.benchmark({"v1": lambda x: -x}, "neg", args)
        functions["capture()"] = lambda: run_model(orchestrator.capture("calls.csv"))
        functions["apply()"] = lambda: run_model(orchestrator.apply(kernels="kernels"))  # of the sweep above
        functions["Evaluator"] = partial(evaluate, size.tries)
    if size.swept == 1:
        lines["debug"] = f"debug {helpers.case('neg', 'T([100], f32)').id} {SWEEP}"
        lines |= {line: line for line in WITHOUT_INPUT}
    return {name: partial(command, line) for name, line in lines.items()} | functions


def run_model(context):
    with context:
        runpy.run_path("model.py")


def evaluate(count):
    with orchestrator.Evaluator(*helpers.ONE_CPU, "lake.uri=copy") as evaluator:
        results = evaluator.evaluate([(service.PROBLEM, f"{service.SOLUTION}# {at}") for at in range(count)])
    assert all(result.passed for result in results)


def timed(job):
    shutil.rmtree("copy", ignore_errors=True)
    shutil.copytree("lake", "copy", copy_function=os.link)  # A lake's files are never changed in place.
    wall, cpu = time.monotonic(), sum(os.times()[:4])
    job()
    return time.monotonic() - wall, sum(os.times()[:4]) - cpu


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="", metavar="REGEX", help="time only the rows whose names match")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    compileall.compile_dir(helpers.ROOT / "orchestrator", quiet=1)  # as pip does
    table = {}
    for label, size in SIZES.items():
        print(f"{label}: {size}", flush=True)
        (args.folder / label).mkdir(parents=True, exist_ok=True)
        with contextlib.chdir(args.folder / label):
            if not Path("kernels").exists():
                generate(size)
            for name, job in jobs(size).items():
                if re.search(args.only, name):
                    wall, cpu = map(min, zip(*(timed(job) for _ in range(args.repeats)), strict=True))
                    table.setdefault(name, {})[label] = f"{wall:.2f} ({cpu:.2f})"
                    print(f"{label}, {name}: {table[name][label]}", file=sys.stderr)
    print(f"\n| Seconds: wall (CPU) | {' | '.join(SIZES)} |\n|---{'|---' * len(SIZES)}|")
    for name, cells in table.items():
        print(f"| {name} | {' | '.join(cells.get(label, '') for label in SIZES)} |")


if __name__ == "__main__":
    main()
