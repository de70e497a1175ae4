"""Matrix products as a sweep times them, in short bursts, beside the same products under a sustained load.

    python -m benchmarks.timing.sustained

Needs one GPU to itself.
"""

import argparse
import statistics
import time

import torch

import orchestrator
from orchestrator.backends.triton import TritonBackend
from orchestrator.engine.timing.gpu import Gpu

SHAPES = [(8192, 8192, 8192), (4096, 4096, 4096), (8192, 3072, 768), (2048, 2048, 2048), (4096, 768, 768)]
CALLS, SECONDS = 20, 1.2  # In one graph, and for one side. Only the second half counts, once the clock has settled.
MM = torch.ops.aten.mm.default


def sustained_us(kernel, args):
    graph, samples, started = torch.cuda.CUDAGraph(), [], time.monotonic()
    with torch.cuda.graph(graph):
        for _ in range(CALLS):
            kernel(*args)
    while (elapsed := time.monotonic() - started) < SECONDS or not samples:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        graph.replay()  # The GPU stays busy while the host reads the events.
        end.synchronize()
        if elapsed > SECONDS / 2:
            samples.append(start.elapsed_time(end) * 1e3 / CALLS)
    return statistics.median(samples)


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    gpu, kernel = Gpu(torch.device("cuda", 0), timing=False), TritonBackend().kernel(MM)
    for m, n, k in SHAPES:
        args = tuple(torch.randn(shape, device="cuda", dtype=torch.half) for shape in ((m, k), (k, n)))
        torch.cuda.synchronize()
        time.sleep(0.3)  # The last shape's load has to wear off.
        (row,) = orchestrator.benchmark({"triton": kernel}, MM, args).to_pylist()
        eager_us, state, ours_us = sustained_us(MM, args), gpu.state(), sustained_us(kernel, args)
        print(
            f"{m} x {n} x {k}: eager takes {row['reference_us']:.1f} µs in bursts and {eager_us:.1f} sustained "
            f"({eager_us / row['reference_us'] - 1:+.0%}, at {state.sm_clock_mhz} MHz and {state.power_w:.0f} W). "
            f"The speedup is {row['speedup']:.3f} and {eager_us / ours_us:.3f}. Flags: {row['flags']}"
        )


if __name__ == "__main__":
    main()
