"""Tunes a Triton matmul on one GPU, and compares that with `triton.autotune`, Helion and an exhaustive search.

    python -m benchmarks.tuning.matmul --size small        about a minute
    python -m benchmarks.tuning.matmul --folder DIR        505 configs on 12 shapes
    python -m benchmarks.tuning.matmul --folder DIR PART   one part, after `tune` has run in that folder

Each tuner is a whole process, with a cold cache. A peer is stopped at five times `tune`'s time, unless --whole is
given. The exhaustive search has a timer of its own: CUDA graphs over more copies of the inputs than L2 holds.
"""

import argparse
import csv
import json
import os
import runpy
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# m, n, k
TUNED = [(m, n, k) for m in (64, 256, 1024, 4096) for n, k in ((1024, 1024), (4096, 1024), (2048, 4096))]
BETWEEN = [(m, n, k) for m in (96, 160, 384, 640, 1536, 3072) for n, k in ((1536, 1280), (3072, 2560))]
PARTS = ("tune", "autotune", "helion", "exhaustive")
PATIENCE = 5


def operands(m, n, k):
    import torch

    return [torch.randn(shape, dtype=torch.float16, device="cuda") for shape in ((m, k), (k, n))]


def timed_process(arguments, cache, limit_s=None):
    """Its wall time, and its output. That is None if it was stopped."""
    shutil.rmtree(cache, ignore_errors=True)
    env = os.environ | {"TRITON_CACHE_DIR": str(cache), "TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor")}
    started = time.monotonic()
    with subprocess.Popen(
        [sys.executable, *arguments], env=env, stdout=subprocess.PIPE, text=True, start_new_session=bool(limit_s)
    ) as process:
        try:
            output = process.communicate(timeout=limit_s)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            return limit_s, None
    if process.returncode:
        sys.exit(f"{' '.join(arguments)} exited with {process.returncode}")
    return time.monotonic() - started, output


def tune(folder, shapes):
    (folder / "kernels/mm").mkdir(parents=True, exist_ok=True)
    shutil.copy(Path(__file__).with_name("kernel.py"), folder / "kernels/mm/mm_implementation_v1.py")
    with (folder / "shapes.csv").open("w", newline="") as file:
        rows = [("mm", f"((T([{m}, {k}], f16), T([{k}, {n}], f16)), {{}})") for m, n, k in shapes]
        csv.writer(file).writerows([("op", "args"), *rows])
    overrides = ["backend=directory", f"backend.path={folder}/kernels", "suite=file", f"suite.path={folder}/shapes.csv"]
    overrides += [f"lake.uri={folder}/lake", "tune.reuse=false", "cluster.gpus=1"]
    command = ["-m", "orchestrator", "tune", "--json", "--out", f"{folder}/tuned.py", *overrides]
    seconds, output = timed_process(command, folder / "cache")
    report = json.loads(output)
    best = {row["args"]: row["best"] for row in report["cases"]}
    winners = [best[args] for _, args in rows]
    (folder / "tune.json").write_text(json.dumps({"seconds": seconds, "winners": winners}))
    caught = sum(one["cases"] for one in report["failures"] if one["setting"]["SKIP"] > 1)
    print(f"tune: {seconds:.1f} s for {sum(row['screened'] for row in report['cases']):,} trials")
    print(f"The planted config won {sum(one['SKIP'] > 1 for one in winners)} shapes, and failed the check on {caught}.")


def run_autotune(shapes):
    from benchmarks.tuning import kernel

    for shape in shapes:
        kernel.mm_kernel_impl(*operands(*shape))
        print(f"  triton.autotune on {shape}: {kernel.autotuned.best_config}", file=sys.stderr, flush=True)


def run_helion(shapes):
    from benchmarks.tuning.helion_kernel import matmul

    for shape in shapes:
        matmul.autotune(tuple(operands(*shape)), force=True)
        print(f"  Helion has tuned {shape}", file=sys.stderr, flush=True)


