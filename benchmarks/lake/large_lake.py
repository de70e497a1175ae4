"""How quickly the reading verbs answer on a year of nightly runs of the whole corpus's size.

python -m benchmarks.lake.large_lake FOLDER [--runs 365] [--parts 90]
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from harness.lakes import Synthetic, cases

CASES = 18_208


def generate(path, runs, parts, count=CASES):
    """Each run is a copy of one, with noise of its own, cut into as many parts as a six-minute sweep leaves."""
    seed, lake = Synthetic(path / "seed"), Synthetic(path / "lake")
    samples = {f"{side}_samples_us": np.linspace(1, 2, 12).tolist() for side in ("reference", "candidate")}
    seed.add(cases(count, [f"aten.op{at}.default" for at in range(180)]), lambda row: samples)
    template = {table: seed.reader().read(table) for table in ("cases", "measurements")}
    noise = np.random.default_rng(0)
    for _ in range(runs):
        run_id = lake.add([], cases=count)  # its events; the tables are written over below
        for table, rows in template.items():
            changed = {"run_id": pa.repeat(run_id, count)}
            if table == "measurements":
                factor = np.exp(noise.normal(0, 0.01, count))
                changed |= {name: pc.multiply(rows[name], factor) for name in ("reference_us", "candidate_us")}
            rows = pa.table({name: changed.get(name, rows[name]) for name in rows.column_names}, rows.schema)
            size = -(-count // (parts if table == "measurements" else 1))
            for part, start in enumerate(range(0, count, size)):
                lake.write(table, run_id, rows.slice(start, size), part)
        (events,) = (path / "lake/runs").glob(f"*/{run_id}-*")
        for part, event in enumerate(pq.ParquetFile(events).read().to_batches(1)):  # a file for each, as a sweep leaves
            lake.write("runs", run_id, pa.Table.from_batches([event]), part)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the lake is made, or was made before")
    parser.add_argument("--runs", type=int, default=365)
    parser.add_argument("--parts", type=int, default=90)
    args = parser.parse_args()
    if not (args.folder / "lake").exists():
        generate(args.folder, args.runs, args.parts)
    for verb in (["runs"], ["report"], ["compare", "previous", "latest"]):
        command = [sys.executable, "-m", "orchestrator", *verb, f"lake.uri={args.folder / 'lake'}"]
        walls, peak = [], 0
        for _ in range(3):
            started = time.monotonic()
            _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
            walls.append(time.monotonic() - started)
            peak = max(peak, usage.ru_maxrss)
        print(
            f"{verb[0]}: median {np.median(walls):.2f} s, {peak / 1e3:.0f} MB, exit {os.waitstatus_to_exitcode(status)}"
        )


if __name__ == "__main__":
    main()
