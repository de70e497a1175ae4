"""Measures the check itself: what share of wrong kernels it catches, and whether it rejects an honest one.

    python -m benchmarks.checking.mutation ROWS [--device cuda] [--cases N] [--include GLOB ...]

harness/mutation.py says which mutants count.
"""

import argparse
from collections import Counter
from pathlib import Path

from benchmarks.sweeps import suite_path
from harness.mutation import pick, run
from orchestrator import suites
from orchestrator.config import OperatorsConfig, SuiteConfig

MORE_ROWS = Path(__file__).with_name("mutation_rows.csv")  # Attention, and arguments that the corpus never uses.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--cases", type=int, default=3, help="real cases of each operator")
    parser.add_argument("--include", nargs="*", default=[])
    args = parser.parse_args()
    cases = pick(suite_path(args.rows), args.cases, args.include)
    if not args.include:
        cases += suites.load(SuiteConfig("file", str(MORE_ROWS)), OperatorsConfig()).cases
    tally = run(cases, args.device)
    for name, case in tally.survivors:
        print(f"survived: {name}: {case.op} {case.args[:200]}")
    for name, case, reason in tally.rejected:
        print(f"rejected: {name}: {case.op} {case.args[:200]}: {reason}")
    survived = Counter(name.partition(":")[0] for name, _ in tally.survivors)
    for kind, count in sorted(tally.caught.items()):
        print(f"{kind}: {count} of {count + survived[kind]} caught")
    total = tally.caught.total() + survived.total()
    print(f"{len(cases)} cases of {len({case.op for case in cases})} operators")
    print(f"{tally.harmless} mutants changed nothing or raised")
    print(f"wrong: {tally.caught.total()} of {total} caught ({tally.caught.total() / total:.2%})")
    print(f"honest: {len(tally.rejected)} of {tally.honest.total()} rejected {dict(tally.honest)}")


if __name__ == "__main__":
    main()
