"""Throughput, latency and robustness of `Evaluator`, with cold caches, and the throughput of two peers.

    python -m benchmarks.evaluation.judging KERNELBENCH [--peers PACKAGES] [--parts ...] [OVERRIDE ...]

KERNELBENCH holds level1 and level2. The parts `harness` and `kcoral` give the same submissions to KernelBench's
harness, with a process for each and under KCoral. PACKAGES is on their path alone. It holds `kernelbench`, `kcoral`,
those of their dependencies that are not installed, and bin/bwrap if that is not.
"""

import argparse
import os
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from benchmarks.evaluation import peers
from benchmarks.evaluation.generated import generate, submissions
from harness.submissions import CHEATS, HARMFUL, PROBLEM, RIGHT
from orchestrator import Evaluator

PARTS = ("throughput", "latency", "robustness")
PEERS = {"harness": peers.harness, "kcoral": peers.kcoral}
TIMEOUT_S = 60


def throughput(evaluator, generated):
    started = time.monotonic()
    futures = {evaluator.submit(one.problem, one.source): at for at, one in enumerate(generated)}
    for done, future in enumerate(as_completed(futures), 1):
        one, result = generated[futures[future]], future.result()
        line = f"#{futures[future]} {one.language}, {one.fault or 'right'}: {result.status} {result.seconds}"
        print(f"{done} after {time.monotonic() - started:.0f} s. {line} {result.feedback[:200]!r}", file=sys.stderr)
    results = [future.result() for future in futures]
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


def own_parts(args, generated, rates):
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TRITON_CACHE_DIR"], started = f"{folder}/triton", time.monotonic()
        with Evaluator(f"lake.uri={folder}/lake", f"measure.timeout_s={TIMEOUT_S}", *args.overrides) as evaluator:
            print(f"{evaluator.environment.gpu_name or 'CPU'}, ready in {time.monotonic() - started:.0f} s")
            if "throughput" in args.parts:
                rates["ours"] = throughput(evaluator, generated)
            if "latency" in args.parts:
                latency(evaluator, max(args.count // 12, 2))
            if "robustness" in args.parts:
                robustness(evaluator, args.count)


def peer_part(name, args, generated, rates):
    rate = PEERS[name](generated, args.peers.resolve(), getattr(args, f"{name}_seconds"), TIMEOUT_S)
    if "ours" in rates:
        print(f"  We judge at least {rates['ours'] / rate:.1f} times as many")


def succeeds(part, *arguments):
    try:
        part(*arguments)
    except Exception:
        traceback.print_exc()
        return False
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kernelbench", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--parts", type=lambda text: text.split(","), help=",".join([*PARTS, *PEERS]))
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--problems", type=int, default=20)
    parser.add_argument("--cuda-share", type=float, default=0.5)
    parser.add_argument("--peers", type=Path, metavar="PACKAGES")
    parser.add_argument("--harness-seconds", type=float, default=55)
    parser.add_argument("--kcoral-seconds", type=float, default=100, help="apart from its start")
    args = parser.parse_intermixed_args()
    possible = [*PARTS, *(PEERS if args.peers else ())]
    args.parts = args.parts or possible
    if unknown := set(args.parts) - set(possible):
        parser.error(f"{min(unknown)} needs --peers" if min(unknown) in PEERS else f"there is no part {min(unknown)}")
    sys.stdout.reconfigure(line_buffering=True)
    generated, rates = submissions(args.kernelbench, args.count, args.problems, args.cuda_share), {}
    results = [succeeds(own_parts, args, generated, rates)] if set(args.parts) & set(PARTS) else []
    results += [succeeds(peer_part, name, args, generated, rates) for name in args.parts if name in PEERS]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
