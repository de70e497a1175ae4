"""The Triton backend on a corpus, and against Inductor and FlagGems on a seeded sample of what it covers.

    python -m benchmarks.timing.backends ROWS LAKE [--sample N] [--cases 80] [--peers inductor flag_gems]
        [--kinds KIND ...]

Needs one GPU to itself, and idle CPUs, since the peers autotune.
A whole corpus takes over twenty minutes. If that is stopped, finish it with `resume=`, and name it with `--run`.
"""

import argparse
import hashlib
import math
import random
import re
import statistics
import sys
from collections import Counter

from benchmarks.sweeps import corpus_cases, rows_of, sample, show_bandwidth, sweep, total, write_suite
from orchestrator import notation
from orchestrator.analysis.forecast.eager_times import EagerTimes
from orchestrator.analysis.forecast.model_calls import launches_nothing
from orchestrator.analysis.forecast.models import Models
from orchestrator.lake.reader import Reader
from orchestrator.lake.store import Store

LEFT_TO_LIBRARIES = ("matmul", "dense convolution", "grouped convolution", "FFT")  # Inductor generates no kernel.
KINDS = {  # Those that are narrower than a family, by their operators' names.
    "cat and stack": r"\.(cat|stack)\.",
    "padding": r"_pad|\.(roll|flip)\.",
    "conversion and fills": r"_to_copy|\.(fill_|new_)",
    "embeddings": r"embedding(?!.*per_sample)",
    "gather and scatter": r"gather|scatter|index",
    "NLL loss": r"nll_loss",
    "upsampling": r"upsample",
    "FFT": r"_fft_",
}


def kind_of(op, args, family):
    if family == "convolution":
        groups = notation.parse(args)[0][-2 if "backward" in op else -1]
        return "dense convolution" if groups == 1 else "grouped convolution"
    if family == "pointwise" and (re.search(r"\.(eq|ne|[lg][te])\.", op) or not re.search(r"\bb?f(16|32)\b", args)):
        return "integers and comparisons"
    return next((kind for kind, names in KINDS.items() if re.search(names, op)), family)


def row_kind(row):
    return kind_of(row["op"], row["args"], row["family"])


def is_held_out(models):
    """Launch rules are fitted on the models whose name's SHA-256 starts with an even byte, and on no others."""
    return all(hashlib.sha256(model.encode()).digest()[0] % 2 for model in models)


