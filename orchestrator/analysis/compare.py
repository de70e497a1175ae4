"""Two runs, case by case, rolled up by operator and by model."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.analysis import noise, verdicts
from orchestrator.analysis.verdicts import Finding, Noise, Row, Verdict
from orchestrator.errors import Exit
from orchestrator.lake.reader import Reader
from orchestrator.lake.runs import Run, earlier_alike, second_measurements

HISTORY_RUNS = 8
_TIMES = ["candidate_us", "reference_us"]
_COLUMNS = ["case_id", "op", "args", "models", "status", "reason", "flags", "timer", "speedup", "speedup_high", *_TIMES]
_COLUMNS += ["gpu_uuid", "host"]
_UNCOMPARED = (Verdict.MISSING, Verdict.NOT_COMPARABLE, Verdict.NEW)
CASES = pa.schema(
    [(name, pa.string()) for name in ("case_id", "op", "args", "verdict", "side", "note")]
    + [("models", pa.list_(pa.string())), ("remeasured", pa.bool_())]
    + [(name, pa.float64()) for name in ("base_us", "new_us", "change", "reference_change")]
)


@dataclass(frozen=True)
class Comparison:
    base: Run
    new: Run
    changes: dict[str, tuple[Any, Any]]  # what differs between the runs themselves
    cases: list[Row]  # worst first, with the columns of CASES
    operators: list[Row]
    models: list[Row]
    counts: dict[str, int]
    suspects: list[str]  # ids of the cases that are worth measuring again, and have not been
    notes: list[str]
    unfinished: bool

    @property
    def exit_code(self) -> Exit:
        if self.unfinished:
            return Exit.INCOMPLETE
        if all(verdict in _UNCOMPARED for verdict, count in self.counts.items() if count):
            return Exit.NOTHING
        if self.counts[Verdict.NEWLY_FAILING]:
            return Exit.FAILED
        return Exit.REGRESSION if self.counts[Verdict.SLOWER] else Exit.CLEAN

    @property
    def headline(self) -> str:
        counts = ", ".join(f"{count:,} {verdict.replace('_', ' ')}" for verdict, count in self.counts.items() if count)
        outcome = {
            Exit.INCOMPLETE: "Unfinished",
            Exit.NOTHING: "Nothing can be compared",
            Exit.FAILED: "New failures",
            Exit.REGRESSION: "Regression",
        }.get(self.exit_code, "No regression")
        return f"{outcome}: {counts or 'no cases'}."


def compare(reader: Reader, base: Run, new: Run) -> Comparison:
    children = second_measurements(reader, new)
    before, after = _rows(reader, base), _rows(reader, new)
    again: dict[str, Row] = {}
    for child in children:
        again |= _rows(reader, child)
    ids = list(before | after)
    mismatch = base.conditions.mismatch(new.conditions)
    cases, suspects, slow = [], [], []
    for case_id, case_noise in zip(ids, _noise(reader, new, ids, before, after), strict=True):
        old, latest = before.get(case_id), after.get(case_id)
        finding = verdicts.judge(old, latest, case_noise, mismatch)
        if finding.verdict is Verdict.SLOWER:
            slow.append(after[case_id])
        remeasured = finding.suspect and case_id in again
        if remeasured:
            latest = again[case_id]
            finding = verdicts.confirm(finding, verdicts.judge(old, latest, case_noise, mismatch), latest)
        elif finding.suspect:
            suspects.append(case_id)
        cases.append(_case(old, latest, finding, remeasured))
    rank = {verdict: at for at, verdict in enumerate(Verdict)}
    cases.sort(key=lambda case: (rank[case["verdict"]], -abs(case["change"] or 0), case["op"], case["case_id"]))

    notes = [f"Times cannot be compared: {mismatch}."] if mismatch else []
    notes += _shared_gpu(slow, after.values())
    short = [(run, rows) for run, rows in ((base, before), (new, after)) if len(rows) < run.planned]
    for run, rows in short:
        notes.append(
            f"Run {run.id} is unfinished ({reader.state(run)}): it has {len(rows):,} of {run.planned:,} cases."
        )
    unconfirmed = [child for child in children[-1:] if suspects and reader.state(child) != "complete"]
    notes += [f"Run {child.id}, which was to measure the suspects again, is unfinished." for child in unconfirmed]
    found = Counter(case["verdict"] for case in cases)
    return Comparison(
        base,
        new,
        _changes(base, new),
        cases,
        _roll_up(cases, "op", lambda case: [case["op"]]),
        _roll_up(cases, "model", lambda case: case["models"]),
        {str(verdict): found[verdict] for verdict in Verdict},
        suspects,
        notes,
        unfinished=bool(unconfirmed) or any(run is new for run, _ in short),
    )


def _rows(reader: Reader, run: Run) -> dict[str, Row]:
    return {row["case_id"]: row for row in reader.read("measurements", [run.id], _COLUMNS).to_pylist()}


def _changes(base: Run, new: Run) -> dict[str, tuple[Any, Any]]:
    def facts(run: Run) -> dict[str, Any]:
        named = {"backend": "backend", "kernel digest": "backend_digest", "GPU": "gpu_name", "method": "method_version"}
        found = {name: run.start[key] for name, key in named.items()} | run.versions
        settings = {f"measure.{key}": value for key, value in run.config["measure"].items()} | {
            "seed": run.config["seed"]
        }
        return found | settings | {f"tags.{key}": value for key, value in run.tags.items()}

    before, after = facts(base), facts(new)
    return {key: (before.get(key), after.get(key)) for key in before | after if before.get(key) != after.get(key)}


def _noise(reader: Reader, new: Run, ids: list[str], before: dict[str, Row], after: dict[str, Row]) -> list[Noise]:
    old, latest = (
        np.array([rows[one]["reference_us"] if one in rows else None for one in ids], float) for rows in (before, after)
    )
    timers = Counter(row["timer"] for row in after.values() if row["timer"])
    pooled = noise.pooled(np.log(latest / old), np.nan_to_num(old), timers.most_common(1)[0][0] if timers else "")
    z = noise.critical_z(int(np.isfinite(latest / old).sum()))

    # History ends at the new run's start, so that a comparison reads the same on any later day.
    history = earlier_alike(reader, new, HISTORY_RUNS)
    candidate, reference = np.full((2, len(history), len(ids)), np.nan)
    wanted = pa.array(ids, pa.string())
    for at, run in enumerate(history):
        table = reader.read("measurements", [run.id], ["case_id", *_TIMES])
        table = table.take(pc.index_in(wanted, table["case_id"]))
        candidate[at], reference[at] = (table[name].to_numpy() for name in _TIMES)
    code = [(run.backend_digest, run.versions) for run in history]
    changed = np.array([first != second for first, second in itertools.pairwise(code)], bool)
    series = (candidate, pooled), (reference, pooled), (candidate / reference, math.sqrt(2) * pooled)
    own = (np.maximum(least, noise.historical(times, changed)) for times, least in series)
    return [Noise(z, *deviations) for deviations in zip(*(found.tolist() for found in own), strict=True)]


def _case(old: Row | None, latest: Row | None, finding: Finding, remeasured: bool) -> Row:
    known = latest or old or {}
    case = {name: known[name] for name in ("case_id", "op", "args", "models")}
    case |= {"verdict": str(finding.verdict), "side": finding.side, "note": finding.note, "remeasured": remeasured}
    case |= {"base_us": old and old["candidate_us"], "new_us": latest and latest["candidate_us"]}
    case |= {"change": None, "reference_change": None}
    if old and latest and old["speedup"] and latest["speedup"] and finding.verdict is not Verdict.NOT_COMPARABLE:
        case["change"], case["reference_change"] = (latest[name] / old[name] - 1 for name in _TIMES)
    return case


def _roll_up(cases: list[Row], name: str, keys: Callable[[Row], list[str]]) -> list[Row]:
    groups = defaultdict(list)
    for case in cases:
        for key in keys(case):
            groups[key].append(case)
    rows = []
    for key, members in groups.items():
        counts = Counter(case["verdict"] for case in members)
        changes = [math.log1p(case["change"]) for case in members if case["change"] is not None]
        change = math.expm1(sum(changes) / len(changes)) if changes else None
        rows.append({name: key, "cases": len(members), "change": change} | {str(v): counts[v] for v in Verdict})
    return sorted(rows, key=lambda row: (-row["newly_failing"], -row["slower"], -(row["change"] or 0), row[name]))


def _shared_gpu(slow: list[Row], everything: Iterable[Row]) -> list[str]:
    if len(slow) < 3:
        return []
    timed = Counter((row["gpu_uuid"], row["host"]) for row in everything if row["speedup"])
    (uuid, host), count = Counter((row["gpu_uuid"], row["host"]) for row in slow).most_common(1)[0]
    share = timed[uuid, host] / timed.total()
    if not uuid or count < 0.8 * len(slow) or share > 0.6:
        return []
    ops = len({row["op"] for row in slow})
    return [
        f"{count:,} of the {len(slow):,} cases that ran slower, in {ops} operators, were on one GPU, which timed "
        f"{share:.0%} of the run: {uuid} on {host}. Check that card."
    ]
