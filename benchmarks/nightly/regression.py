"""Whether `baseline=` stays quiet on an unchanged sweep, and finds a slowdown planted in one operator.

    python -m benchmarks.nightly.regression ROWS LAKE [--cases 500] [--exclude FAMILY ...]

It plants 5% on the device in one operator, and then 20 µs on the host in another. Needs one GPU to itself.
"""

import argparse
from collections import Counter

from benchmarks.sweeps import corpus_cases, sample, sweep, write_suite
from benchmarks.timing.sweep_times import report_corpus, spread
from orchestrator import Lake

ON_DEVICE, ON_HOST = "aten.native_batch_norm_backward.default", "aten.threshold_backward.default"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows")
    parser.add_argument("lake")
    parser.add_argument("--cases", type=int, default=500)
    parser.add_argument("--exclude", nargs="*", default=[], help="families to leave out")
    args = parser.parse_args()
    cases = [case for case in corpus_cases(args.rows) if case.family not in args.exclude]
    rows = write_suite(f"{args.lake}/sample.csv", sample(cases, args.cases))
    base = sweep(args.lake, rows, "backend=eager")
    report_corpus(base)
    slowed = f"+backend.lake='{args.lake}'", f"+backend.run={base.run_id}", "+backend.share=0.05"
    backends = {
        "unchanged": ["backend=eager"],
        f"5% in {ON_DEVICE}": [
            "backend._target_=benchmarks.timing.planted.Slowed",
            *slowed,
            f"+backend.ops={ON_DEVICE}",
        ],
        f"20 us in {ON_HOST}": ["backend._target_=benchmarks.timing.planted.SlowHost", f"+backend.ops={ON_HOST}"],
    }
    for name, backend in backends.items():
        new = sweep(args.lake, rows, *backend, f"baseline={base.run_id}")
        found = Lake(args.lake).compare(base.run_id, new.run_id).to_pylist()
        verdicts = dict(Counter(case["verdict"] for case in found))
        print(f"{name} on {new.rows[0]['gpu_name']}: exit {new.exit_code}, {verdicts}")
        print(f"  {sum(case['remeasured'] for case in found)} suspects measured again")
        slower = Counter(case["op"] for case in found if case["verdict"] == "slower")
        sizes = Counter(case["op"] for case in found)
        print(f"  slower: {[f'{op}: {count} of {sizes[op]}' for op, count in slower.items()]}", flush=True)
        if name == "unchanged":
            before = {row["case_id"]: row for row in base.rows}
            for column in ("reference_us", "reference_call_us"):
                changes = [row[column] / before[row["case_id"]][column] - 1 for row in new.rows if row["speedup"]]
                print(f"  {column} in two runs: {spread(changes)}")


if __name__ == "__main__":
    main()
