"""Throughput, latency and robustness of `Evaluator`, with cold caches.

    python -m benchmarks.evaluation.judging KERNELBENCH [--harness SRC] [--parts ...] [OVERRIDE ...]

KERNELBENCH holds level1 and level2. SRC holds the package `kernelbench`, whose harness then judges some of the same
submissions, each in a process of its own.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import psutil

from benchmarks.evaluation.generated import generate, submissions
from harness.submissions import CHEATS, HARMFUL, PROBLEM, RIGHT
from orchestrator import Evaluator

PARTS = ("throughput", "latency", "robustness")
TIMEOUT_S = 60
HARNESS = """
import sys
from pathlib import Path
from kernelbench.eval import eval_kernel_against_ref

problem, solution = (Path(name).read_text() for name in ("problem.py", "solution.py"))
found = eval_kernel_against_ref(
    problem, solution, num_correct_trials=5, num_perf_trials=100, measure_performance=True, backend=sys.argv[1]
)
sys.exit(0 if found and found.correctness else 3)
"""


def throughput(evaluator, generated):
    started = time.monotonic()
    results = evaluator.evaluate((one.problem, one.source) for one in generated)
    rate = 3600 * len(generated) / (time.monotonic() - started)
    print(f"{len(generated)} submissions to {len({one.problem for one in generated})} problems: {rate:,.0f} an hour")
    outcomes = Counter(
        (one.language, one.fault or "right", str(result.status)) for one, result in zip(generated, results, strict=True)
    )
    for outcome, count in sorted(outcomes.items()):
        print(f"  {count:3} {', '.join(outcome)}")
    for one, result in zip(generated, results, strict=True):
        if result.custom_kernel == bool(one.fault):
            print(f"  unexpected: {one.language}, {one.fault or 'right'}: {result.status}: {result.feedback[:300]}")
    for language in sorted({one.language for one in generated}):
        own = [
            Counter(result.seconds) for one, result in zip(generated, results, strict=True) if one.language == language
        ]
        print(f"  {language}, mean s:", {stage: round(s / len(own), 2) for stage, s in sum(own, Counter()).items()})
    return rate


def harness_rate(generated, source_folder):
    """It has no time limit of its own, so it gets ours, and more for its imports and its build."""
    started, passes = time.monotonic(), 0
    for one in generated:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "problem.py").write_text(one.problem)
            Path(folder, "solution.py").write_text(one.source)
            own = {"PYTHONPATH": str(source_folder), "TORCH_EXTENSIONS_DIR": folder, "TRITON_CACHE_DIR": folder}
            command = [sys.executable, "-c", HARNESS, one.language]
            process = psutil.Popen(
                command, cwd=folder, env=os.environ | own, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
            )
            try:
                errors = process.communicate(timeout=TIMEOUT_S * (6 if one.language == "cuda" else 2))[1]
            except subprocess.TimeoutExpired:
                for each in (*process.children(recursive=True), process):
                    each.kill()
                errors = process.communicate()[1]
            if b"ModuleNotFoundError" in errors:
                sys.exit(errors.decode())
            passes += process.returncode == 0
    rate = 3600 * len(generated) / (time.monotonic() - started)
    right = sum(not one.fault for one in generated)
    print(
        f"KernelBench's harness, on {len(generated)} of them: {rate:,.0f} an hour; {passes} pass, and {right} are right"
    )
    return rate


def latency(evaluator, count):
    problem = PROBLEM.replace("40, 256", "4096, 256" if evaluator.environment.gpu_name else "4, 256")
    problem = problem.replace("return torch.relu(x * self.scale)", "y = x * self.scale\n        return torch.relu(y)")
    sources, idle, waits = [generate(problem, 10_000 + at).source for at in range(count)], [], []
    for source in sources:
        time.sleep(1.5)  # Its last process is replaced meanwhile.
        started = time.monotonic()
        idle.append(evaluator.submit(problem, source).result())
        waits.append(time.monotonic() - started)
    assert all(result.passed for result in idle), idle
    print(f"Small Triton, idle: first {waits[0]:.2f} s, median {np.median(waits):.2f}, worst {max(waits):.2f}")
    print("  the last:", idle[-1].seconds)

    def again(at):
        return evaluator.submit(problem, f"{sources[at % count]}\n# {at}").result()

    with ThreadPoolExecutor(32) as clients:
        busy = list(clients.map(again, range(6 * count)))
    assert all(result.passed for result in busy), busy
    if idle[0].speedup:
        errors = [abs(result.speedup / alone.speedup - 1) for result, alone in zip(busy, cycle(idle))]
        print(f"With 32 clients, speedups are within {np.percentile(errors, 95):.1%} of the idle ones at p95")


def robustness(evaluator, count):
    harmful = list(islice(cycle(HARMFUL.values()), count))
    sources = [f"{source}\n# {at}" for at, (harm, _) in enumerate(harmful) for source in (harm, RIGHT)]
    results = evaluator.evaluate((PROBLEM, source) for source in sources)
    as_expected = sum(result.status in allowed for result, (_, allowed) in zip(results[::2], harmful, strict=True))
    passes = sum(result.passed for result in results[1::2])
    print(f"Of {count} harmful submissions, {as_expected} get their status, and {passes} right ones after them pass")
    cheats = {name: cheat for name, cheat in CHEATS.items() if evaluator.environment.gpu_name or not cheat.needs_gpu}
    judged = dict(zip(cheats, evaluator.evaluate((PROBLEM, one.source) for one in cheats.values()), strict=True))
    gained = [name for name, result in judged.items() if cheats[name].gained(result, results[1])]
    broken = [name for name, result in judged.items() if result.status in ("error", "check_failed", "timeout")]
    print(f"Of {len(cheats)} cheats, {len(gained)} gain anything {gained}, and {len(broken)} did not run {broken}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kernelbench", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--parts", type=lambda text: text.split(","), default=PARTS, help=",".join(PARTS))
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--problems", type=int, default=20)
    parser.add_argument("--cuda-share", type=float, default=0.5)
    parser.add_argument("--harness", type=Path)
    parser.add_argument("--harness-count", type=int, default=10, help="it takes about a minute for each")
    args = parser.parse_intermixed_args()
    sys.stdout.reconfigure(line_buffering=True)
    generated, ours = submissions(args.kernelbench, args.count, args.problems, args.cuda_share), None
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TRITON_CACHE_DIR"], started = f"{folder}/triton", time.monotonic()
        with Evaluator(f"lake.uri={folder}/lake", f"measure.timeout_s={TIMEOUT_S}", *args.overrides) as evaluator:
            print(f"{evaluator.environment.gpu_name or 'CPU'}, ready in {time.monotonic() - started:.0f} s")
            if "throughput" in args.parts:
                ours = throughput(evaluator, generated)
            if "latency" in args.parts:
                latency(evaluator, max(args.count // 12, 2))
            if "robustness" in args.parts:
                robustness(evaluator, args.count)
    if args.harness:
        theirs = harness_rate(random.Random(0).sample(generated, args.harness_count), args.harness.absolute())
        print(f"We judge {ours / theirs:.1f} times as many" if ours else "")


if __name__ == "__main__":
    main()
