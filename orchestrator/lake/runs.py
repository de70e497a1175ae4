"""Typed runs, and the one place that decides which run a name or a baseline means."""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any

from orchestrator.errors import Exit, UserError, suggestion

if TYPE_CHECKING:
    from orchestrator.lake.reader import Reader

LATEST, PREVIOUS, ACCEPTED = "latest", "previous", "accepted"
_RECENT_RUNS = (
    256  # how far back a search goes when finding nothing does no harm, so that it costs the same in any lake
)


@dataclass(frozen=True)
class Conditions:
    """What a run's times depend on, other than the code being timed."""

    gpu_name: str | None
    method_version: int

    def mismatch(self, other: "Conditions") -> str | None:
        """Why times taken under these conditions and under the other cannot be compared, if they cannot."""
        if self.gpu_name != other.gpu_name:
            return f"GPU {self.gpu_name or 'none'} against {other.gpu_name or 'none'}"
        if self.method_version != other.method_version:
            return f"method version {self.method_version} against {other.method_version}"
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

    @property
    def conditions(self) -> Conditions:
        return Conditions(self.gpu_name, self.start["method_version"])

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
    return reader.load(found)[0]


def earlier_alike(reader: "Reader", run: Run, count: int) -> list[Run]:
    """The latest sweeps before a run that have its backend and whose times compare with its own, oldest first."""
    alike = (other for other in sweeps(reader, run) if _same_series(other, run))
    return list(itertools.islice(alike, count))[::-1]


def _same_series(first: Run, second: Run) -> bool:
    return first.backend == second.backend and not first.conditions.mismatch(second.conditions)


def noise_history(reader: "Reader", run: Run, branch: str | None, count: int) -> list[Run]:
    """The sweeps before a run that show how its cases move by chance, oldest first. Reruns of a few cases do not."""
    recent = itertools.islice(sweeps(reader, run), _RECENT_RUNS)
    alike = (other for other in recent if _same_series(other, run) and other.branch == branch and other.timed)
    whole = (other for other in alike if other.complete and 2 * other.planned >= run.planned)
    return list(itertools.islice(whole, count))[::-1]


def eager_beside(reader: "Reader", run: Run) -> Run | None:
    """The run of eager that lends its times to a run: one on the same suite if there is one, and the largest."""
    alike = [
        other
        for other in itertools.islice(reader.newest_first(), _RECENT_RUNS)
        if other.backend == "eager" and other.timed and not other.conditions.mismatch(run.conditions)
    ]
    return max(alike, key=lambda other: (other.suite == run.suite, other.planned), default=None)
