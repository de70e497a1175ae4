"""Who runs what, and who is to blame when a worker dies. A pure state machine: no clock, no Ray.

A worker that dies names the case it was running. That case is only a suspect, since an earlier one may have damaged
the process. It is blamed when it also kills a fresh worker that runs nothing else.
"""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from orchestrator.records import Case, Fault, Measurement, Side, Status
from orchestrator.sharding import Backlog

GIVE_UP_AFTER = 3  # confirmed crashes or hangs of one operator, before its other cases are skipped
UNEXPLAINED_DEATHS = 3
RETIRE_AFTER = 3  # cases whose reference failed on one GPU and then ran on another


@dataclass(frozen=True)
class Shard:
    cases: list[Case]
    attempts: dict[str, int]  # by case id, where this is not the first


class Restart:
    """The worker must be replaced before it can be given a suspect."""


@dataclass
class _Suspect:
    case: Case
    avoid: str | None  # the GPU where the reference died: a second opinion has to come from another


@dataclass
class _Worker:
    gpu: str
    fresh: bool = True
    shard: list[Case] = field(default_factory=list)
    suspect: _Suspect | None = None


class Scheduler:
    def __init__(self, cases: Iterable[Case]) -> None:
        self._backlog = Backlog(cases)
        self._suspects: list[_Suspect] = []
        self._workers: dict[int, _Worker] = {}
        self._deaths: Counter[str] = Counter()  # by case id
        self._confirmed: Counter[str] = Counter()  # by operator
        self._strikes: Counter[str] = Counter()  # by GPU
        self._verdicts: list[Measurement] = []
        self.remaining = len(self._backlog)

    @property
    def bad_gpus(self) -> set[str]:
        return {gpu for gpu, strikes in self._strikes.items() if strikes >= RETIRE_AFTER}

    def idle(self) -> list[int]:
        """Fresh workers come first, so that a suspect does not cost a restart while one of them is free."""
        slots = [slot for slot, worker in self._workers.items() if not worker.shard]
        return sorted(slots, key=lambda slot: not self._workers[slot].fresh)

    def join(self, slot: int, gpu: str) -> None:
        self._workers[slot] = _Worker(gpu)

    def assign(self, slot: int, expecting: bool = False) -> Shard | Restart | None:
        """`expecting` says that a fresh worker is about to join."""
        worker = self._workers[slot]
        alone = not expecting and all(other.gpu == worker.gpu for other in self._workers.values())
        suspects = [suspect for suspect in self._suspects if alone or suspect.avoid != worker.gpu]
        if suspects and worker.fresh:
            worker.suspect = suspects[0]
            self._suspects.remove(worker.suspect)
            worker.shard = [worker.suspect.case]
        elif suspects and not expecting:
            del self._workers[slot]
            return Restart()
        elif not self._in_doubt(worker.gpu):
            worker.shard = self._backlog.take(len(self._workers))
        if not worker.shard:
            return None
        return Shard(worker.shard, {c.id: self._deaths[c.id] + 1 for c in worker.shard if c.id in self._deaths})

    def finish(self, slot: int, done: Collection[str], fault: Fault | None = None) -> None:
        """A worker answered with rows for `done`. With a fault it is gone; either way the rest is queued again."""
        worker = self._workers[slot]
        rest = [case for case in worker.shard if case.id not in done]
        self.remaining -= len(worker.shard) - len(rest)
        if worker.suspect and not rest and worker.suspect.avoid not in (None, worker.gpu):
            self._strikes[str(worker.suspect.avoid)] += 1
        culprit = next((case for case in rest if fault and case.id == fault.case_id), None)
        if fault and culprit:
            rest.remove(culprit)
            self._accuse(worker, culprit, fault)
        if worker.suspect and rest:
            self._suspects.append(worker.suspect)
        else:
            self._backlog.put_back(rest)
        if worker.shard:
            self._give_up_if_hopeless(worker.shard[0].op)
        worker.fresh, worker.shard, worker.suspect = False, [], None
        if fault:
            del self._workers[slot]

    def leave(self, slot: int) -> None:
        """A worker is gone, through no case's fault."""
        if slot in self._workers:
            self.finish(slot, ())
            del self._workers[slot]

    def take_verdicts(self) -> list[Measurement]:
        """Rows for the cases that no worker will ever answer for."""
        verdicts, self._verdicts = self._verdicts, []
        return verdicts

    def _in_doubt(self, gpu: str) -> bool:
        """Eager failed there, and it gets no more work until another GPU has tried that case."""
        trying = (worker.suspect for worker in self._workers.values() if worker.suspect)
        return any(suspect.avoid == gpu for suspect in (*self._suspects, *trying))

    def _accuse(self, worker: _Worker, case: Case, fault: Fault) -> None:
        self._deaths[case.id] += 1
        # A death that leaves no trace can come from outside, as a kill does, so it has to happen once more.
        if not worker.suspect or (not fault.explained and self._deaths[case.id] < UNEXPLAINED_DEATHS):
            self._suspects.append(_Suspect(case, worker.gpu if fault.side is Side.REFERENCE else None))
            return
        self._confirmed[case.op] += 1
        status = fault.status if fault.side is Side.CANDIDATE else Status.REFERENCE_FAILED
        self._decide(case, status, f"the {fault.side} {fault.detail}", fault)

    def _give_up_if_hopeless(self, op: str) -> None:
        if self._confirmed[op] < GIVE_UP_AFTER:
            return
        suspects = [suspect.case for suspect in self._suspects if suspect.case.op == op]
        self._suspects = [suspect for suspect in self._suspects if suspect.case.op != op]
        for case in suspects + self._backlog.drop(op):
            self._decide(case, Status.SKIPPED, f"not run: {GIVE_UP_AFTER} other cases of this operator crashed or hung")

    def _decide(self, case: Case, status: Status, reason: str, fault: Fault | None = None) -> None:
        traceback, printed = (fault.traceback, fault.printed) if fault else (None, None)
        self._verdicts.append(Measurement(case, status, reason, traceback, printed, attempts=self._deaths[case.id]))
        self.remaining -= 1
