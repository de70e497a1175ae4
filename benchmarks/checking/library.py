"""Whether `check`, `debug` and a sweep agree, and how long the first two keep their user waiting.

    python -m benchmarks.checking.library ROWS FOLDER [--cases 500] [--device cpu] [--parts agreement latency]

FOLDER is for scratch files. It exits 1 if the three disagree on any input or verdict.
"""

import argparse
import hashlib
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from statistics import median

import torch
from torch.utils._pytree import tree_leaves

import orchestrator
from benchmarks.sweeps import corpus_cases, sample, sweep, write_suite
from orchestrator import notation
from orchestrator.backends.loading.source_bundle import collect_sources
from orchestrator.config import Config, MeasureConfig
from orchestrator.debugging.session import DebugSession
from orchestrator.operators.aten import find_operator
from orchestrator.operators.migration import current_name

_MAX_CPU_ELEMENTS = 2**15


class Recording:
    """Eager, which logs a hash of every call's inputs, and is wrong in one element for about a tenth of them."""

    def __init__(self, log):
        self.log = Path(log)

    def kernel(self, op):
        def recorded(*args, **kwargs):
            tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
            values = [(t.stride(), t.flatten().clone().view(torch.uint8).cpu().numpy().tobytes()) for t in tensors]
            digest = hashlib.sha256(repr((str(op), values)).encode()).hexdigest()
            with self.log.open("a") as file:
                print(digest, file=file)
            result = op(*args, **kwargs)
            first = tree_leaves(result)[0]
            if digest < "19" and isinstance(first, torch.Tensor) and not first.is_sparse and first.numel():
                first[(0,) * first.dim()] = 77
            return result

        return recorded

    def digest(self):
        return "recording"


def agreement(rows, folder, count, device):
    def small(case):
        specs = notation.tensors_in(notation.parse(case.args))
        return all(max(spec.span, spec.numel) <= _MAX_CPU_ELEMENTS for spec in specs)

    shuffled = sample(corpus_cases(rows), 10**9)
    cases = [case for case in shuffled if device == "cuda" or small(case)][:count]
    logs = {route: folder / f"{route}.log" for route in ("sweep", "debug", "check")}
    for log in logs.values():
        log.write_text("")
    target = "benchmarks.checking.library.Recording"
    pool = ["cluster=cpu", "cluster.cpu_workers=1"] if device == "cpu" else ["cluster.gpus=1"]
    overrides = f"backend._target_={target}", f"+backend.log='{logs['sweep']}'", "measure=check", "seed=5", *pool
    swept = sweep(folder / "lake", write_suite(folder / "rows.csv", cases), *overrides)
    verdicts = {
        "sweep": {row["case_id"]: (row["status"], row["reason"]) for row in swept.rows},
        "debug": {},
        "check": {},
    }
    code = collect_sources({"_target_": target, "log": str(logs["debug"])}, [])
    for case in cases:
        session = DebugSession(case, Config(measure=MeasureConfig(timing=False), seed=5), code, device)
        verdict = session.run(finish=lambda _: 1).verdict
        verdicts["debug"][case.id] = verdict.status, verdict.reason
        kernel = Recording(logs["check"]).kernel(find_operator(current_name(case.op)).overload)
        result = orchestrator.check(kernel, case.op, case.args, seed=5, device=device)
        verdicts["check"][case.id] = result.status, result.reason
    inputs = {route: Counter(log.read_text().split()) for route, log in logs.items()}
    statuses = dict(Counter(status for status, _ in verdicts["sweep"].values()))
    print(f"{len(cases)} cases on {device}, {inputs['sweep'].total():,} calls of the candidate: {statuses}")
    disagreements = 0
    for route in ("debug", "check"):
        other_inputs = ((inputs[route] - inputs["sweep"]) + (inputs["sweep"] - inputs[route])).total()
        others = [case for case in cases if verdicts[route][case.id] != verdicts["sweep"][case.id]]
        print(f"{route}: {other_inputs} calls had other inputs, and {len(others)} cases another status or reason")
        for case in others[:5]:
            print(f"  {case.op} {case.args[:100]}: {verdicts[route][case.id]} against {verdicts['sweep'][case.id]}")
        disagreements += other_inputs + len(others)
    return not disagreements


def latency(folder, device):
    def wall_s(*argv):
        started = time.perf_counter()
        subprocess.run([sys.executable, *argv], check=True, capture_output=True)
        return time.perf_counter() - started

    (folder / "one.csv").write_text('op,args\nrelu,"((T([64, 256], f16),), {})"\n')
    lake, pool = folder / "one", "cluster=cpu" if device == "cpu" else "cluster.gpus=1"
    (row,) = sweep(lake, folder / "one.csv", "backend=triton", pool).rows
    debug = "-m", "orchestrator", "debug", row["case_id"], f"lake.uri={lake}"
    pairs = [(wall_s("-c", "import torch, triton"), wall_s(*debug)) for _ in range(5)]
    imports, debugged = map(median, zip(*pairs, strict=True))
    print(f"debug: {debugged:.2f} s, which is {debugged - imports:.2f} s more than importing torch and Triton")
    x = torch.randn(64, 256, device=device)
    for name, reference in (("an operator", "relu"), ("a function", torch.relu)):
        times = []
        for _ in range(21):
            started = time.perf_counter()
            orchestrator.check(lambda x: x.clamp(min=0), reference, (x,)).raise_for_status()
            times.append((time.perf_counter() - started) * 1e3)
        print(f"check against {name}: {times[1]:.1f} ms the second time, and {median(times[1:]):.1f} ms at the median")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows")
    parser.add_argument("folder", type=lambda folder: Path(folder).absolute())
    parser.add_argument("--cases", type=int, default=500)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--parts", nargs="+", choices=["agreement", "latency"], default=["agreement", "latency"])
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    if "latency" in args.parts:
        latency(args.folder, args.device)
    if "agreement" in args.parts and not agreement(args.rows, args.folder, args.cases, args.device):
        sys.exit(1)


if __name__ == "__main__":
    main()
