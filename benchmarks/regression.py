"""Whether `baseline=` stays quiet on an unchanged sweep, and finds a 10% slowdown planted in one operator.

    python -m benchmarks.regression ROWS LAKE [--cases 2000]

Needs one GPU to itself.
"""

import argparse
from collections import Counter

from benchmarks.sweeps import corpus_cases, sample, sweep, write_suite
from orchestrator import Lake


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows")
    parser.add_argument("lake")
    parser.add_argument("--cases", type=int, default=2000)
    parser.add_argument("--op", default="aten.threshold_backward.default")
    parser.add_argument("--exclude", nargs="*", default=[], help="families to leave out")
    args = parser.parse_args()
    cases = [case for case in corpus_cases(args.rows) if case.family not in args.exclude]
    chosen = sample(cases, args.cases)
    rows = write_suite(f"{args.lake}/sample.csv", chosen)
    # The planted operator's cases, among a share of the others.
    fewer = write_suite(f"{args.lake}/fewer.csv", [c for at, c in enumerate(chosen) if c.op == args.op or at % 4 == 0])
    base = sweep(args.lake, rows, "backend=eager")
    slowed = "backend._target_=benchmarks.planted.Slowed", f"+backend.lake='{args.lake}'", f"+backend.run={base.run_id}"
    for name, backend in (("unchanged", ["backend=eager"]), ("planted", [*slowed, f"+backend.ops={args.op}"])):
        new = sweep(args.lake, fewer if name == "planted" else rows, *backend, f"baseline={base.run_id}")
        found = Lake(args.lake).compare(base.run_id, new.run_id).to_pylist()
        print(
            f"{name} on {new.rows[0]['gpu_name']}: exit {new.exit_code}, {dict(Counter(c['verdict'] for c in found))}"
        )
        print(f"  {sum(case['remeasured'] for case in found)} suspects measured again")
        print(f"  slower: {dict(Counter(case['op'] for case in found if case['verdict'] == 'slower'))}")
        long = [case["verdict"] == "slower" for case in found if case["op"] == args.op and (case["base_us"] or 0) > 20]
        print(f"  {sum(long)} of the {len(long)} cases of {args.op} over 20 us are slower", flush=True)


if __name__ == "__main__":
    main()
