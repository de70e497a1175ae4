"""Times plain collectives with a sweep and with nccl-tests, on the GPUs of this node, and sets the two side by side.

python -m benchmarks.timing.nccl_tests NCCL_TESTS/build [--ranks 8] [--mebibytes 1 16 256] [--within-pct 10]

nccl-tests is run with the NCCL library of PyTorch's wheel. Further arguments go to the sweep.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from harness.helpers import finish, rows, start
from orchestrator.operators.problems.naming import axes_of, problem_name

# `size` is in bytes, of the whole buffer, as in nccl-tests. The all-reduce is in place, and the others are not.
PROBLEMS = """
import torch.distributed as dist
import orchestrator

GRID = {{"ranks": {ranks}, "size": {sizes}}}

@orchestrator.problem(grid=GRID, args="T([size // 4], f32)")
def all_reduce(x):
    dist.all_reduce(x)
    return x

@orchestrator.problem(grid=GRID, args="T([size // 4 // ranks], f32)")
def all_gather(x):
    dist.all_gather_into_tensor(out := x.new_empty(len(x) * dist.get_world_size()), x)
    return out

@orchestrator.problem(grid=GRID, args="T([size // 4 // ranks * ranks], f32)")
def reduce_scatter(x):
    dist.reduce_scatter_tensor(out := x.new_empty(len(x) // dist.get_world_size()), x)
    return out
"""
_SLOWEST_RANK = "3"


def theirs(build, name, ranks, size):
    """The time in microseconds and the bus bandwidth. A row ends with time, algbw, busbw and errors, twice."""
    command = [build / f"{name}_perf", "-b", str(size), "-e", str(size), "-t", str(ranks), "-g", "1", "-d", "float"]
    command += ["-w", "20", "-n", "50", "-a", _SLOWEST_RANK]
    libraries = [Path(torch.__file__).parents[1] / "nvidia/nccl/lib", os.environ.get("LD_LIBRARY_PATH")]
    env = os.environ | {"NCCL_SOCKET_IFNAME": "=lo", "LD_LIBRARY_PATH": ":".join(map(str, filter(None, libraries)))}
    done = subprocess.run(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stdout}")
    output, ours = done.stdout, "{}{:02}{:02}".format(*torch.cuda.nccl.version())
    if (loaded := re.search(r"nccl-library=(\d+)", output)) and loaded[1] != ours:
        sys.exit(f"{command[0]} loads NCCL {loaded[1]}, and PyTorch {ours}. Build it with NCCL_HOME set to PyTorch's.")
    row = next(words for words in map(str.split, output.splitlines()) if words and words[0].isdecimal())
    time_us, _, bus_gb_per_s, _ = row[-4:] if name == "all_reduce" else row[-8:-4]
    return float(time_us), float(bus_gb_per_s)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the folder that holds all_reduce_perf")
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--mebibytes", type=int, nargs="+", default=[1, 16, 256])
    parser.add_argument("--within-pct", type=float, default=10)
    args, overrides = parser.parse_known_args()
    if not (args.build / "all_reduce_perf").is_file():
        parser.error(f"{args.build} has no all_reduce_perf")
    with tempfile.TemporaryDirectory() as folder:
        sizes = [size << 20 for size in args.mebibytes]
        Path(folder, "problems.py").write_text(PROBLEMS.format(ranks=args.ranks, sizes=sizes))
        sweep = start(folder, "suite=problems", "suite.path=problems.py", "backend=eager", *overrides, cold=True)
        done = finish(sweep, timeout=None)
        found = {(problem_name(row["op"]), axes_of(row["op"], row["args"])["size"]): row for row in rows(folder)}
    if done.returncode or not all(row["candidate_us"] for row in found.values()):
        sys.exit(f"The sweep did not time every case. It needs {args.ranks} free GPUs.\n{done.stdout}{done.stderr}")
    print(f"{'':<16}{'MiB':>6}{'us':>10}{'nccl-tests':>12}{'bus GB/s':>10}{'nccl-tests':>12}{'difference':>12}")
    differences = []
    for (name, size), row in sorted(found.items()):
        time_us, bus_gb_per_s = theirs(args.build, name, args.ranks, size)
        differences.append(row["candidate_us"] / time_us - 1)
        figures = f"{row['candidate_us']:>10.1f}{time_us:>12.1f}{row['bus_gb_per_s']:>10.2f}{bus_gb_per_s:>12.2f}"
        print(f"{name:<16}{size >> 20:>6}{figures}{differences[-1]:>+12.1%}")
    return 100 * max(map(abs, differences)) > args.within_pct


if __name__ == "__main__":
    sys.exit(main())
