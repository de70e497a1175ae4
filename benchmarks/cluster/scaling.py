"""How well the scheduler keeps workers busy, and what the driver can carry. Needs no GPU.

python -m benchmarks.cluster.scaling [--parts real simulated driver] --rows ROWS --costs MEASUREMENTS
"""

import argparse
import contextlib
import heapq
import random
import subprocess
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pyarrow.dataset as ds

from benchmarks.sweeps import corpus_cases, write_suite
from harness.helpers import ONE_CPU, case, finish, kernels, rows, run, start, suite, vectors
from orchestrator.actors.worker import SLICE_S
from orchestrator.records import Case, Status
from orchestrator.scheduling.scheduler import Scheduler

PARTS = ["real", "simulated", "driver"]
# The driver handles one answer at a time. What an answer costs it is measured; a row and the network are assumed.
ROW_S, LATENCY_S = 0.00005, 0.002


def real(folder):
    """Eight real workers. Each kernel call sleeps for 2 to 200 ms, and a case makes four."""
    sleep = "time.sleep(min(0.2, 0.002 + random.Random(x.numel()).expovariate(40)))\n"
    ops = ("neg", "abs", "sin", "exp")
    backend = kernels(folder, "import random", **{op: f"{sleep}return x.{op}()" for op in ops})
    cases = suite(folder, [found for op in ops for found in vectors(op, range(100, 700))])
    assert run(folder, *backend, *cases, "cluster=8xA100", "cluster.simulate=true").returncode == 0
    found = rows(folder)
    starts = [row["measured_at"].timestamp() for row in found]
    span = max(began + row["wall_s"] for began, row in zip(starts, found, strict=True)) - min(starts)
    busy = sum(row["wall_s"] for row in found) / 8 / span
    print(f"real Ray, 8 workers, {len(found):,} cases in {span:.0f} s: {busy:.1%} busy")


def cost_of_a_call(folder, calls=4000):
    """The driver's CPU time, over all its threads, in a sweep where each case is a shard of its own."""
    spent = []
    for count in (1, calls + 1):
        cases = suite(folder, [case(f"absent.op{at}.default", "T([1], f32)") for at in range(count)])
        process = start(folder, "backend=eager", *cases, *ONE_CPU, stdout=subprocess.DEVNULL)
        spent.append(watch(process)[0])
    return (spent[1] - spent[0]) / calls


def watch(process):
    """A driver's own CPU time and peak memory, once it has ended with nothing measured."""
    watched, peak, cpu_s = psutil.Process(process.pid), 0, 0.0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak, cpu_s = max(peak, watched.memory_info().rss), sum(watched.cpu_times()[:2])
        time.sleep(0.05)
    assert finish(process).returncode == 4
    return cpu_s, peak


def efficiency(cases, cost_s, workers, call_s):
    """The real scheduler, against a simulated clock."""
    scheduler, now, answers = Scheduler(cases), 0.0, []
    for slot in range(workers):
        scheduler.join(slot, f"gpu{slot}")
    while scheduler.remaining:
        for slot in scheduler.idle():
            if shard := scheduler.assign(slot):
                done, spent = [], 0.0
                for given in shard.cases:
                    if spent <= SLICE_S:
                        done.append(Status.PASSED)
                        spent += cost_s[given.id]
                heapq.heappush(answers, (now + LATENCY_S + spent, slot, done))
        ready, slot, done = heapq.heappop(answers)
        now = max(now, ready) + call_s + ROW_S * len(done)
        scheduler.finish(slot, done)
    return sum(cost_s.values()) / workers / now


def simulated(folder, costs):
    """`costs` is a Parquet file or folder with a real run's `op`, `family` and `wall_s`."""
    measured = ds.dataset(costs).to_table(["op", "family", "wall_s"]).to_pylist()
    call_s = cost_of_a_call(folder)
    print(f"an answer costs the driver {call_s * 1e3:.1f} ms")
    for copies in (1, 10):
        found = measured * copies
        random.Random(0).shuffle(found)
        cases = [Case(str(at), row["op"], "", row["family"]) for at, row in enumerate(found)]
        cost_s = {str(at): row["wall_s"] for at, row in enumerate(found)}
        figures = ", ".join(f"{n}: {efficiency(cases, cost_s, n, call_s):.1%}" for n in (8, 32, 64, 128, 256, 512))
        print(f"simulated, {len(cases):,} cases, by workers: {figures}")


def driver(folder, corpus):
    """Workers that decline every case at once leave the driver as the limit."""
    cases = corpus_cases(corpus)
    backend = kernels(folder, unused="pass")
    for copies in (1, 10):
        distinct = [replace(one, args=one.args.replace("((", f"(({n}, ", 1)) for n in range(copies) for one in cases]
        write_suite(folder / "rows.csv", distinct)
        lake = folder / f"lake{copies}"
        process = start(folder, *backend, "suite=file", "suite.path=rows.csv", "cluster=cpu", f"lake.uri={lake}")
        began = time.monotonic()
        cpu_s, peak = watch(process)
        wall_s = time.monotonic() - began
        count = ds.dataset(lake / "measurements").count_rows()
        first, last = sorted(ds.dataset(lake / "runs").to_table()["occurred_at"].to_pylist())
        print(
            f"driver, {count:,} cases: {wall_s:.0f} s in all, {cpu_s:.1f} s of CPU, {peak / 1e6:.0f} MB, "
            f"{count / (last - first).total_seconds():,.0f} rows a second, {len(list(lake.rglob('*.parquet')))} files"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rows", help="the corpus, for `driver`")
    parser.add_argument("--costs", help="the measurements of a run, for `simulated`")
    args = parser.parse_args()
    for part in args.parts:
        with tempfile.TemporaryDirectory() as folder:
            if part == "real":
                real(Path(folder))
            elif part == "simulated":
                simulated(Path(folder), args.costs)
            else:
                driver(Path(folder), args.rows)


if __name__ == "__main__":
    main()
