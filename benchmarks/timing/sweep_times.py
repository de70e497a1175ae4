"""How fast a sweep is, and how exact its times are.

    python -m benchmarks.timing.sweep_times ROWS LAKE [--seed N] [--parts PART ...]

Needs one GPU to itself. Every part takes the start of one seeded order of the cases. `peer` needs BackendBench on the
path. The parts from `repeat` to `planted` compare with the run that `eager` has left in LAKE.
"""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from benchmarks.sweeps import corpus_cases, rows_of, sample, sweep, total, write_suite
from benchmarks.timing.backends import is_held_out, show_kinds
from harness import helpers
from orchestrator import notation
from orchestrator.lake.reader import Reader
from orchestrator.lake.store import Store

SLOWED_OP = "aten.native_batch_norm_backward.default"
BALLAST = """
import torch
held = torch.empty(torch.cuda.mem_get_info()[0] - 40 * 2**30, dtype=torch.int8, device="cuda")
print(flush=True)
input()
"""


def spread(errors):
    p50, p95, p99 = np.percentile(np.abs(errors), [50, 95, 99])
    return f"median {p50:.2%}, p95 {p95:.2%}, p99 {p99:.2%} of {len(errors):,} cases"


def report_corpus(swept):
    rows = swept.rows
    starts = [row["measured_at"].timestamp() for row in rows]
    measuring_s = max(start + (row["wall_s"] or 0) for start, row in zip(starts, rows, strict=True)) - min(starts)
    print(f"{dict(Counter(row['status'] for row in rows))} on {rows[0]['gpu_name']}, exit {swept.exit_code}")
    each_ms = [seconds * 1e3 / len(rows) for seconds in (swept.wall_s, measuring_s)]
    print("  {:.0f} s: {:.1f} ms a case, and {:.1f} after start-up".format(swept.wall_s, *each_ms))
    first_calls = (total(rows, f"{side}_first_call_us") / 1e3 / len(rows) for side in ("reference", "candidate"))
    print("  first calls, ms a case: {:.1f} for eager, {:.1f} for the candidate".format(*first_calls))
    print(f"  stopped by {dict(Counter(row['stop_reason'] for row in rows))}")
    print(f"  flags {dict(Counter(flag for row in rows for flag in row['flags']))}")
    if rows[0]["backend"] == "eager":
        timed = [row for row in rows if row["speedup"]]
        print(f"  error of the speedup: {spread([row['speedup'] - 1 for row in timed])}")
        holds = np.mean([row["speedup_low"] <= 1 <= row["speedup_high"] for row in timed])
        print(f"  the interval holds 1.0 in {holds:.1%}")
        print(f"  error of call_speedup: {spread([row['call_speedup'] - 1 for row in timed])}")


def report_change(before, rows):
    known = {row["case_id"]: row for row in before if row["speedup"]}
    for column in ("reference_us", "reference_call_us"):
        changes = [row[column] / known[row["case_id"]][column] - 1 for row in rows if row["case_id"] in known]
        print(f"  {column} against the first run: {spread(changes)}")


def backendbench_s(cases):
    """The time of its `eval_one_op` for each case. Making the inputs is left out, which favours it."""
    import torch
    from BackendBench.eval import eval_one_op

    from orchestrator.engine.inputs.operands import Operands
    from orchestrator.engine.inputs.prepare import prepare
    from orchestrator.engine.inputs.rounds import first_round

    device, spent, errors = torch.device("cuda", 0), [], []
    for case in cases:
        if (prepared := prepare(case, device)).reshapes_inputs:
            continue
        operands = Operands.allocate(prepared, device)
        operands.fill(first_round(0, case.id))
        call = operands.bind()
        tests = [SimpleNamespace(args=call.args, kwargs=call.kwargs)]
        torch.cuda.synchronize()
        started = time.perf_counter()
        (result,) = eval_one_op(call.op, call.op, tests, tests)[3]
        if result.successfully_ran:  # It rejects some of eager's own results, and does not time those.
            spent.append(time.perf_counter() - started)
            errors.append(result.speedup - 1)
    return spent[1:], errors  # The first case loads its libraries.