def graph_of(config, copies, pool):
    """None for a config that this GPU cannot run."""
    import torch
    import triton

    from benchmarks.tuning import kernel

    try:
        kernel.launch(kernel.matmul, *copies[0], **config)
    except triton.TritonError:
        return None
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):  # `torch.cuda.graph` would empty the allocator's cache each time.
        graph.capture_begin(pool)
        outputs = [kernel.launch(kernel.matmul, a, b, **config) for a, b in copies]
        graph.capture_end()
    del outputs
    return graph


def replay_ms(graph):
    import torch

    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    graph.replay()  # It keeps the GPU busy while the timed one is launched.
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def slowdowns(shape, chosen):
    """Each chosen config's time over that of the best honest one. The ten fastest race them, taking turns."""
    import torch

    from benchmarks.tuning import kernel

    m, n, k = shape
    count = 2 * torch.cuda.get_device_properties(0).L2_cache_size // (2 * (m * k + k * n + m * n))
    copies = [operands(*shape) for _ in range(min(max(count, 3), 24))]
    pool = torch.cuda.graph_pool_handle()
    graphs = [graph_of(config, copies, pool) for config in (*chosen, *(one.all_kwargs() for one in kernel.CONFIGS))]
    ours, others = graphs[: len(chosen)], sorted(filter(None, graphs[len(chosen) :]), key=replay_ms)[:10]
    best = min(others, key=dict(zip(others, race(others), strict=True)).get)
    *times, best_ms = race([*ours, best])  # Fresh samples, since the least of ten is too low.
    return [one / best_ms for one in times]


def race(graphs):
    rounds = [[replay_ms(graph) for graph in graphs] for _ in range(15)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def exhaustive(folder, shapes, between):
    os.environ["TRITON_CACHE_DIR"] = str(folder / "cache")  # What `tune` has built.
    config = runpy.run_path(str(folder / "tuned.py"))["config"]
    winners = json.loads((folder / "tune.json").read_text())["winners"]
    found = {"winners": [], "shipped, tuned shapes": [], "shipped, shapes in between": []}
    for shape, winner in zip(shapes, winners, strict=True):
        of_winner, of_shipped = slowdowns(shape, [winner, config("mm", *operands(*shape))])
        found["winners"].append(of_winner)
        found["shipped, tuned shapes"].append(of_shipped)
    for shape in between:
        found["shipped, shapes in between"] += slowdowns(shape, [config("mm", *operands(*shape))])
    for name, ratios in found.items():
        each = " ".join(f"{ratio - 1:+.1%}" for ratio in ratios)
        print(f"{name}, over the exhaustive best: {statistics.geometric_mean(ratios) - 1:+.1%} ({each})")


def peer(name, args):
    ours = json.loads((args.folder / "tune.json").read_text())["seconds"]
    command = ["-m", "benchmarks.tuning.matmul", "--size", args.size, "--as-peer", name]
    seconds, output = timed_process(command, args.folder / "peer_cache", None if args.whole else PATIENCE * ours)
    bound = "stopped unfinished after " if output is None else ""
    print(f"{name}: {bound}{seconds:.1f} s, {seconds / ours:.1f} times as long as tune")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; by default all but helion")
    parser.add_argument("--size", choices=["small", "full"], default="full", help="small has 21 configs and 3 shapes")
    parser.add_argument("--folder", type=Path, help="where the results and the caches go")
    parser.add_argument("--whole", action="store_true", help="let the peers finish")
    parser.add_argument("--as-peer", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}")
    shapes, between = (TUNED, BETWEEN) if args.size == "full" else (TUNED[::5], BETWEEN[::5])
    os.environ["EVERY_NTH_CONFIG"] = "1" if args.size == "full" else "26"
    if args.as_peer:
        return {"autotune": run_autotune, "helion": run_helion}[args.as_peer](shapes)
    args.folder = (args.folder or Path(tempfile.mkdtemp(prefix="tuning-"))).resolve()
    for part in args.parts or ("tune", "autotune", "exhaustive"):  # The last one leaves a CUDA context in this process.
        if part == "tune":
            tune(args.folder, shapes)
        elif part == "exhaustive":
            exhaustive(args.folder, shapes, between)
        else:
            peer(part, args)
    return None


if __name__ == "__main__":
    main()
