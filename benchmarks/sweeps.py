"""Runs the product as a user does, for the benchmarks that need a GPU."""

import csv
import random
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from orchestrator import suites
from orchestrator.config import OperatorsConfig, SuiteConfig
from orchestrator.lake.reader import Reader
from orchestrator.lake.store import Store
from orchestrator.suites import hub

H100_TB_PER_S = 3.35


@dataclass
class Swept:
    run_id: str
    rows: list
    wall_s: float
    exit_code: int
    stdout: str


def suite_path(rows):
    """ROWS on a benchmark's command line is a suite's path, or `backendbench` for the published dataset."""
    return hub.fetch() if rows == "backendbench" else str(rows)


def corpus_cases(rows):
    return suites.load(SuiteConfig("file", suite_path(rows)), OperatorsConfig()).cases


def sample(cases, count, seed=0):
    return random.Random(seed).sample(cases, min(count, len(cases)))


def write_suite(path, cases):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with Path(path).open("w", newline="") as file:
        lines = ((case.op, case.models[0] if case.models else "", case.args, case.calls) for case in cases)
        csv.writer(file).writerows([("operator name", "used in model", "args", "count"), *lines])
    return str(path)


def sweep(lake, rows, *overrides):
    suite = "suite=file", f"suite.path={suite_path(rows)}"
    command = [sys.executable, "-m", "orchestrator", f"lake.uri={lake}", *suite, *overrides]
    started = time.monotonic()
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    wall_s = time.monotonic() - started
    if done.returncode in (1, 2, 3):
        sys.exit(f"exit {done.returncode}: {' '.join(command)}")
    return Swept(*rows_of(lake, "latest"), wall_s, done.returncode, done.stdout)


def rows_of(lake, run):
    """A run's id, and its measurements."""
    reader = Reader(Store(str(lake)))
    run_id = reader.find(run).id
    return run_id, reader.read("measurements", [run_id]).to_pylist()


def total(rows, column):
    """A case that did not get that far has no value, and adds nothing."""
    return sum(row[column] or 0 for row in rows)


def show_bandwidth(rows, peak_tb_per_s=H100_TB_PER_S):
    timed = [row for row in rows if row["candidate_us"]]
    above = [row for row in timed if (row["bytes"] or 0) / row["candidate_us"] > peak_tb_per_s * 1e6]
    flagged = [row for row in above if {"below_floor", "overcounted"} & set(row["flags"])]
    print(f"{len(above):,} of {len(timed):,} timed cases are above {peak_tb_per_s} TB/s, {len(flagged):,} flagged")
