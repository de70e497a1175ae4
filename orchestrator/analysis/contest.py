"""Several runs side by side: which backend is best at each operator."""

from collections import defaultdict
from statistics import geometric_mean
from typing import Any

from orchestrator.errors import Exit, UserError
from orchestrator.lake.reader import Reader
from orchestrator.lake.runs import Run
from orchestrator.records import FAILURES


def labels(runs: list[Run]) -> list[str]:
    backends = [run.backend for run in runs]
    return [name if backends.count(name) == 1 else f"{name} {run.id}" for name, run in zip(backends, runs, strict=True)]


def contest(reader: Reader, runs: list[Run], by: str) -> list[dict[str, Any]]:
    """A row for each `op` or `family`. Its speedups are over the cases that all of its entrants timed.

    An entrant is a run that timed any of its cases. One with a failure there cannot be the best.
    """
    if any(run.conditions.mismatch(runs[0].conditions) for run in runs):
        raise UserError(
            "These runs cannot be set side by side: their GPU models, methods or cache modes differ.", Exit.NOTHING
        )
    speedups: dict[str, dict[str, dict[str, float]]] = defaultdict(lambda: defaultdict(dict))
    called: dict[tuple[str, str], float] = {}  # By label and case.
    failed: dict[str, dict[str, int]] = defaultdict(lambda: dict.fromkeys(labels(runs), 0))
    for label, run in zip(labels(runs), runs, strict=True):
        for row in reader.read(
            "measurements", [run.id], [by, "case_id", "status", "speedup", "call_speedup"]
        ).to_pylist():
            if row["speedup"]:
                speedups[row[by]][label][row["case_id"]] = row["speedup"]
                if row["call_speedup"] and run.gpu_name:
                    called[label, row["case_id"]] = row["call_speedup"]
            elif row["status"] in FAILURES:
                failed[row[by]][label] += 1
    rows = []
    for key in sorted(speedups.keys() | failed.keys()):
        entrants = speedups[key]
        shared = set.intersection(*map(set, entrants.values())) if entrants else set()
        means = {label: geometric_mean(found[case] for case in shared) for label, found in entrants.items() if shared}
        sound = {label: mean for label, mean in means.items() if not failed[key][label]}
        best = max(sound, key=sound.__getitem__, default=None)
        best = "eager" if best and sound[best] < 1 else best
        call_means = {
            label: geometric_mean(called[label, case] for case in shared)
            for label in means
            if all((label, case) in called for case in shared)
        }
        figures = {"speedup": means, "call_speedup": call_means, "failed": failed[key], "best": best}
        rows.append({by: key, "cases": len(shared), **figures})
    return rows