def of_each_kind(cases, count, kinds=None):
    """`count` cases of each kind, among those whose operator the Triton backend has."""
    from orchestrator.backends.triton.lib.common import KERNELS
    from orchestrator.operators.migration import current_name

    by_kind = {}
    for case in cases:
        if current_name(case.op) in KERNELS:
            by_kind.setdefault(kind_of(case.op, case.args, case.family), []).append(case)
    if missing := [kind for kind in kinds or () if kind not in by_kind]:
        sys.exit(f"The backend covers no case of {missing} in these rows. Their kinds are {sorted(by_kind)}.")
    return [case for kind in sorted(kinds or by_kind) for case in sample(by_kind[kind], count)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows")
    parser.add_argument("lake")
    parser.add_argument("--sample", type=int, help="so many cases of each kind, in place of all, and no forecast")
    parser.add_argument("--kinds", nargs="+", help="for the sample and the peers; by default all")
    parser.add_argument("--cases", type=int, default=80, help="of each kind, for the peers")
    parser.add_argument("--measure", default="default")
    parser.add_argument("--run", help="a run of the Triton backend in LAKE, in place of a new one")
    parser.add_argument("--peers", nargs="*", default=["inductor", "flag_gems"])
    args = parser.parse_args()
    cases, measure = corpus_cases(args.rows), f"measure={args.measure}"
    if args.sample:
        cases = of_each_kind(cases, args.sample, args.kinds)
    # These are chosen now, so that a wrong kind stops the benchmark before any sweep.
    for_peers = peer_cases(cases, args.cases, args.kinds) if args.peers else []
    if not (run_id := args.run):
        rows = write_suite(f"{args.lake}/sample.csv", cases) if args.sample else args.rows
        run_id = sweep(args.lake, rows, "backend=triton", measure).run_id
    run_id, ours = rows_of(args.lake, run_id)
    reader = Reader(Store(args.lake))
    run = reader.runs[run_id]
    show_compiling(run, ours)
    print(dict(Counter(row["status"] for row in ours)))
    show_bandwidth(ours)
    show_kinds(ours, {case.id: case.models for case in cases})
    if not args.sample:
        if rest := without_eager_time(reader, run, cases):  # The forecasts need these too.
            sweep(args.lake, write_suite(f"{args.lake}/rest.csv", rest), "backend=eager", measure)
        reader = Reader(Store(args.lake))
        eager = EagerTimes(reader, [run])
        show_coverage(ours, eager)
        show_forecasts(Models(reader, [run], eager).ranked())
    if args.peers:
        chosen = write_suite(f"{args.lake}/peers.csv", for_peers)
        show_leads(ours, *(sweep(args.lake, chosen, f"backend={name}", measure).rows for name in args.peers))


def show_compiling(run, rows):
    """A sweep with full caches still takes all that its worker spends outside the two sides' first calls.

    Eager's are a little shorter in a machine's second sweep. Leaving them out whole makes the ratio a safe bound.
    """
    stretches = [event for event in run.events if event["event"] in ("start", "resume")]
    walls_s = [event["wall_s"] for event in run.events if event["event"] == "finish"]
    if len(walls_s) < len(stretches):
        print("The run was killed, so its wall time is not known")
        return
    first_calls_us = total(rows, "reference_first_call_us") + total(rows, "candidate_first_call_us")
    least_warm_s = total(rows, "wall_s") - first_calls_us / 1e6
    print(f"{sum(walls_s):.0f} s, which is at most {sum(walls_s) / least_warm_s:.2f} times what a warm cache takes")


def without_eager_time(reader, run, cases):
    """The cases that may launch a kernel, and that neither this run nor a run of eager has tried to time."""
    launching, eager = [case for case in cases if not launches_nothing(case.op)], EagerTimes(reader, [run])
    eager.borrow([case.id for case in launching])
    return [case for case in launching if case.id not in eager.calls and case.id not in eager.beyond_eager]


def show_coverage(rows, eager):
    """Whether a case that the backend declines launches a kernel is known only from a run of eager."""
    eager.borrow([row["case_id"] for row in rows])
    launching = [row for row in rows if (call := eager.calls.get(row["case_id"])) and call.time_us]
    if launching:
        passed = sum(row["status"] == "passed" for row in launching)
        print(f"{passed:,} pass of the {len(launching):,} that launch a kernel in eager: {passed / len(launching):.1%}")


def peer_cases(cases, count, kinds):
    chosen = of_each_kind(cases, count, kinds)
    return [case for case in chosen if kind_of(case.op, case.args, case.family) not in LEFT_TO_LIBRARIES]


def show_kinds(rows, models_of):
    print("| Kernels | Cases | On the device | In the fitted half | In the other half | From Python |")
    timed = [(row_kind(row), row) for row in rows if row["speedup"]]
    for kind in [*sorted({kind for kind, _ in timed}), "All"]:
        found = [row for own, row in timed if kind in (own, "All")]
        halves = ([row for row in found if is_held_out(models_of[row["case_id"]]) == held] for held in (False, True))
        means = [*(mean(part, "speedup") for part in (found, *halves)), mean(found, "call_speedup")]
        print(f"| {kind} | {len(found):,} | {' | '.join(means)} |", flush=True)
    speedups = sorted((row["speedup"], row["op"], row["args"]) for _, row in timed)
    print(f"{sum(one[0] < 0.8 for one in speedups):,} of {len(speedups):,} are under 0.8x. The slowest:")
    for speedup, op, args in speedups[:10]:
        print(f"  {speedup:.2f}x {op} {args[:200]}")


def mean(rows, column):
    known = [row[column] for row in rows if row[column]]  # A run in lake format 1 has no `call_speedup`.
    return f"{statistics.geometric_mean(known):.2f}x" if known else ""


def show_forecasts(models):
    for column, kernels in (("in_graph", "the kernels that win"), ("speedup", "every kernel that passes")):
        known = [vars(model) for model in models if getattr(model, column)]
        print(f"In a graph, with {kernels}: {mean(known, column)} over {len(known)} of {len(models)} models")
        for half, held in (("fitted", False), ("other", True)):
            part = [model for model in known if is_held_out([model["model"]]) == held]
            print(f"  in the {half} half: {mean(part, column)} over {len(part)}")


def show_leads(ours, *peers):
    for kind in sorted({row_kind(row) for row in peers[0]}):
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
