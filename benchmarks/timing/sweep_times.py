"""How fast a sweep is and how exact its times are, beside a plain loop of `assert_close` and `do_bench`.

    python -m benchmarks.timing.sweep_times ROWS LAKE [--cases N] [--parts baseline corpus repeat planted]

Needs one GPU to itself. The last two parts take their cases from the latest run in LAKE, which `corpus` makes.
"""

import argparse
import multiprocessing
import time
from collections import Counter

import numpy as np

from benchmarks.sweeps import corpus_cases, sample, sweep, total, write_suite
from orchestrator.lake.reader import Reader
from orchestrator.lake.store import Store

PARTS = ["baseline", "corpus", "repeat", "planted"]


def spread(errors):
    p50, p95, p99 = np.percentile(np.abs(errors), [50, 95, 99])
    return f"median {p50:.2%}, p95 {p95:.2%}, p99 {p99:.2%} of {len(errors):,} cases"


def baseline(cases):
    """Only its checking and timing are counted, not its inputs or first calls, which favours it."""
    import torch
    from triton.testing import do_bench

    from orchestrator.engine.inputs.operands import Operands
    from orchestrator.engine.inputs.prepare import prepare
    from orchestrator.engine.inputs.rounds import first_round

    device, spent, errors = torch.device("cuda", 0), [], []
    do_bench(lambda: None)
    for case in cases:
        prepared = prepare(case, device)
        if prepared.reshapes_inputs:
            continue
        operands = Operands.allocate(prepared, device)
        operands.fill(first_round(0, case.id))
        call = operands.bind()
        run = lambda call=call: call.run(call.op)  # noqa: E731
        run()
        torch.cuda.synchronize()
        started = time.perf_counter()
        try:  # noqa: SIM105
            torch.testing.assert_close(run(), run(), rtol=1e-2, atol=1e-2, equal_nan=True)
        except (AssertionError, TypeError):
            pass  # it rejects some of eager's own results; only its cost matters here
        errors.append(do_bench(run) / do_bench(run) - 1)
        spent.append(time.perf_counter() - started)
    return np.mean(spent) * 1e3, errors


def report_corpus(swept, baseline_ms):
    rows, per_case = swept.rows, 1e3 / len(swept.rows)
    ms = swept.wall_s * per_case
    print(f"corpus on {rows[0]['gpu_name']}: {dict(Counter(row['status'] for row in rows))} in {swept.wall_s:.0f} s")
    print(f"  {ms:.1f} ms a case" + (f", {baseline_ms / ms:.1f} times as fast as the baseline" if baseline_ms else ""))
    first = total(rows, "reference_first_call_us") / 1e6 * per_case
    in_workers = total(rows, "wall_s") * per_case
    print(f"  first calls {first:.1f} ms, checks and timing {in_workers - first:.1f}, the rest {ms - in_workers:.1f}")
    timed = [row for row in rows if row["speedup"]]
    print(f"  error of the speedup: {spread([row['speedup'] - 1 for row in timed])}")
    print(f"  the interval holds 1.0 in {np.mean([r['speedup_low'] <= 1 <= r['speedup_high'] for r in timed]):.1%}")
    print(f"  error of call_speedup: {spread([row['call_speedup'] - 1 for row in timed])}")
    print(f"  stopped by {dict(Counter(row['stop_reason'] for row in rows))}")
    print(f"  flags {dict(Counter(flag for row in rows for flag in row['flags']))}")
    in_order = [row["worker_rss_bytes"] for row in sorted(rows, key=lambda row: row["measured_at"])]
    print(
        "  worker memory, GB, by tenths:", [round(int(max(tenth)) / 1e9, 2) for tenth in np.array_split(in_order, 10)]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows")
    parser.add_argument("lake")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--cases", type=int, help="a random sample of this size, in place of all the rows")
    args = parser.parse_args()
    cases, baseline_ms = corpus_cases(args.rows), None
    if "baseline" in args.parts:
        with multiprocessing.get_context("spawn").Pool(1) as pool:  # which leaves the GPU again
            baseline_ms, errors = pool.apply(baseline, [sample(cases, 60)])
        print(f"baseline: {baseline_ms:.0f} ms a case; error of the speedup: {spread(errors)}")
    if "corpus" in args.parts:
        rows = write_suite(f"{args.lake}/sample.csv", sample(cases, args.cases)) if args.cases else args.rows
        report_corpus(sweep(args.lake, rows, "backend=eager"), baseline_ms)

    reader = Reader(Store(args.lake))
    run_id = reader.find("latest").id
    before = reader.read("measurements", [run_id], ["case_id", "reference_us"]).to_pydict()
    before_us = {case_id: us for case_id, us in zip(*before.values(), strict=True) if us}
    timed = [case for case in cases if case.id in before_us]
    long = sample([case for case in timed if before_us[case.id] > 20], 200)
    if "repeat" in args.parts:
        again = sweep(args.lake, write_suite(f"{args.lake}/repeat.csv", sample(timed, 500)), "backend=eager")
        print("two runs:", spread([row["reference_us"] / before_us[row["case_id"]] - 1 for row in again.rows]))
    if "planted" in args.parts:
        slowed = (
            "backend._target_=benchmarks.timing.planted.Slowed",
            f"+backend.lake='{args.lake}'",
            f"+backend.run={run_id}",
        )
        rows = sweep(args.lake, write_suite(f"{args.lake}/long.csv", long), *slowed).rows
        read = np.array([1 / row["speedup"] - 1 if row["speedup"] else 0 for row in rows])
        inside = np.mean((read >= 0.08) & (read <= 0.12))
        print(f"planted 10%: read as 8 to 12% in {inside:.1%} of {len(rows)} cases; median {np.median(read):.1%}")


if __name__ == "__main__":
    main()
