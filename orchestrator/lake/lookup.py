"""Finds the runs that belong with another: its baseline, its series, its second measurements, or the one to resume."""

import itertools
from dataclasses import dataclass, replace

from orchestrator.errors import UserError
from orchestrator.lake.names import ACCEPTED, LATEST, PREVIOUS, RunName
from orchestrator.lake.reader import Reader
from orchestrator.lake.runs import Conditions, Run
from orchestrator.records import METHOD_VERSION, CacheMode

TRUNKS = ("main", "master")  # the branches whose accepted levels others are held to
_BETTER_BASELINE_WITHIN = 16  # sweeps, once one with most of the cases is found
# How far back a search goes when finding nothing does no harm, so that it costs the same in any lake.
_RECENT_RUNS = 256


def second_measurements(reader: Reader, run: Run) -> list[Run]:
    """The runs that measured this one's suspects again, oldest first."""
    return [other for other in reader.later_than(run) if other.parent_id == run.id]


def earlier_alike(reader: Reader, run: Run, count: int) -> list[Run]:
    """The latest sweeps before a run that have its backend and whose times compare with its own, oldest first."""
    alike = (other for other in reader.sweeps(run) if same_series(other, run))
    return list(itertools.islice(alike, count))[::-1]


def same_series(first: Run, second: Run) -> bool:
    """Whether two runs have one backend and comparable times. Software may differ, so an upgrade shows."""
    return first.backend == second.backend and not first.conditions.mismatch(second.conditions)


def series(reader: Reader, name: RunName) -> list[list[Run]]:
    """The complete sweeps that pass some filters, oldest first, in a list for each backend, conditions and branch."""
    found: dict[tuple[str, Conditions, str | None], list[Run]] = {}
    for run in reader.runs.values():
        if run.complete and not run.parent_id and name.admits(run):
            found.setdefault((run.backend, run.conditions, run.branch), []).append(run)
    return list(found.values())


def noise_history(reader: Reader, run: Run, branch: str | None, count: int) -> list[Run]:
    """The sweeps before a run that show how its cases move by chance, oldest first. Reruns of a few cases do not."""
    recent = itertools.islice(reader.sweeps(run), _RECENT_RUNS)
    alike = (other for other in recent if same_series(other, run) and other.branch == branch and other.timed)
    whole = (other for other in alike if other.complete and 2 * other.planned >= run.planned)
    return list(itertools.islice(whole, count))[::-1]


def to_resume(reader: Reader, text: str) -> Run:
    """Finds the run for `resume=`, where `latest` skips runs that are complete or still being written."""
    name, newest = RunName.parse(text), reader.find(text)
    if name.word != LATEST:
        return newest
    last_sitting = {run.parent_id or run.id: run for run in reader.runs.values()}  # a second measurement, or the sweep
    unfinished = [run for run in reader.sweeps() if name.admits(run) and not last_sitting[run.id].complete]
    stopped = [run for run in unfinished if reader.state(last_sitting[run.id]) != "running"]
    if len(stopped) > 1 and stopped[0].id != newest.id:
        choices = ", ".join(f"resume={run.id} ({run.backend}, {run.planned:,} cases)" for run in stopped[:5])
        raise UserError(f"{len(stopped)} runs are unfinished, and the latest run is none of them. Name one: {choices}.")
    return (stopped or unfinished or [newest])[0]


@dataclass(frozen=True)
class Needs:
    """What a sweep asks of its baseline."""

    backend: str
    case_ids: frozenset[str]
    timed: bool
    conditions: Conditions | None = None  # unknown until a worker has started; any will do till then
    before: Run | None = None
    without_warm: bool = False


def baseline_for(reader: Reader, name: RunName, needs: Needs) -> Run | None:
    """For `baseline=`, `latest` is the newest complete sweep of this backend and GPU model that has these cases.

    If none has them all, as when the suite has grown, it is the one that has most. A filter on the backend or the GPU
    takes the place of the sweep's own.
    """
    best, best_fit = None, (False, 0)
    patience = _BETTER_BASELINE_WITHIN
    for run in reader.sweeps(needs.before):
        if not (run.complete and name.admits(run) and _serves(run, name, needs)):
            continue
        comparable = run.timed == needs.timed and not (needs.conditions and run.conditions.mismatch(needs.conditions))
        if _fit(min(run.planned, len(needs.case_ids)), comparable, needs) > best_fit:  # saves reading its plan
            planned = reader.read("cases", [run.id], ["case_id"])["case_id"].to_pylist()
            fit = _fit(len(needs.case_ids.intersection(planned)), comparable, needs)
            best, best_fit = (run, fit) if fit > best_fit else (best, best_fit)
        patience -= best_fit[0] and not run.changed_since  # Any number of those may follow a whole sweep.
        if best_fit == (True, len(needs.case_ids)) or not patience:
            break
    if best and name.word == PREVIOUS:
        return baseline_for(reader, RunName(LATEST, name.filters), replace(needs, before=best))
    return best


def baseline_modes(reader: Reader, name: RunName, needs: Needs, branch: str | None) -> dict[str, str]:
    """For each GPU model, the cache mode that a sweep must use to be compared with its baseline there.

    The model is not known until a worker has started, and that worker has to be told its mode.
    """
    if not (name.relative or name.word == ACCEPTED):
        base = reader.find(name.word).conditions
        return {base.gpu_name: base.cache} if base.gpu_name and base.cache else {}
    recent = itertools.islice(reader.sweeps(needs.before), _RECENT_RUNS)
    # A warm run is an experiment, which a job takes up only by asking for it.
    usable = [run for run in recent if run.complete and run.conditions.cache in (CacheMode.STEADY, CacheMode.COLD)]
    modes = {}
    for gpu in {run.gpu_name for run in usable if run.gpu_name}:
        if name.word == ACCEPTED:
            branches = {name.filters["branch"]} if name.filters else {*TRUNKS, branch, None}
            alike = [run for run in usable if (run.gpu_name, run.backend) == (gpu, needs.backend)]
            ours = [run for run in alike if run.branch in branches]
            # The mode changes only with a judged run. Otherwise any rerun by hand would discard the levels.
            judged = [run for run in ours if reader.has("levels", run)]
            found = judged[:1] or [run for run in ours if run.conditions.cache == CacheMode.COLD]
        else:
            any_mode = replace(needs, conditions=Conditions(gpu, METHOD_VERSION), without_warm=True)
            found = list(filter(None, [baseline_for(reader, name, any_mode)]))
        if found and (mode := found[0].conditions.cache):
            modes[gpu] = mode
    return modes


def _serves(run: Run, name: RunName, needs: Needs) -> bool:
    if needs.without_warm and run.conditions.cache == CacheMode.WARM:
        return False
    backend = "backend" in name.filters or run.backend == needs.backend
    return backend and ("gpu" in name.filters or not needs.conditions or run.gpu_name == needs.conditions.gpu_name)


def _fit(shared: int, comparable: bool, needs: Needs) -> tuple[bool, int]:
    """Times that compare, for at least half of the cases, count for more than having every case."""
    return comparable and 2 * shared >= len(needs.case_ids), shared
