"""Takes the figures of docs/results.md, and keeps what each part prints in FOLDER/PART.txt.

    python -m benchmarks.figures gpu ROWS FOLDER [PART ...] [--kernelbench CHECKOUT]
    python -m benchmarks.figures cpu ROWS FOLDER [PART ...]

A part that has succeeded in FOLDER is not run again. It exits 1 if a part fails, or is stopped at its limit of time.
"""

import argparse
import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.sweeps import suite_path
from harness.helpers import ROOT
from orchestrator.platform import gpus

# Each part is a list of benchmarks with their arguments. `{work}` is a new folder for each.
PARTS = {
    "gpu": {
        "sweep": ["timing.sweep_times {rows} {work} --parts eager repeat alone planted latency peer"],
        "kernels": ["timing.sweep_times {rows} {work} --parts triton decoding"],
        "honest": ["checking.honest_kernels"],
        "evaluator": ["evaluation.judging {kernelbench}/KernelBench --parts throughput,latency"],
        "tune": ["tuning.matmul --folder {work}"],
        "models": ["models.training_steps {work} resnet50_128 mobilenet_v2 gpt2 llama"],
    },
    "cpu": {
        "check": ["checking.reported_bugs", "checking.mutation {rows} --cases 1"],
        "faults": [
            "cluster.simulated_chaos --ranks --rounds 1000",
            "cluster.chaos --light --jobs 3",
            "cluster.chaos --ranks --rounds 10",
        ],
        "scaling": ["cluster.scaling --parts real driver --rows {rows}"],
        "commands": ["commands {work} --repeats 1"],
    },
}
LIMIT_S = {"gpu": 600, "cpu": 3600}  # For each benchmark.


def run(arguments, log, limit_s):
    """Whether the benchmark succeeded. One that is stopped takes its sweeps with it."""
    print(f"$ python -m benchmarks.{shlex.join(arguments)}", file=log, flush=True)
    command, started = [sys.executable, "-um", f"benchmarks.{arguments[0]}", *arguments[1:]], time.monotonic()
    with subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log, start_new_session=True) as process:
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(limit_s)
        finally:
            if was_stopped := process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)
    ending = "stopped" if was_stopped else f"exit {process.returncode}"
    print(f"{ending} after {time.monotonic() - started:.0f} s\n", file=log, flush=True)
    return not (was_stopped or process.returncode)


def take(part, machine, folder, names):
    """Whether all of the part's benchmarks succeeded. If not, their output stays in PART.unfinished.txt."""
    unfinished, work, results = folder / f"{part}.unfinished.txt", folder / part, []
    shutil.rmtree(work, ignore_errors=True)
    with unfinished.open("w") as log:
        models = {gpu.model.name for gpu in gpus.visible_gpus()}
        print(f"{', '.join(models) or 'No GPU'}, {len(os.sched_getaffinity(0))} cores\n", file=log)
        for at, line in enumerate(PARTS[machine][part]):
            (work / str(at)).mkdir(parents=True)
            arguments = [word.format(work=work / str(at), **names) for word in line.split()]
            results.append(run(arguments, log, LIMIT_S[machine]))
    print(unfinished.read_text(), flush=True)
    if all(results):
        unfinished.rename(folder / f"{part}.txt")
    return all(results)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("machine", choices=PARTS)
    parser.add_argument("rows", help="a suite file, or `backendbench`")
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", help="; ".join(f"{at}: {' '.join(one)}" for at, one in PARTS.items()))
    parser.add_argument("--kernelbench", type=Path, help="a checkout of KernelBench, for `evaluator`")
    args = parser.parse_intermixed_args()
    if unknown := set(args.parts) - set(PARTS[args.machine]):
        parser.error(f"{args.machine} has no part {min(unknown)}")
    parts = [one for one in args.parts or PARTS[args.machine] if not (args.folder / f"{one}.txt").exists()]
    if "evaluator" in parts and not args.kernelbench:
        parser.error("the part evaluator needs --kernelbench")
    if args.machine == "gpu" and not gpus.visible_gpus():
        parser.error("this machine has no GPU")
    args.folder.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the running benchmark is stopped too.
    names = {"rows": Path(suite_path(args.rows)).resolve(), "kernelbench": (args.kernelbench or Path()).resolve()}
    failed = [part for part in parts if not take(part, args.machine, args.folder.resolve(), names)]
    return f"These parts did not succeed: {' '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
