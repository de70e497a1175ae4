"""Fits the paces by which the built-in products and dense convolutions choose their tiles.

    python -m benchmarks.tuning.paces measure ROWS LAKE [--seed N]     on an H100, about three minutes
    python -m benchmarks.tuning.paces fit LAKE                         rewrites lib/paces.py

`measure` has `tune` try the likely tiles on a sample from half of the models, and on the products of LLM decoding.
`fit` prints how much slower the estimate's choice is than the best tile, on cases that it was not fitted to.
"""

import argparse
import json
import math
import re
import statistics
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import torch
from torch.nn.functional import smooth_l1_loss

from benchmarks.sweeps import corpus_cases, sample, write_suite
from benchmarks.timing.backends import is_held_out, kind_of
from harness.helpers import case
from orchestrator import Lake
from orchestrator.backends.triton import TritonBackend
from orchestrator.backends.triton.lib import paces, product_tiles
from orchestrator.backends.triton.lib.product_tiles import (
    MAPPED,
    MatmulTile,
    Pace,
    Product,
    Schedule,
    Work,
    estimate_us,
    splits_of,
    suits,
    work_of,
)

# Each is m x n x k / stages / warps, and then any resident programs.
CONTRACTIONS = """64x32x64/4/4 64x64x32/4/4 64x64x64/3/4 64x128x32/4/4 64x128x64/3/4 128x16x32/4/4 128x32x32/4/4
    128x32x64/4/4 128x64x32/4/4 128x64x64/3/4 128x128x32/4/4 128x128x64/3/4 128x128x64/3/8 128x128x64/5/8
    128x256x64/3/8 256x64x64/4/8"""
CANDIDATES = {
    "matmul": """16x32x256/4/4 16x64x128/5/4 32x32x128/4/4 32x64x64/4/4 64x32x128/4/4 64x64x32/3/4 64x64x64/4/4
        64x64x64/6/4 64x128x64/4/4 128x32x64/3/4 128x128x64/3/8 128x256x64/4/8""",
    MAPPED: """16x32x256/5/4 16x64x128/6/4 16x64x256/4/4 16x128x128/5/4 32x32x256/5/4 32x64x128/6/4 32x128x128/4/4
        64x32x128/6/4 64x48x128/5/4 64x64x64/4/4 64x64x128/5/4 64x64x128/3/4 64x96x128/5/4 64x128x64/4/4 64x128x128/4/4
        64x160x64/4/4 64x192x64/3/4 64x192x128/3/4 64x256x64/5/8 128x64x64/4/4 128x80x64/4/4 128x96x64/4/4
        128x96x128/4/8 128x128x64/3/4 128x128x64/6/8 128x144x64/3/8 128x160x64/3/8 128x160x64/6/8 128x192x64/5/8
        128x256x64/4/8 256x128x64/4/8 64x64x64/4/4/3 64x128x64/4/4/2 128x64x64/4/4/2 128x128x64/3/4/2 128x128x64/5/8/1
        128x192x64/4/8/1 128x256x64/4/8/1""",
    "contraction": CONTRACTIONS,
    "contraction over pixels": CONTRACTIONS,
    "unaligned contraction": CONTRACTIONS,
    "scattering contraction": CONTRACTIONS.replace("128x128x32/4/4", "").replace("128x128x64/3/4", ""),  # They spill.
}
LLM_WEIGHTS = [(2560, 2560), (7680, 2560), (10240, 2560), (2560, 10240), (7168, 7168), (1536, 8960), (50304, 2048)]
FOR_AN_A100 = MatmulTile(128, 128, 64, 3, 8)
CPU, FOLDS = torch.device("cpu"), 3


def tiles_of(kernel):
    return [MatmulTile(*map(int, re.split("[x/]", tile))) for tile in CANDIDATES[kernel].split()]


def first_guess(tile):
    """From the rates of the tensor cores and of L2."""
    step = max(0.3 * tile.m * tile.n * tile.k / 2**20, (tile.m + tile.n) * tile.k / 55e3)
    return Pace(2.0, step, tile.m * tile.n / 12e3, 0.25, 0.5)


def likely_options(product, itemsize, kernels):
    found = [
        (estimate_us(work_of(product, tile, splits), first_guess(tile)), kernel, tile, splits)
        for kernel in kernels
        for tile in tiles_of(kernel)
        for splits in splits_of(product, tile)
        if suits(tile, product, kernel)
    ]
    for guess_us, kernel, tile, splits in found:
        if guess_us < (1.4 if MAPPED in kernels else 1.8) * min(found)[0] + 0.5:
            yield {"trial": json.dumps([kernel, product[:4], tile, splits])}, Schedule(tile, splits, kernel == MAPPED)


class WithCandidates(TritonBackend):
    def __init__(self):
        product_tiles._options = likely_options


def with_one_product(one, at):
    """A gradient's case for only one of its two, and a product's without its bias, which would double the builds."""
    if "addmm" in one.op:
        return case("mm", re.sub(r"^\(\(T[^T]*", "((", one.args))
    mask = "[True, False, False]" if at % 2 and "[2, 2]" not in one.args else "[False, True, False]"
    return case(one.op[5:], re.sub(r"\[\w+, \w+, \w+\]\), \{\}\)$", mask + "), {})", one.args))


