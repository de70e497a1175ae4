"""Upgrades what older formats stored, as it is read, so that the code above the lake sees only today's format.

Files are never rewritten, and `query` shows them as they are. A column that a part lacks reads as null, which needs no
upgrade wherever null already means "not known". The tables `levels` and `acceptances` can be upgraded only by looking
at other runs, so levels.py does that as it reads them.

Format 1 timed every GPU cold, and timed no calls from Python. Format 2 accepted the failures of a suite's first run.
"""

import json
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.config import TRITON_BACKEND
from orchestrator.records import CacheMode

_HOST_TIMES = ("reference_host_us", "candidate_host_us")


@dataclass(frozen=True)
class RunTraits:
    """How a run was measured and judged, whichever format it was written in."""

    timed: bool
    cache: str | None  # The CacheMode, if it timed on a GPU.
    timer: str  # `measure.timer`
    tolerance: str  # `measure.tolerance`
    plans_launches: bool  # Whether `apply`'s fast path can launch its kernels.
    times_calls: bool  # Whether its timing includes calls made from Python.
    accepts_first_failures: bool  # Whether its failures count as accepted, if it is the first run of its suite.


def run_traits(start: dict[str, Any], config: dict[str, Any]) -> RunTraits:
    """Reads a run's traits from its first event and its config, and fills in those that its format did not store."""
    measure = {"timer": "auto", "tolerance": "strict"} | config["measure"]
    timed = measure["timing"] and not config["cluster"]["simulate"]
    cache = start["cache"]
    if not cache and timed and start["gpu_name"]:
        cache = CacheMode.COLD.value
    is_triton = config["backend"].get("_target_") == TRITON_BACKEND
    return RunTraits(
        timed=timed,
        cache=cache,
        timer=measure["timer"],
        tolerance=measure["tolerance"],
        plans_launches=bool(json.loads(start["environment"]).get("plans_launches", is_triton)),
        times_calls=start["schema_version"] >= 2,
        accepts_first_failures=start["schema_version"] <= 2,
    )


def columns_to_read(columns: list[str]) -> list[str]:
    """The stored columns that `upgrade_rows` needs in order to give these."""
    if "schema_version" not in columns and any(name in columns for name in _HOST_TIMES):
        return [*columns, "schema_version"]
    return columns


def upgrade_rows(rows: pa.Table) -> pa.Table:
    """Blanks the host times of format 1. They were taken while CUPTI was tracing, which doubled them."""
    for at, name in enumerate(rows.column_names):
        if name in _HOST_TIMES:
            rows = rows.set_column(at, name, pc.if_else(pc.equal(rows["schema_version"], 1), None, rows[name]))
    return rows
