"""Typed runs, and the one place that decides which run a name or a baseline means."""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any

from orchestrator.config import TRITON_BACKEND
from orchestrator.errors import Exit, UserError, suggestion
from orchestrator.records import METHOD_VERSION, CacheMode

if TYPE_CHECKING:
    from orchestrator.lake.reader import Reader

LATEST, PREVIOUS, ACCEPTED = "latest", "previous", "accepted"
TRUNKS = ("main", "master")  # the branches whose accepted levels others are held to
_BETTER_BASELINE_WITHIN = 16  # sweeps, once one with most of the cases is found
_RECENT_RUNS = (
    256  # how far back a search goes when finding nothing does no harm, so that it costs the same in any lake
)


@dataclass(frozen=True)
class Conditions:
    """What a run's times depend on, other than the code being timed."""

    gpu_name: str | None
    method_version: int
    cache: str | None = None  # The mode of a GPU's timing. With None, no mode stands in the way of a comparison.

    def mismatch(self, other: "Conditions") -> str | None:
        """Why times taken under these conditions and under the other cannot be compared, if they cannot."""
        if self.gpu_name != other.gpu_name:
            return f"GPU {self.gpu_name or 'none'} against {other.gpu_name or 'none'}"
        if self.method_version != other.method_version:
            return f"method version {self.method_version} against {other.method_version}"
        if self.cache and other.cache and self.cache != other.cache:
            return f"measure.cache={self.cache} against {other.cache}"
        return None


@dataclass(frozen=True)
class Run:
    events: list[dict[str, Any]]  # its rows of the table `runs`, oldest first

    @property
    def start(self) -> dict[str, Any]:
        return self.events[0]

    @property
    def finish(self) -> dict[str, Any] | None:
        return self.events[-1] if self.events[-1]["event"] == "finish" else None

    @property
    def id(self) -> str:
        return self.start["run_id"]

    @property
    def parent_id(self) -> str | None:
        """The sweep whose suspects this run measured again."""
        return self.start["parent_run_id"]

    @property
    def started_at(self) -> datetime:
        return self.start["occurred_at"]

    @property
    def backend(self) -> str:
        return self.start["backend"]

    @property
    def backend_digest(self) -> str:
        return self.start["backend_digest"]

    @property
    def gpu_name(self) -> str | None:
        return self.start["gpu_name"]

    @cached_property
    def conditions(self) -> Conditions:
        # Before the mode was stored, every GPU was timed cold.
        cache = self.start["cache"] or (CacheMode.COLD.value if self.gpu_name and self.timed else None)
        return Conditions(self.gpu_name, self.start["method_version"], cache)

    @property
    def suite(self) -> str:
        return self.start["suite"]

    @property
    def planned(self) -> int:
        """How many cases it set out to measure."""
        return self.start["cases"]

    @property
    def command(self) -> list[str]:
        return self.start["command"]

    @property
    def complete(self) -> bool:
        return self.finish is not None and self.finish["outcome"] == "complete"

    @cached_property
    def config(self) -> dict[str, Any]:
        return json.loads(self.start["config"])

    @property
    def timed(self) -> bool:
        return self.config["measure"]["timing"] and not self.config["cluster"]["simulate"]

    @property
    def environment(self) -> dict[str, Any]:
        return json.loads(self.start["environment"])

    @property
    def plans_launches(self) -> bool:
        """Whether `apply`'s fast path can launch its kernels. Before this was stored, only Triton's had plans."""
        return bool(self.environment.get("plans_launches", self.config["backend"].get("_target_") == TRITON_BACKEND))

    @property
    def versions(self) -> dict[str, str | None]:
        return self.environment["versions"]

    @property
    def tags(self) -> dict[str, str]:
        return dict(self.events[-1]["tags"] or [])

    @property
    def branch(self) -> str | None:
        return self.tags.get("branch") or None


