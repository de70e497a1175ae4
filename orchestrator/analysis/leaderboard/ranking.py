"""Which of several runs is fastest on each case. A lead that noise could explain is a tie."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import median
from typing import Any, NamedTuple

from orchestrator.analysis.noisy import read_usable
from orchestrator.analysis.roofline import rates
from orchestrator.lake.reader import Reader
from orchestrator.lake.runs import Run
from orchestrator.records import VERDICTS, Status

EAGER = "eager"
# How far a time moves between two runs by chance: on a GPU, and wherever a CPU sets the pace.
DEVICE_NOISE, HOST_NOISE = 0.02, 0.15
_MIN_LEAD_US = 0.1
_COLUMNS = ["case_id", "op", "args", "models", "status", "reason", "flags", "bytes", "flops"]
_COLUMNS += ["reference_us", "candidate_us", "speedup", "speedup_low", "speedup_high"]
_COLUMNS += ["reference_call_us", "candidate_call_us", "call_speedup", "call_speedup_low", "call_speedup_high"]


@dataclass(frozen=True)
class LeaderboardEntry:
    """One run's result for one case. It has times only if it earned a speedup."""

    status: str
    reason: str | None = None
    flags: list[str] = field(default_factory=list)
    time_us: float | None = None
    gb_per_s: float | None = None
    tflop_per_s: float | None = None
    speedup: float | None = None
    call_us: float | None = None
    call_speedup: float | None = None


@dataclass(frozen=True)
class CaseRanking:
    case_id: str
    op: str
    args: str
    models: list[str]
    bytes: int | None
    entries: dict[str, LeaderboardEntry]  # By label.
    winners: list[str]  # On the device, the fastest first. Several are a tie.
    call_winners: list[str]  # Likewise from Python, if every entrant was timed so.

    @property
    def timed(self) -> set[str]:
        """The entrants that have a time."""
        return {label for label, entry in self.entries.items() if entry.time_us}


class _Time(NamedTuple):
    us: float
    speedup: float  # Over the eager that was timed beside it.
    doubt: float = 0.0  # Half the width of that speedup's interval, as a share of it.


def rank_cases(reader: Reader, runs: Mapping[str, Run]) -> list[CaseRanking]:
    """Ranks some labelled runs on each case that any of them passed or failed."""
    by_case: dict[str, dict[str, dict[str, Any]]] = {}
    for label, run in runs.items():
        for row in read_usable(reader, [run.id], _COLUMNS).to_pylist():
            by_case.setdefault(row["case_id"], {})[label] = row
    gpus = {run.gpu_name for run in runs.values()}
    judged = (rows for rows in by_case.values() if any(row["status"] in VERDICTS for row in rows.values()))
    return [_rank_case(rows, gpus) for rows in judged]


def _rank_case(rows: dict[str, dict[str, Any]], gpus: set[str | None]) -> CaseRanking:
    one_model, on_gpus = len(gpus) == 1, None not in gpus
    first = max(rows.values(), key=lambda row: row["bytes"] or 0)
    if one_model and not rows.get(EAGER, {}).get("speedup") and (eager := _eager_row(rows)):
        rows = rows | {EAGER: eager}
    timed = {label: row for label, row in rows.items() if row["speedup"]}
    device = {label: _time(row, "candidate_us", "speedup") for label, row in timed.items()}
    has_calls = on_gpus and all(row["call_speedup"] for row in timed.values())
    calls = {label: _time(row, "candidate_call_us", "call_speedup") for label, row in timed.items() if has_calls}
    return CaseRanking(
        *(first["case_id"], first["op"], first["args"], first["models"] or [], first["bytes"]),
        entries={label: _entry(row, on_gpus) for label, row in rows.items()},
        winners=_unbeaten(device, DEVICE_NOISE if on_gpus else HOST_NOISE, one_model),
        call_winners=_unbeaten(calls, HOST_NOISE, one_model),
    )


def _eager_row(rows: dict[str, dict[str, Any]]) -> dict[str, Any] | None:
    """Makes eager's row from the times that every run takes of it, so that it needs no run of its own."""
    timed = [row for row in rows.values() if row["speedup"]]
    if not timed:
        return None
    call_times = [row["reference_call_us"] for row in timed if row["reference_call_us"]]
    row = dict.fromkeys(_COLUMNS) | {name: timed[0][name] for name in ("bytes", "flops")}
    row |= {"status": Status.PASSED, "speedup": 1.0, "candidate_us": median(one["reference_us"] for one in timed)}
    return row | ({"call_speedup": 1.0, "candidate_call_us": median(call_times)} if call_times else {})


def _entry(row: dict[str, Any], on_gpus: bool) -> LeaderboardEntry:
    verdict = row["status"], row["reason"], row["flags"] or []
    if not row["speedup"]:
        return LeaderboardEntry(*verdict)
    time_us, call_speedup = row["candidate_us"], row["call_speedup"] if on_gpus else None
    call_us = row["candidate_call_us"] if call_speedup else None
    gb_per_s, tflop_per_s = rates(row["bytes"], row["flops"], time_us).values()
    return LeaderboardEntry(*verdict, time_us, gb_per_s, tflop_per_s, row["speedup"], call_us, call_speedup)


def _time(row: dict[str, Any], time: str, speedup: str) -> _Time:
    low, high = row[f"{speedup}_low"], row[f"{speedup}_high"]
    return _Time(row[time], row[speedup], math.sqrt(high / low) - 1 if low and high else 0.0)


def _unbeaten(times: dict[str, _Time], noise: float, one_model: bool) -> list[str]:
    def beats(first: _Time, second: _Time) -> bool:
        lead = second.us / first.us
        if one_model:  # A lead that eager shares is that of a better GPU or a quieter moment, not of a better kernel.
            lead = min(lead, first.speedup / second.speedup)
        return lead - 1 > max(noise, math.hypot(first.doubt, second.doubt)) and second.us - first.us > _MIN_LEAD_US

    unbeaten = (label for label, own in times.items() if not any(beats(other, own) for other in times.values()))
    return sorted(unbeaten, key=lambda label: times[label].us)