class Parts:
    def __init__(self, cases, lake):
        self._cases, self._lake = cases, lake

    def _sweep(self, cases, *overrides):
        return sweep(self._lake, write_suite(f"{self._lake}/sample.csv", cases), *overrides)

    def _first_run(self):
        return rows_of(self._lake, min(Reader(Store(self._lake)).runs))

    def eager(self):
        report_corpus(self._sweep(self._cases[:1500], "backend=eager"))

    def peer(self):
        with multiprocessing.get_context("spawn").Pool(1) as pool:  # It leaves the GPU again.
            spent, errors = pool.apply(backendbench_s, [self._cases[:50]])
        print(f"  BackendBench: {np.mean(spent) * 1e3:.0f} ms a case; error of the speedup: {spread(errors)}")

    def repeat(self):
        run_id, before = self._first_run()
        again = self._sweep(self._cases[:300], "backend=eager", f"baseline={run_id}")
        print(f"  exit {again.exit_code}")
        report_change(before, rows_of(self._lake, again.run_id)[1])

    def alone(self):
        """One engine process in place of several."""
        swept = self._sweep(self._cases[:300], "backend=eager", "cluster.engines=1")
        report_corpus(swept)
        report_change(self._first_run()[1], swept.rows)

    def planted(self):
        run_id, _ = self._first_run()
        cases = [case for at, case in enumerate(self._cases[:1500]) if at < 60 or case.op == SLOWED_OP][:80]
        plant = f"+backend.lake='{self._lake}'", f"+backend.run={run_id}", "+backend.share=0.05"
        backend = "backend._target_=benchmarks.timing.planted.Slowed", *plant, f"+backend.ops={SLOWED_OP}"
        print(f"  5% in {SLOWED_OP}: exit {self._sweep(cases, *backend, f'baseline={run_id}').exit_code}")

    def latency(self):
        """A sweep of one case, and then of one case for each of five variants."""
        cases = [next(case for case in self._cases if case.op == "aten.relu.default")]
        print(f"  one case: {self._sweep(cases, 'backend=eager').wall_s:.1f} s")
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "relu").mkdir()
            for number in range(5):
                source = "def relu_kernel_impl(x):\n    return x.clamp(min=0)\n"
                Path(folder, f"relu/relu_implementation_v{number}.py").write_text(source)
            self._sweep(cases, "backend=directory", f"backend.path={folder}", "backend.variant=all")
        ends = [run.finish["occurred_at"].timestamp() for run in Reader(Store(self._lake)).runs.values()]
        print(f"  each next candidate: {np.diff(sorted(ends)[-5:]).round(2).tolist()} s")

    def small_gpu(self, count=4000, largest=4000):
        """Another process holds all but 40 GiB. With `largest`, only that many of the cases are run."""
        cases = sorted(self._cases[:count], key=_input_bytes)[-largest:]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", BALLAST], **pipes) as holder:
            holder.stdout.readline()
            swept = self._sweep(cases, "backend=eager", "cluster.share_gpus=true")
            holder.communicate(b"\n")
        report_corpus(swept)

    def triton(self):
        """On models that no launch rule was fitted to, with Triton's cache and CUDA's both empty."""
        with tempfile.TemporaryDirectory() as cache:
            os.environ.update(TRITON_CACHE_DIR=f"{cache}/triton", CUDA_CACHE_PATH=f"{cache}/cuda")
            swept = self._sweep([case for case in self._cases if is_held_out(case.models)][:3000], "backend=triton")
        report_corpus(swept)
        show_kinds(swept.rows, {case.id: case.models for case in self._cases})

    def decoding(self):
        """A few rows times the weights of Llama 2 7B, Qwen2.5 7B and Gemma 2 9B, which no tile was fitted to."""
        weights = (11008, 4096), (4096, 11008), (12288, 4096), (3584, 3584), (18944, 3584), (3584, 14336), (4608, 3584)
        shapes = [(m, n, k) for m in (1, 8, 16, 32, 64) for n, k in weights]
        cases = [helpers.case("mm", f"T([{m}, {k}], bf16), T([{k}, {n}], bf16, stride=(1, {k}))") for m, n, k in shapes]
        speedups = [row["speedup"] for row in self._sweep(cases, "backend=triton").rows]
        print(f"  {statistics.geometric_mean(speedups):.2f}x cuBLAS, from {min(speedups):.2f}x to {max(speedups):.2f}x")


def _input_bytes(case):
    specs = []
    notation.mapped(notation.parse(case.args), notation.TensorSpec, specs.append)
    return sum(spec.span * spec.itemsize for spec in specs)


def main():
    names = [name for name in vars(Parts) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows")
    parser.add_argument("lake")
    parser.add_argument("--parts", nargs="+", choices=names, default=names)
    parser.add_argument("--seed", type=int, default=7)
    parser.add_argument("--largest", type=int, default=4000, help="how many cases `small_gpu` runs")
    args = parser.parse_args()
    cases = corpus_cases(args.rows)
    parts = Parts(sample(cases, len(cases), args.seed), args.lake)
    parts.small_gpu = partial(parts.small_gpu, largest=args.largest)
    for name in args.parts:
        print(f"{name}:", flush=True)
        getattr(parts, name)()


if __name__ == "__main__":
    main()