@dataclass(frozen=True)
class RunName:
    """A name as typed: `latest@branch:main` is the word `latest` and one filter."""

    word: str
    filters: dict[str, str]

    @classmethod
    def parse(cls, text: str) -> "RunName":
        word, *parts = re.split(r"@(?=[\w.-]+:)", text)
        filters = dict(part.removeprefix("tags.").split(":", 1) for part in parts)
        if "@" in word or not all(filters.values()) or len(filters) < len(parts):
            raise UserError(f"Cannot read '{text}'. Filters are written latest@KEY:VALUE, with each KEY once.")
        if filters and word not in (LATEST, PREVIOUS, ACCEPTED, ""):
            hint = suggestion(word, [LATEST, PREVIOUS, ACCEPTED])
            raise UserError(f"In '{text}', filters can follow only latest, previous or accepted.{hint}")
        if word == ACCEPTED and set(filters) - {"branch"}:
            raise UserError(f"In '{text}', the only filter of accepted is branch.")
        return cls(word, filters)

    @classmethod
    def of_filters(cls, words: list[str]) -> "RunName":
        """Filters that stand alone, each with or without its `@`."""
        return cls.parse("".join("@" + word.removeprefix(f"{LATEST}@").removeprefix("@") for word in words))

    def __str__(self) -> str:
        return self.word + "".join(f"@{key}:{value}" for key, value in self.filters.items())

    @property
    def relative(self) -> bool:
        """Whether it counts back from the newest run."""
        return self.word in (LATEST, PREVIOUS)

    def admits(self, run: Run) -> bool:
        return all(_has(run, key, value) for key, value in self.filters.items())


def _has(run: Run, key: str, value: str) -> bool:
    if key == "backend":
        return run.backend == value
    if key == "gpu":  # whole words of the model's name, so that H100 needs no quotes and A10 is not A100
        return f" {_words(value)} " in f" {_words(run.gpu_name or 'CPU')} "
    if key == "suite":
        return value in (run.suite, run.suite.rpartition("/")[2], run.config["suite"]["name"])
    return run.tags.get(key) == value


def _words(text: str) -> str:
    return " ".join(re.findall(r"[a-z0-9]+", text.lower()))


def sweeps(reader: "Reader", before: Run | None = None) -> Iterator[Run]:
    """Newest first. A run that only measured another's suspects again is not what anyone means by the latest."""
    return (run for run in reader.newest_first(before) if not run.parent_id)


def second_measurements(reader: "Reader", run: Run) -> list[Run]:
    """The runs that measured this one's suspects again, oldest first."""
    return [other for other in reader.later_than(run) if other.parent_id == run.id]


def find(reader: "Reader", text: str) -> Run:
    """The run that a name means to a reader: an id, a unique prefix of one, `latest` or `previous`."""
    name = RunName.parse(text)
    reader.require_runs()
    lake = f"The lake at {reader.store.shown}"
    if name.relative:
        for run in itertools.islice(filter(name.admits, sweeps(reader)), name.word == PREVIOUS, None):
            return run
        raise UserError(f"{lake} has no '{name}' run yet.", Exit.NOTHING)
    if name.word == ACCEPTED:
        raise UserError("'accepted' is not one run. It serves as baseline=accepted, and as BASE in `compare`.")
    found = sorted(run_id for run_id in reader.run_ids() if run_id.startswith(text))
    if not found:
        hint = suggestion(text, [LATEST, PREVIOUS, ACCEPTED]) or " `python -m orchestrator runs` lists them."
        raise UserError(f"{lake} has no run '{text}'.{hint}")
    if len(found) > 1:
        raise UserError(f"'{text}' fits {len(found)} runs, such as {found[-2]} and {found[-1]}. Give more of it.")
    if not (loaded := reader.load(found)):
        raise UserError(f"{lake} has files named after {found[0]}, but they hold another run.")
    return loaded[0]


def earlier_alike(reader: "Reader", run: Run, count: int) -> list[Run]:
    """The latest sweeps before a run that have its backend and whose times compare with its own, oldest first."""
    alike = (other for other in sweeps(reader, run) if same_series(other, run))
    return list(itertools.islice(alike, count))[::-1]