def measure(args):
    fitted = [one for one in corpus_cases(args.rows) if not is_held_out(one.models) and "f16" in one.args]
    cases = [
        case("mm", f"T([{m}, {k}], f16), T([{k}, {n}], f16, stride=(1, {k}))")
        for at, (n, k) in enumerate(LLM_WEIGHTS)
        for m in ((2, 24) if at % 2 else (16, 48))
    ]
    for kind in ("matmul", "dense convolution"):
        own = [one for one in fitted if kind_of(one.op, one.args, one.family) == kind]
        cases += [with_one_product(one, at) for at, one in enumerate(sample(own, args.cases, args.seed))]
    suite = "suite=file", f"suite.path={write_suite(f'{args.lake}/sample.csv', cases)}", f"lake.uri={args.lake}"
    backend = "backend=triton", "backend._target_=benchmarks.tuning.paces.WithCandidates"
    command = [sys.executable, "-m", "orchestrator", "tune", "--out", f"{args.lake}/tuned.json", *suite, *backend]
    sys.exit(subprocess.run(command).returncode)


class Timed(NamedTuple):
    case: int
    kernel: str
    tile: MatmulTile
    work: Work
    time_us: float


def trials_in(lakes):
    query = "SELECT case_id, setting, min(candidate_us) AS us FROM trials WHERE stage = 'screen' AND status = 'passed'"
    cases, found = {}, []
    for row in (row for lake in lakes for row in Lake(lake).query(f"{query} GROUP BY ALL ORDER BY ALL").to_pylist()):
        name, *others = setting = json.loads(row["setting"])
        if name.endswith(".trial") and not others:
            kernel, sizes, fields, splits = json.loads(setting[name])
            tile, product = MatmulTile(*fields), Product(*sizes, CPU)
            if tile in tiles_of(kernel) and suits(tile, product, kernel):
                number = cases.setdefault(row["case_id"], len(cases))
                found.append(Timed(number, kernel, tile, work_of(product, tile, splits), row["us"]))
    return found


def fitted_paces(trials):
    """Least errors of the logarithm, mostly of the faster tiles. Each case has a factor of its own, and a convolution
    also a constant for its staging, since only the order within a case matters.
    """
    keys = sorted({(one.kernel, one.tile) for one in trials})
    at, cases = (torch.tensor(one) for one in zip(*((keys.index(one[1:3]), one.case) for one in trials), strict=True))
    work, times = Work(*torch.tensor([one.work for one in trials]).T), torch.tensor([one.time_us for one in trials])
    best = torch.full([int(cases.max()) + 1], math.inf).scatter_reduce(0, cases, times, "amin")[cases]
    is_staged = torch.tensor(["contraction" in one.kernel for one in trials])
    guess = torch.tensor([first_guess(tile) for _, tile in keys]).log()
    logs, own = guess.clone().requires_grad_(), torch.zeros(int(cases.max()) + 1, 2, requires_grad=True)
    optimiser = torch.optim.LBFGS([logs, own], max_iter=200, line_search_fn="strong_wolfe")

    def loss():
        optimiser.zero_grad()
        estimates = estimate_us(work, Pace(*logs.exp()[at].T)) + is_staged * 0.2 * best * own[cases, 1].exp()
        errors = smooth_l1_loss(estimates.log() + own[cases, 0], times.log(), reduction="none", beta=0.05)
        total = (errors * (best / times) ** 3).sum() + 0.02 * (logs - guess).square().sum() + own[:, 0].square().sum()
        total.backward()
        return total

    optimiser.step(loss)
    return {key: Pace(*(round(us, 3) for us in pace)) for key, pace in zip(keys, logs.exp().tolist(), strict=True)}


def chosen(trials, table):
    known = [one for one in trials if one[1:3] in table]
    return min(known, key=lambda one: estimate_us(one.work, table[one[1:3]]), default=trials[0])


def fit(args):
    product_tiles.architecture, product_tiles.multiprocessors = (lambda _: 90), (lambda _: 132)
    product_tiles.shared_bytes = lambda _: 227 * 1024
    torch.set_num_threads(1)
    trials, by_case, slowdowns = trials_in(args.lakes), defaultdict(list), defaultdict(list)
    for one in trials:
        by_case[one.case].append(one)
    for fold in range(FOLDS):
        table = fitted_paces([one for one in trials if one.case % FOLDS != fold])
        for own in list(by_case.values())[fold::FOLDS]:
            slowdown = chosen(own, table).time_us / min(one.time_us for one in own)
            slowdowns[min(one.kernel for one in own)].append(slowdown)
    for kernel, ratios in sorted(slowdowns.items()):
        print(f"{kernel}: {statistics.geometric_mean(ratios) - 1:+.1%} over the best tile, on {len(ratios)} cases")
    table = fitted_paces(trials)
    uses = Counter(chosen(own, table)[1:3] for own in by_case.values())
    lines = ['"""Each tile\'s `Pace`, by kernel. `python -m benchmarks.tuning.paces` writes this file."""', ""]
    lines.append("PACES: dict[str, dict[tuple[int, ...], tuple[float, ...]]] = {")
    for kernel in CANDIDATES:  # Each tile costs builds, so one that is seldom chosen goes, unless an A100 needs it.
        least = {"matmul": 0, MAPPED: 2}.get(kernel, 1)
        kept = [key for key in table if key[0] == kernel and (uses[key] >= least or key[1] == FOR_AN_A100)]
        lines += [f'    "{kernel}": {{', *(f"        {tuple(key[1])}: {tuple(table[key])}," for key in kept), "    },"]
    Path(paces.__file__).write_text("\n".join([*lines, "}", ""]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    steps = parser.add_subparsers(required=True)
    (measuring := steps.add_parser("measure")).set_defaults(step=measure)
    measuring.add_argument("rows")
    measuring.add_argument("lake")
    measuring.add_argument("--cases", type=int, default=300, help="products, and as many convolutions")
    measuring.add_argument("--seed", type=int, default=0)
    (fitting := steps.add_parser("fit")).set_defaults(step=fit)
    fitting.add_argument("lakes", nargs="+")
    args = parser.parse_args()
    args.step(args)


if __name__ == "__main__":
    main()
