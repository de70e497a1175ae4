"""Synthetic lakes, in real Parquet.

    lake = Synthetic(tmp_path)
    base = lake.add(cases(200))                          # returns the run's id
    lake.add(cases(200), change=lambda row: {"candidate_us": row["candidate_us"] * 1.1}, tags={"night": "2"})

`cases` gives rows of `measurements`; `change` returns the columns to overwrite in one. The speedup follows the times,
and a row that has not passed loses its times.
"""

import functools
import json
import math
import random
from collections import Counter
from dataclasses import asdict
from datetime import UTC, datetime, timedelta

from orchestrator.config import Config, MeasureConfig, OperatorsConfig, SuiteConfig
from orchestrator.lake import schema
from orchestrator.lake.reader import Reader
from orchestrator.lake.store import Store, folder
from orchestrator.lake.writer import serialise
from orchestrator.operators.families import family
from orchestrator.records import METHOD_VERSION

OPS = ("aten.relu.default", "aten.add.Tensor", "aten.mm.default", "aten._softmax.default")


def cases(count, ops=OPS):
    draw = random.Random(0)
    rows = []
    for at in range(count):
        op, reference_us = ops[at % len(ops)], math.exp(draw.gauss(3.1, 1.4)) + 1
        rows.append(
            {
                "case_id": f"c{at:016x}",
                "op": op,
                "args": f"((T([{at + 1}, 64], f16),), {{}})",
                "family": family(op),
                "models": [f"model{at % 7}"],
                "calls": 1 + at % 3,
                "status": "passed",
                "flags": [],
                "timer": "cupti",
                "reference_us": reference_us,
                "candidate_us": reference_us / 1.25,
                "bytes": int(reference_us * 1e6),
                "flops": int(reference_us * 3e8) if family(op) == "matmul" else None,
                "worker": at % 4,
                "gpu_uuid": f"GPU-{at // len(ops) % 4}",
                "host": "node",
                "wall_s": 0.02,
            }
        )
    return rows


def problem_cases(points):
    """A problem's rows, at points that have `tokens` and `hidden`. The kernel takes 1 ns an element, and eager 2."""
    rows = cases(len(points), ["problem.swiglu.forward"])
    for row, point in zip(rows, points, strict=True):
        axes, size = ", ".join(f"'{axis}': {value}" for axis, value in point.items()), point["tokens"] * point["hidden"]
        row["args"] = f"((T([{point['tokens']}, {point['hidden']}], bf16),), {{'_reference': 'ab', {axes}}})"
        row |= {"candidate_us": size / 1e3, "reference_us": size / 500, "bytes": 4 * size, "models": []}
    return rows


@functools.cache
def config(**measure):
    return json.dumps(asdict(Config(measure=MeasureConfig(**measure))))


def config_of(suite, **operators):
    return json.dumps(asdict(Config(suite=SuiteConfig(suite, "a.csv"), operators=OperatorsConfig(**operators))))


class Synthetic:
    first_day = datetime(2026, 1, 1, tzinfo=UTC)

    def __init__(self, path):
        self.path, self.store, self.uri, self.count = path, Store(str(path)), f"lake.uri={path}", 0

    def reader(self):
        return Reader(self.store)

    def add(self, rows, change=None, noise=0.005, written=None, versions=None, **start):
        """`written` leaves the run killed after that many rows. `start` overwrites columns of `runs`."""
        self.count += 1
        began = self.first_day + timedelta(days=self.count - 1)
        run_id, draw = f"r{began:%Y%m%d-%H%M%S}-{self.count:06x}", random.Random(self.count)
        shared = {
            "run_id": run_id,
            "backend": "triton",
            "backend_digest": "d1",
            "gpu_name": "H100",
            "method_version": METHOD_VERSION,
        }
        shared |= {name: start[name] for name in shared if name in start}
        measured = []
        for at, given in enumerate(rows):
            row = given | {
                name: given[name] * math.exp(draw.gauss(0, noise)) for name in ("reference_us", "candidate_us")
            }
            row |= shared | {"measured_at": began + timedelta(seconds=0.005 * at)} | ((change and change(row)) or {})
            if row["status"] != "passed":
                row |= {"reference_us": None, "candidate_us": None, "timer": None, "reason": row.get("reason") or "why"}
            elif row["candidate_us"]:
                speedup = row["reference_us"] / row["candidate_us"]
                row = {"speedup_low": speedup / 1.008, "speedup_high": speedup * 1.008} | row | {"speedup": speedup}
            measured.append(row)
        event = shared | {"suite": "sample", "cases": len(rows), "workers": 4, "tags": {}, "command": []}
        event |= {"copy_gb_per_s": 3000.0, "matmul_tflops": 700.0, "config": config()}
        event |= {
            "environment": json.dumps({"versions": {"torch": "2.11.0", "triton": "3.6.0"} | (versions or {})})
        } | start
        events = [event | {"event": "start", "occurred_at": began}]
        if written is None:
            closing = {"outcome": "complete", "statuses": Counter(row["status"] for row in measured), "wall_s": 60.0}
            events.append(event | closing | {"event": "finish", "occurred_at": began + timedelta(minutes=1)})
        plan = [row | {"model": model} for row in measured for model in row["models"]]
        for table, found in (("cases", plan), ("measurements", measured[:written]), ("runs", events)):
            self.write(table, run_id, schema.build(table, found))
        return run_id

    def write(self, table, run_id, rows, part=0):
        self.store.write(f"{folder(table, run_id)}/{run_id}-{part:05d}.parquet", serialise(rows))