def same_series(first: Run, second: Run) -> bool:
    """Software versions are left out, so that an upgrade shows as a change."""
    return first.backend == second.backend and not first.conditions.mismatch(second.conditions)


def series(reader: "Reader", name: RunName) -> list[list[Run]]:
    """The complete sweeps that pass some filters, oldest first, in a list for each backend, conditions and branch."""
    found: dict[tuple[str, Conditions, str | None], list[Run]] = {}
    for run in reader.runs.values():
        if run.complete and not run.parent_id and name.admits(run):
            found.setdefault((run.backend, run.conditions, run.branch), []).append(run)
    return list(found.values())


def noise_history(reader: "Reader", run: Run, branch: str | None, count: int) -> list[Run]:
    """The sweeps before a run that show how its cases move by chance, oldest first. Reruns of a few cases do not."""
    recent = itertools.islice(sweeps(reader, run), _RECENT_RUNS)
    alike = (other for other in recent if same_series(other, run) and other.branch == branch and other.timed)
    whole = (other for other in alike if other.complete and 2 * other.planned >= run.planned)
    return list(itertools.islice(whole, count))[::-1]


def to_resume(reader: "Reader", text: str) -> Run:
    """For `resume=`, `latest` passes over runs that are complete or still being written."""
    name, newest = RunName.parse(text), find(reader, text)
    if name.word != LATEST:
        return newest
    last_sitting = {run.parent_id or run.id: run for run in reader.runs.values()}  # a second measurement, or the sweep
    unfinished = [run for run in sweeps(reader) if name.admits(run) and not last_sitting[run.id].complete]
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


def baseline_for(reader: "Reader", name: RunName, needs: Needs) -> Run | None:
    """For `baseline=`, `latest` is the newest complete sweep of this backend and GPU model that has these cases.

    If none has them all, as when the suite has grown, it is the one that has most. A filter on the backend or the GPU
    takes the place of the sweep's own.
    """
    best, best_fit = None, (False, 0)
    patience = _BETTER_BASELINE_WITHIN
    for run in sweeps(reader, needs.before):
        if not (run.complete and name.admits(run) and _serves(run, name, needs)):
            continue
        comparable = run.timed == needs.timed and not (needs.conditions and run.conditions.mismatch(needs.conditions))
        if _fit(min(run.planned, len(needs.case_ids)), comparable, needs) > best_fit:  # saves reading its plan
            planned = reader.read("cases", [run.id], ["case_id"])["case_id"].to_pylist()
            fit = _fit(len(needs.case_ids.intersection(planned)), comparable, needs)
            best, best_fit = (run, fit) if fit > best_fit else (best, best_fit)
        patience -= best_fit[0]
        if best_fit == (True, len(needs.case_ids)) or not patience:
            break
    if best and name.word == PREVIOUS:
        return baseline_for(reader, RunName(LATEST, name.filters), replace(needs, before=best))
    return best


def baseline_modes(reader: "Reader", name: RunName, needs: Needs, branch: str | None) -> dict[str, str]:
    """For each GPU model, the cache mode that a sweep must use to be compared with its baseline there.

    The model is not known until a worker has started, and that worker has to be told its mode.
    """
    if not (name.relative or name.word == ACCEPTED):
        base = find(reader, name.word).conditions
        return {base.gpu_name: base.cache} if base.gpu_name and base.cache else {}
    recent = itertools.islice(sweeps(reader, needs.before), _RECENT_RUNS)
    # A warm run is an experiment, which a job takes up only by asking for it.
    usable = [run for run in recent if run.complete and run.conditions.cache in (CacheMode.STEADY, CacheMode.COLD)]
    modes = {}
    for gpu in {run.gpu_name for run in usable if run.gpu_name}:
        if name.word == ACCEPTED:
            branches = {name.filters["branch"]} if name.filters else {*TRUNKS, branch, None}
            ours = [
                run for run in usable if (run.gpu_name, run.backend) == (gpu, needs.backend) and run.branch in branches
            ]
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
