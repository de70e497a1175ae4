"""The Triton backend on a whole corpus, and Inductor and FlagGems on a seeded sample of what it covers.

    python -m benchmarks.backends ROWS LAKE [--cases 10] [--measure quick] [--peers inductor flag_gems]

Needs one GPU to itself. Prints the table of docs/backends.md.
"""

import argparse

from benchmarks.sweeps import corpus_cases, sample, sweep, write_suite
from orchestrator.analysis.contest import contest
from orchestrator.analysis.summary import summarise
from orchestrator.analysis.words import share, times
from orchestrator.lake.reader import Reader
from orchestrator.lake.store import Store

MEMORY_BOUND = ("activation", "pointwise", "norm", "softmax", "reduction", "copy")


def peer_cases(cases, count):
    """`count` cases of each memory-bound family, among the f16 ones whose operator the Triton backend has."""
    from orchestrator.backends.triton.common import KERNELS
    from orchestrator.operators.migration import current_name

    covered = [case for case in cases if current_name(case.op) in KERNELS and "f16" in case.args]
    return [case for family in MEMORY_BOUND for case in sample([c for c in covered if c.family == family], count)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows")
    parser.add_argument("lake")
    parser.add_argument("--cases", type=int, default=10, help="of each family, for the peers")
    parser.add_argument("--measure", default="quick")
    parser.add_argument("--peers", nargs="*", default=["inductor", "flag_gems"])
    args = parser.parse_args()
    ours = sweep(args.lake, args.rows, "backend=triton", f"measure={args.measure}")
    print(ours.stdout[ours.stdout.rindex("triton on") :], f"{ours.wall_s:.0f} s", flush=True)
    chosen = write_suite(f"{args.lake}/peers.csv", peer_cases(corpus_cases(args.rows), args.cases))
    peers = [sweep(args.lake, chosen, f"backend={peer}", f"measure={args.measure}") for peer in args.peers]
    table(Reader(Store(args.lake)), ours.run_id, [peer.run_id for peer in peers])


def table(reader, ours, peers):
    """Each peer meets the Triton backend alone, on the cases that both timed."""
    duels = [
        (run.start["backend"], contest(reader, [reader.runs[ours], run], "family")) for run in map(reader.find, peers)
    ]
    for row in summarise(reader, reader.runs[ours]).families:
        cells = [row["family"], f"{row['passed']:,} of {row['cases']:,}", times(row["speedup"]), share(row["roofline"])]
        for name, rows in duels:
            duel = next((found for found in rows if found["family"] == row["family"]), {"speedup": {}})
            met = name in duel["speedup"]
            cells.append(
                met
                * "{} against {} ({})".format(
                    *(times(duel["speedup"].get(b)) for b in ("triton", name)), duel.get("cases")
                )
            )
        if row["passed"]:
            print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
