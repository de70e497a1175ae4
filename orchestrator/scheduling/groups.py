"""Which GPUs a case with several ranks takes, and what its ranks' answers come to. Pure: no clock, no Ray.

Cases take their GPUs in one order, each all at once, so none can wait for another in a circle or be passed over. A
case's processes run nothing else, so a crash or a hang needs no triage.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from orchestrator.records import Case, Measurement, RankResult, Side, Status

MAX_ATTEMPTS = 6  # Of a case whose processes vanish, since its kernel may be what kills them.
# The row is that of the first of these that any rank has. The others may only follow from it.
_ORDER = ("incorrect", "error", "reference_failed", "check_failed", "unsupported", "skipped", "passed")
_ERRORS = ("max_abs_error", "max_rel_error")
_WAITS = ("", ", waiting in a collective or for its GPU", ", waiting for the other ranks")


@dataclass(frozen=True)
class Group:
    case: Case
    gpus: tuple[str, ...]  # Each rank's, as NODE/GPU. Those of a node are together.


class GroupQueue:
    def __init__(self, ranks: Mapping[Case, int]) -> None:
        self.held: set[str] = set()  # The GPUs that a case is on or is waiting for. They get no other work.
        self._ranks, self._waiting = ranks, sorted(ranks, key=lambda case: -ranks[case])
        self._running: set[Group] = set()
        self._attempts: Counter[Case] = Counter()
        self._avoided: dict[Case, set[str]] = {}  # The GPUs on which a case's reference died. They may be at fault.

    def __bool__(self) -> bool:
        return bool(self._waiting or self.held)

    def start(self, present: Sequence[str], busy: Collection[str], expecting: bool) -> list[Group]:
        """The cases that can start now. `present` has the best GPUs first. `expecting` says that more may come."""
        self.held, started = {gpu for group in self._running for gpu in group.gpus}, []
        for case in list(self._waiting):
            usable = [gpu for gpu in present if gpu not in self._avoided.get(case, ())]
            if not (
                gpus := _choose(self._ranks[case], usable if usable or expecting else present, self.held, expecting)
            ):
                break
            self.held.update(gpus)
            if not any(gpu in busy for gpu in gpus):
                self._waiting.remove(case)
                started.append(Group(case, gpus))
        self._running.update(started)
        return started

    def finish(self, group: Group, results: Sequence[RankResult] | None) -> Measurement | None:
        """The case's row, or None if it is to run again. There are no results if a worker was lost."""
        case = group.case
        self._running.remove(group)
        self._attempts[case] += 1
        faults = [(one.rank, one.fault) for one in results or () if one.fault]
        is_upset = not results or any(fault.outside or not fault.explained for _, fault in faults)
        if is_upset and self._attempts[case] < MAX_ATTEMPTS:
            self._waiting.append(case)
            return None
        lost = Measurement(case, Status.CRASHED, f"a worker of its ranks was lost {MAX_ATTEMPTS} times")
        row = _row_of(case, sorted(results, key=lambda one: one.rank)) if results else lost
        died = (rank for rank, fault in faults if (fault.side, fault.status) == (Side.REFERENCE, Status.CRASHED))
        if (suspects := {group.gpus[rank] for rank in died}) and case not in self._avoided:
            self._avoided[case] = suspects
            self._waiting.append(case)
            return None
        return replace(row, ranks=len(group.gpus), attempts=self._attempts[case])

    def drop(self, op: str) -> list[Case]:
        dropped = [case for case in self._waiting if case.op == op]
        self._waiting = [case for case in self._waiting if case.op != op]
        return dropped


def _choose(ranks: int, present: Sequence[str], held: Collection[str], expecting: bool) -> tuple[str, ...]:
    """A GPU for each rank, on as few nodes as could ever do. With too few GPUs, the ranks share those of one node."""
    nodes = defaultdict[str, list[str]](list)
    for gpu in present:
        nodes[gpu.rpartition("/")[0]].append(gpu)
    sizes = sorted(map(len, nodes.values()), reverse=True)
    if not sizes or (expecting and sizes[0] < ranks):
        return ()
    needed = ranks if len(present) >= ranks else sizes[0]
    fewest = next(count for count in range(1, len(sizes) + 1) if sum(sizes[:count]) >= needed)
    free = sorted(([gpu for gpu in own if gpu not in held] for own in nodes.values()), key=len, reverse=True)
    found = [gpu for own in free[:fewest] for gpu in own][:needed]
    return tuple(found[rank * needed // ranks] for rank in range(ranks)) if len(found) == needed else ()


def _row_of(case: Case, results: Sequence[RankResult]) -> Measurement:
    """A rank that was only ended because of another has neither a row nor a fault that counts."""
    if crashed := [one for one in results if one.fault and one.fault.status is Status.CRASHED]:
        return _of_fault(case, crashed, len(results))
    rows = {one.rank: one.row for one in results if one.row}
    status = min((row.status for row in rows.values()), key=_ORDER.index, default=Status.PASSED)
    if status is Status.PASSED and len(rows) < len(results):
        hung = [one for one in results if one.fault]
        # A rank that is busy with its own code holds up those in a collective, and those hold up the rest.
        return _of_fault(case, [one for one in hung if one.waits == min(other.waits for other in hung)], len(results))
    ranks = [rank for rank, row in rows.items() if row.status is status]
    row, is_everywhere = rows[ranks[0]], len(ranks) == len(results)
    if status is Status.PASSED:
        errors: dict[str, Any] = {name: max(getattr(one, name) or 0 for one in rows.values()) for name in _ERRORS}
        return replace(row, flags=sorted({flag for one in rows.values() for flag in one.flags}), **errors)
    if is_everywhere and status not in (Status.INCORRECT, Status.ERROR):
        return row
    first = f"; on rank {ranks[0]}" * (len(ranks) > 1)
    return replace(row, reason=f"on {_named(ranks)} of {len(results)}{first}: {row.reason}")


def _of_fault(case: Case, results: Sequence[RankResult], ranks: int) -> Measurement:
    fault = results[0].fault
    assert fault
    status = fault.status if fault.side is Side.CANDIDATE else Status.REFERENCE_FAILED
    who, status = ("checker", Status.CHECK_FAILED) if fault.raised else (fault.side, status)
    reason = f"on {_named([one.rank for one in results])} of {ranks}: the {who} {fault.detail}"
    reason += _WAITS[results[0].waits] if fault.side is Side.CANDIDATE else ""
    return Measurement(case, status, reason, fault.traceback, fault.printed)


def _named(ranks: Sequence[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {', '.join(map(str, ranks[:-1]))} and {ranks[-1]}"
