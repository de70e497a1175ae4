"""The Triton backend on a whole corpus, and against Inductor and FlagGems on a seeded sample of what it covers.

    python -m benchmarks.backends ROWS LAKE [--cases 80] [--measure default] [--peers inductor flag_gems]

Needs one GPU to itself, and idle CPUs, since the peers autotune. Prints the tables of docs/results.md.
"""

import argparse
import hashlib
import math
import random
import statistics
from collections import Counter

from benchmarks.sweeps import corpus_cases, sample, sweep, write_suite
from orchestrator import notation
from orchestrator.analysis.eager_times import EagerTimes
from orchestrator.analysis.models import Models
from orchestrator.lake.reader import Reader
from orchestrator.lake.store import Store

LEFT_TO_LIBRARIES = ("matmul", "dense convolution", "sequence")  # Inductor generates no kernel for these.
NO_PEER = "aten._embedding_bag_per_sample_weights_backward.default"  # it would crowd out the rest of its family


def kind_of(op, args, family):
    """The family, but with two kinds of convolution."""
    if family != "convolution":
        return family
    groups = notation.parse(args)[0][-2 if "backward" in op else -1]
    return "dense convolution" if groups == 1 else "grouped convolution"


def row_kind(row):
    return kind_of(row["op"], row["args"], row["family"])


def is_held_out(row):
    """Launch rules are fitted on the models whose name's SHA-256 starts with an even byte, and on no others."""
    return all(hashlib.sha256(model.encode()).digest()[0] % 2 for model in row["models"])


def peer_cases(cases, count):
    """`count` cases of each kind, among the f16 ones whose operator the Triton backend has."""
    from orchestrator.backends.triton.common import KERNELS
    from orchestrator.operators.migration import current_name

    by_kind = {}
    for case in cases:
        if current_name(case.op) in KERNELS and "f16" in case.args and case.op != NO_PEER:
            by_kind.setdefault(kind_of(case.op, case.args, case.family), []).append(case)
    return [
        case for kind in sorted(set(by_kind).difference(LEFT_TO_LIBRARIES)) for case in sample(by_kind[kind], count)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows")
    parser.add_argument("lake")
    parser.add_argument("--cases", type=int, default=80, help="of each family, for the peers")
    parser.add_argument("--measure", default="default")
    parser.add_argument("--peers", nargs="*", default=["inductor", "flag_gems"])
    args = parser.parse_args()
    sweep(args.lake, args.rows, "backend=eager", f"measure={args.measure}")  # The forecasts need every case's time.
    whole = sweep(args.lake, args.rows, "backend=triton", f"measure={args.measure}")
    first_calls_s = sum(row["candidate_first_call_us"] or 0 for row in whole.rows) / 1e6
    print(f"{dict(Counter(row['status'] for row in whole.rows))}")
    print(f"{whole.wall_s:.0f} s, of which {first_calls_s:.0f} s in first calls, which compile")
    show_kinds(whole.rows)
    show_forecasts(args.lake, whole.run_id)
    if args.peers:
        chosen = write_suite(f"{args.lake}/peers.csv", peer_cases(corpus_cases(args.rows), args.cases))
        names = ["triton", *args.peers]
        show_leads(*(sweep(args.lake, chosen, f"backend={name}", f"measure={args.measure}").rows for name in names))


def show_kinds(rows):
    print("| Kernels | Cases | On the device | In the fitted half | In the other half | From Python |")
    timed = [(row_kind(row), row) for row in rows if row["speedup"]]
    for kind in [*sorted({kind for kind, _ in timed}), "All"]:
        found = [row for own, row in timed if kind in (own, "All")]
        halves = ([row for row in found if is_held_out(row) == held] for held in (False, True))
        means = [*(mean(part, "speedup") for part in (found, *halves)), mean(found, "call_speedup")]
        print(f"| {kind} | {len(found):,} | {' | '.join(means)} |", flush=True)


def mean(rows, column):
    return f"{statistics.geometric_mean(row[column] for row in rows):.2f}x" if rows else ""


def show_forecasts(lake, run_id):
    reader = Reader(Store(lake))
    runs = [reader.runs[run_id]]
    models = Models(reader, runs, EagerTimes(reader, runs)).ranked()
    known = [vars(model) for model in models if model.in_graph]
    print(
        f"In a graph, the forecast is {mean(known, 'in_graph')} over {len(known)} of {len(models)} models", flush=True
    )


def show_leads(ours, *peers):
    for kind in sorted({row_kind(row) for row in ours}):
        print(f"| {' | '.join([kind, *(lead(ours, peer, kind) for peer in peers)])} |")


def lead(ours, peer, kind):
    """Our speedup over the peer's, on the cases that both passed, with the 95% interval of a bootstrap over cases."""
    mine, theirs = (
        {row["case_id"]: row["speedup"] for row in rows if row["speedup"] and row_kind(row) == kind}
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
