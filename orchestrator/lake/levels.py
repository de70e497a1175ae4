"""Accepted levels and acceptances, as records and as tables.

Levels follow from the runs and the acceptances. A judged night stores them, with a list of what they are based on, so
that the next one has to add only the rest.
"""

import secrets
from collections.abc import Container, Set
from dataclasses import asdict, dataclass, field
from datetime import UTC, date, datetime
from typing import Any, NamedTuple

import pyarrow as pa

from orchestrator.lake import schema
from orchestrator.lake.lookup import second_measurements
from orchestrator.lake.reader import Reader
from orchestrator.lake.results import WATCHED, CaseResult, typed_results
from orchestrator.lake.runs import Run
from orchestrator.lake.store import Store, folder
from orchestrator.lake.writer import serialise


class AcceptedLevel(NamedTuple):
    """What one case is held to."""

    results: tuple[CaseResult, ...]  # the measurements that it rests on, oldest first
    accepted_at: datetime | None = None  # when `accept` last moved it
    until: date | None = None  # the last day of a temporary level
    faster_runs: int = 0  # how many runs in a row were faster, with no second measurement to confirm it
    settled: bool = False  # the first result is the median of enough measurements, and stands for them all
    # Set while the case is slower. Should times cease to be comparable, it is fixed once it has this speedup again.
    recovery_speedup: float | None = None

    @property
    def passed(self) -> bool:
        return self.results[0].passed

    @property
    def timed(self) -> bool:
        return self.results[0].timer is not None


@dataclass
class Levels:
    """By case id. A temporary level hides the standing one until it ends."""

    standing: dict[str, AcceptedLevel] = field(default_factory=dict)
    temporary: dict[str, AcceptedLevel] = field(default_factory=dict)

    def on(self, day: date, without: Set[datetime] = frozenset()) -> dict[str, AcceptedLevel]:
        """The levels in force on a day, but for the temporary ones of the acceptances made at the times `without`."""
        temporary = ((case_id, level) for case_id, level in self.temporary.items() if level.accepted_at not in without)
        return self.standing | {case_id: level for case_id, level in temporary if level.until and day <= level.until}

    @property
    def run_ids(self) -> set[str]:
        """The runs that they rest on."""
        levels = (*self.standing.values(), *self.temporary.values())
        return {result.run_id for level in levels for result in level.results}


@dataclass(frozen=True)
class Acceptance:
    run_id: str
    accepted_at: datetime
    reason: str
    until: date | None
    case_ids: list[str] | None  # None is the whole run
    seen_run_ids: Container[str]  # the runs that had begun by then

    @property
    def key(self) -> str:
        """Its name in a list of what levels are based on."""
        return self.accepted_at.astimezone(UTC).isoformat()

    def supersedes(self, run: Run) -> bool:
        """Whether a run had begun when this was accepted, and so cannot move the accepted cases."""
        return run.id in self.seen_run_ids


@dataclass(frozen=True)
class _SeenByClock:
    """Upgrades an acceptance of format 2, which did not list the runs that it saw. It reads only runs asked about."""

    reader: Reader = field(compare=False)
    accepted_run_id: str
    accepted_at: datetime

    def __contains__(self, run_id: object) -> bool:
        run, accepted = self.reader.get(str(run_id)), self.reader.get(self.accepted_run_id)
        seen_until = max(self.accepted_at, accepted.started_at) if accepted else self.accepted_at
        return run is not None and run.started_at <= seen_until


def read_acceptances(reader: Reader) -> list[Acceptance]:
    """Every acceptance in the lake, oldest first."""
    rows = reader.read("acceptances", columns=list(Acceptance.__annotations__)).sort_by("accepted_at").to_pylist()
    for row in rows:
        if row["seen_run_ids"] is None:
            row["seen_run_ids"] = _SeenByClock(reader, row["run_id"], row["accepted_at"])
    return [Acceptance(**row) for row in rows]


def write_acceptance(store: Store, acceptance: Acceptance) -> None:
    path = f"{folder('acceptances', acceptance.run_id)}/{acceptance.run_id}-{secrets.token_hex(6)}.parquet"
    store.write(path, serialise(schema.build("acceptances", [asdict(acceptance)])))


def read_levels(reader: Reader, run: Run) -> Levels:
    """As they were after a run that stored them."""
    table = reader.read("levels", [run.id])
    measured = table.drop_columns("run_id").rename_columns({"source_run_id": "run_id"})
    states = zip(*(table[name].to_pylist() for name in AcceptedLevel._fields[1:]), strict=True)
    levels = Levels()
    for result, state in zip(typed_results(measured), states, strict=True):
        level = AcceptedLevel((result,), *state)
        kind = levels.temporary if level.until else levels.standing
        earlier = kind.get(result.case_id)
        kind[result.case_id] = level._replace(results=(*earlier.results, result)) if earlier else level
    return levels


def read_based_on(reader: Reader, run: Run, acceptances: list[Acceptance]) -> frozenset[str]:
    """The runs, and those of the lake's acceptances, that the levels stored by a run account for."""
    listed = reader.read("levels", [run.id], ["based_on"])["based_on"].drop_null()
    if len(listed):
        return frozenset(listed[0].as_py())
    # Upgrades levels of format 2, which have no list. They were made from whatever was earlier by the clock.
    earlier = set(reader.run_ids()) - {other.id for other in reader.later_than(run)}
    earlier |= {other.id for other in second_measurements(reader, run)}
    return frozenset(earlier | {one.key for one in acceptances if not one.supersedes(run)})


def write_levels(store: Store, run: Run, levels: Levels, based_on: Set[str] | None = None) -> None:
    """One file with a fixed name, so that two writers cannot double it."""
    every = (*levels.standing.values(), *levels.temporary.values())
    rows = [(level, result) for level in every for result in level.results]
    columns: dict[str, Any] = {"schema_version": [schema.SCHEMA_VERSION] * len(rows), "run_id": [run.id] * len(rows)}
    columns["source_run_id"] = [result.run_id for _, result in rows]
    columns["based_on"] = [sorted(based_on) if based_on and not at else None for at in range(len(rows))]
    kept = ("case_id", "status", "timer", "flags", "gpu_uuid")
    columns |= {name: [getattr(result, name) for _, result in rows] for name in kept}
    columns |= {name: [getattr(level, name) for level, _ in rows] for name in AcceptedLevel._fields[1:]}
    for at, watched in enumerate(WATCHED):
        times = [result.times[at] for _, result in rows]
        columns |= {name: [one and one[place] for one in times] for place, name in enumerate(watched.columns)}
    table = pa.table(columns, schema.SCHEMAS["levels"])
    store.write(f"{folder('levels', run.id)}/{run.id}-levels.parquet", serialise(table))
