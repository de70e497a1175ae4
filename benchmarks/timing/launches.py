"""The Triton backend's two speedups, what compiling adds to a first sweep, and `call_speedup` against a plain loop.

    python -m benchmarks.timing.launches ROWS LAKE [--cases N]

Needs one GPU to itself. The first of its two sweeps starts with Triton's cache and CUDA's both empty.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from collections import Counter
from statistics import geometric_mean, median

from benchmarks.sweeps import H100_TB_PER_S, corpus_cases, sample, show_bandwidth, sweep, total, write_suite

_LOOP_CALLS = 40
_LOOPS = 7  # With fewer, the loops disagree among themselves by as much as the error that is sought.
_ROTATED_BYTES = 2e8


def plain_loops(cases):
    """For each case, eager's time over the kernel's in a loop: on one set of tensors, and on several in turn."""
    import torch

    from orchestrator.backends.triton import TritonBackend
    from orchestrator.engine.inputs.operands import Operands
    from orchestrator.engine.inputs.prepare import prepare
    from orchestrator.engine.inputs.rounds import first_round

    def loop_s(kernel, calls):
        torch.cuda.synchronize()
        started = time.perf_counter()
        for at in range(_LOOP_CALLS):
            kernel(*calls[at % len(calls)].args, **calls[at % len(calls)].kwargs)
        torch.cuda.synchronize()
        return time.perf_counter() - started

    torch.set_grad_enabled(False)
    device, speedups = torch.device("cuda", 0), []
    for case in cases:
        operands = Operands.allocate(prepare(case, device), device)
        operands.fill(first_round(0, case.id))
        copies = min(_LOOP_CALLS, max(2, int(_ROTATED_BYTES / max(operands.prepared.input_bytes, 1))))
        calls = [operands.clone().bind() for _ in range(copies)]
        eager, ours = calls[0].op, TritonBackend().kernel(calls[0].op)
        calls[0].run(eager), calls[0].run(ours)
        speedups.append(
            [median(loop_s(eager, on) / loop_s(ours, on) for _ in range(_LOOPS)) for on in (calls[:1], calls)]
        )
    return speedups


def sweep_and_show_time(state, lake, rows):
    """It prints at once, so that a benchmark that is stopped in its second sweep still tells of its first."""
    swept = sweep(lake, rows, "backend=triton")
    ours, eager = (total(swept.rows, f"{side}_first_call_us") / 1e6 for side in ("candidate", "reference"))
    outside = swept.wall_s - total(swept.rows, "wall_s")
    print(f"{state} cache: {swept.wall_s:.0f} s, of which {outside:.0f} s are outside the cases")
    print(f"  first calls: {ours:.0f} s for ours, {eager:.0f} s for eager's", flush=True)
    return swept


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows")
    parser.add_argument("lake")
    parser.add_argument("--cases", type=int, help="a random sample of this size, in place of all the rows")
    parser.add_argument("--peak", type=float, default=H100_TB_PER_S, help="the GPU's bandwidth in TB/s")
    args = parser.parse_args()
    cases = corpus_cases(args.rows)
    rows = write_suite(f"{args.lake}/sample.csv", sample(cases, args.cases)) if args.cases else args.rows
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(TRITON_CACHE_DIR=f"{cache}/triton", CUDA_CACHE_PATH=f"{cache}/cuda")
        cold, warm = (sweep_and_show_time(state, args.lake, rows) for state in ("cold", "warm"))
        print(f"{dict(Counter(row['status'] for row in warm.rows))} on {warm.rows[0]['gpu_name']}")
        print(f"cold over warm: {cold.wall_s / warm.wall_s:.2f}", flush=True)
        timed = [row for row in warm.rows if row["speedup"]]
        for family in [*sorted({row["family"] for row in timed}), None]:
            found = [row for row in timed if family in (row["family"], None)]
            device, call = (geometric_mean(row[name] for row in found) for name in ("speedup", "call_speedup"))
            host = median(row["candidate_host_us"] / row["reference_host_us"] for row in found)
            print(f"| {family or 'All'} | {len(found)} | {device:.2f}x | {call:.2f}x | {host:.2f} |")
        show_bandwidth(warm.rows, args.peak)

        looped, by_id = sample(timed, 200), {case.id: case for case in cases}
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            loops = pool.apply(plain_loops, [[by_id[row["case_id"]] for row in looped]])
    for name, speedups in zip(("the same tensors", "rotating tensors"), zip(*loops, strict=True), strict=True):
        ratios = [row["call_speedup"] / speedup for row, speedup in zip(looped, speedups, strict=True)]
        close = sum(abs(ratio - 1) <= 0.1 for ratio in ratios) / len(ratios)
        print(f"call_speedup against a loop on {name}: within 10% in {close:.0%}; median ratio {median(ratios):.3f}")


if __name__ == "__main__":
    main()
