"""The Triton backend on a whole corpus, and against Inductor and FlagGems on a seeded sample of what it covers.

    python -m benchmarks.backends ROWS LAKE [--cases 80] [--measure default] [--peers inductor flag_gems]

Needs one GPU to itself, and idle CPUs, since the peers autotune. Prints the table of docs/results.md.
"""

import argparse
import math
import random
import statistics

from benchmarks.sweeps import corpus_cases, sample, sweep, write_suite
from orchestrator.analysis.summary import summarise
from orchestrator.analysis.words import share, times
from orchestrator.lake.reader import Reader
from orchestrator.lake.store import Store

MEMORY_BOUND = ("activation", "pointwise", "norm", "softmax", "reduction", "copy", "index")
NO_PEER = "aten._embedding_bag_per_sample_weights_backward.default"  # it would crowd out the rest of its family


def peer_cases(cases, count):
    """`count` cases of each memory-bound family, among the f16 ones whose operator the Triton backend has."""
    from orchestrator.backends.triton.common import KERNELS
    from orchestrator.operators.migration import current_name

    covered = [case for case in cases if current_name(case.op) in KERNELS and "f16" in case.args and case.op != NO_PEER]
    return [case for family in MEMORY_BOUND for case in sample([c for c in covered if c.family == family], count)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows")
    parser.add_argument("lake")
    parser.add_argument("--cases", type=int, default=80, help="of each family, for the peers")
    parser.add_argument("--measure", default="default")
    parser.add_argument("--peers", nargs="*", default=["inductor", "flag_gems"])
    args = parser.parse_args()
    whole = sweep(args.lake, args.rows, "backend=triton", f"measure={args.measure}")
    first_calls_s = sum(row["candidate_first_call_us"] or 0 for row in whole.rows) / 1e6
    print(whole.stdout[whole.stdout.rindex("triton on") :])
    print(f"{whole.wall_s:.0f} s, of which {first_calls_s:.0f} s in first calls, which compile", flush=True)
    chosen = write_suite(f"{args.lake}/peers.csv", peer_cases(corpus_cases(args.rows), args.cases))
    entrants = ["triton", *args.peers] if args.peers else []
    runs = [sweep(args.lake, chosen, f"backend={name}", f"measure={args.measure}").rows for name in entrants]
    reader = Reader(Store(args.lake))
    table(summarise(reader, reader.runs[whole.run_id]).families, *runs)


def table(families, ours=(), *peers):
    for row in families:
        cells = [row["family"], f"{row['passed']:,} of {row['cases']:,}", times(row["speedup"]), share(row["roofline"])]
        if row["passed"]:
            print(f"| {' | '.join([*cells, *(lead(ours, peer, row['family']) for peer in peers)])} |")


def lead(ours, peer, family):
    """Our speedup over the peer's, on the cases that both passed, with the 95% interval of a bootstrap over cases."""
    mine, theirs = (
        {row["case_id"]: row["speedup"] for row in rows if row["speedup"] and row["family"] == family}
        for rows in (ours, peer)
    )
    logs = [math.log(mine[case] / theirs[case]) for case in sorted(mine.keys() & theirs.keys())]
    if not logs:
        return ""
    draw = random.Random(0)
    means = statistics.quantiles([statistics.fmean(draw.choices(logs, k=len(logs))) for _ in range(2000)], n=40)
    centre, low, high = (math.exp(value) for value in (statistics.fmean(logs), means[0], means[-1]))
    return f"{centre:.2f}x ({low:.2f} - {high:.2f}), {len(logs)} cases"


if __name__ == "__main__":
    main()
