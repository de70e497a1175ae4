"""Finds what killed a worker: a case, a kernel that damages its process, eager, the GPU, or nothing of ours.

The case that was running is only a suspect, since an earlier one may have damaged the process. A triage is a
generator that yields trials for fresh workers, is sent the result of each, and returns its conclusion. It is pure.
"""

import itertools
from collections.abc import Collection, Generator
from dataclasses import dataclass, replace
from enum import Enum, auto

from orchestrator.records import Case, Fault, Side, Status

REPLAYED_CASES = 1000  # A replay has at most this many of a dead worker's last cases.
_FILLER_CASES = 100
_MIN_RUNS = 16  # A short replay of a crash is repeated up to this length, to bring out one that comes by chance.
# The weight of a death in a trial. One that leaves no trace may have come from outside, as SIGKILL does, so it has to
# happen four times; or twice, if the case runs alone and the death in question left no trace either.
_PROOF, _VANISHED_AS_BEFORE, _VANISHED_OTHERWISE = 4, 2, 1


@dataclass(frozen=True)
class Death:
    case: Case
    fault: Fault
    gpu: str
    earlier: tuple[Case, ...]  # The cases whose kernels the process had run, in order.

    @property
    def is_proof(self) -> bool:
        """Nothing outside makes a process segfault or exit. A timeout may be a first compilation, or a busy host."""
        return self.fault.explained and self.fault.status is Status.CRASHED


@dataclass(frozen=True)
class Trial:
    """Cases for a fresh worker that runs nothing else."""

    cases: tuple[Case, ...]
    eager_only: frozenset[str] = frozenset()  # The ids of those in which eager takes the candidate's place.
    only_on: str | None = None  # A GPU.
    not_on: str | None = None
    gives_row: bool = False  # The rows of every other trial are thrown away.


@dataclass(frozen=True)
class TrialResult:
    gpu: str | None  # None if the pool has no such GPU as the trial asked for.
    fault: Fault | None = None
    last_status: str | None = None  # Of the trial's last case, if it ran.


class Cause(Enum):
    CASE = auto()  # The candidate kills a fresh worker on this case alone.
    KERNEL = auto()  # The case passes alone, and an operator's kernel kills workers now and then.
    EAGER = auto()
    GPU = auto()
    UNKNOWN = auto()


@dataclass(frozen=True)
class Conclusion:
    cause: Cause
    reason: str = ""
    fault: Fault | None = None
    op: str | None = None  # The operator that is blamed, which need not be that of the case that was running.


Steps = Generator[Trial, TrialResult, Conclusion]
_Search = Generator[Trial, TrialResult, Fault | None]


class CrashTriage:
    def __init__(self, death: Death, convicted: Collection[str]) -> None:
        """`convicted` are the operators whose kernels are known to kill workers now and then. It may grow."""
        self.death = death
        self.doubted_gpu: str | None = None  # It gets no other work until it is cleared.
        self._case, self._fault, self._convicted = death.case, death.fault, convicted
        self._earlier = death.earlier[-REPLAYED_CASES:]
        self._other_ops = list(dict.fromkeys(c.op for c in reversed(self._earlier) if c.op != death.case.op))

    def steps(self) -> Steps:
        alone = Trial((self._case,), gives_row=True)
        gpu_failed = False
        if self._fault.side is Side.REFERENCE:
            self.doubted_gpu = self.death.gpu
            found = yield from self._without_candidates()
            if found and found.cause is Cause.EAGER:
                return found
            if not (gpu_failed := found is not None):
                self.doubted_gpu = None
        if fault := (yield from self._kills(alone)):
            return self._of_the_case(fault)
        if gpu_failed:
            return Conclusion(Cause.GPU)
        return (yield from self._find_kernel())

    def cut_short(self) -> Conclusion | None:
        """What can be said if the run stops now. A resumed run might never meet the fault again."""
        if not (self.death.is_proof and self._fault.side is Side.CANDIDATE):
            return None
        reason = f"the candidate {self._fault.detail}. The run was stopped while that was being looked into"
        if any(case.op != self._case.op for case in self.death.earlier):
            reason += ", and a kernel that ran before it may have damaged the process"
        return Conclusion(Cause.CASE, reason, self._fault)

    def _without_candidates(self) -> Generator[Trial, TrialResult, Conclusion | None]:
        """Eager and the GPU are judged only by processes that have run no candidate."""
        control = _as_control(self._own_cases())
        here = yield from self._repeated(replace(control, only_on=self.death.gpu))
        if not here.fault:
            return None
        elsewhere = yield from self._repeated(replace(control, not_on=self.death.gpu))
        if elsewhere.gpu and not elsewhere.fault:
            return Conclusion(Cause.GPU)
        if here.fault.case_id != self._case.id and not (yield from self._repeated(_as_control((self._case,)))).fault:
            return None  # Eager died on another case, and can run this one.
        return self._of_eager(here.fault)

    def _find_kernel(self) -> Steps:
        """The case has passed alone."""
        op, died_in_candidate = self._case.op, self._fault.side is Side.CANDIDATE
        only_suspect = all(case.op == op for case in self.death.earlier)
        if self.death.is_proof and died_in_candidate and (only_suspect or op in self._convicted):
            return self._of_kernel(op)
        if (self._earlier or self.death.is_proof) and (yield from self._reproduces(Trial(self._own_cases()))):
            return self._of_kernel(op)
        if self._fault.explained and (other := (yield from self._search_other_ops())):
            return self._of_kernel(other)
        if self.death.is_proof and died_in_candidate:
            return self._of_kernel(op, sure=False)
        return Conclusion(Cause.UNKNOWN)

    def _search_other_ops(self) -> Generator[Trial, TrialResult, str | None]:
        """Halves the operators that the dead worker had run, until one is left whose cases bring the death back."""
        known = [op for op in self._other_ops if op in self._convicted]
        groups = [[op] for op in known] + [[op for op in self._other_ops if op not in known]]
        while groups:
            group = groups.pop(0)
            if not (group and (yield from self._reproduces(self._after(group)))):
                continue
            if len(group) > 1:
                groups = [group[: len(group) // 2], group[len(group) // 2 :]]
            elif group[0] in known or (yield from self._reproduces(self._after(group))):  # Once could be chance.
                return group[0]
        return None

    def _own_cases(self) -> tuple[Case, ...]:
        cases = (*(case for case in self._earlier if case.op == self._case.op), self._case)
        if self.death.is_proof and len(cases) < _MIN_RUNS:
            return tuple(itertools.islice(itertools.cycle(cases), _MIN_RUNS))
        return cases

    def _after(self, ops: list[str]) -> Trial:
        """Those operators' cases, then the case. Damage can take time, so eager fills in for the others' last ones."""
        recent = self._earlier[-_FILLER_CASES:] if self.death.is_proof else ()
        filler = [case for case in recent if case.op not in ops and case != self._case]
        wanted = set(filler)
        cases = (*(case for case in self._earlier if case.op in ops or case in wanted), self._case)
        return Trial(cases, frozenset(case.id for case in filler))

    def _reproduces(self, trial: Trial) -> Generator[Trial, TrialResult, bool]:
        fault = yield from self._kills(trial)
        return fault is not None and fault.status is self._fault.status and fault.side is Side.CANDIDATE

    def _kills(self, trial: Trial, without_gpu: Fault | None = None) -> _Search:
        """The fault, if the trial kills a worker. Its side is the one to blame, whichever was running."""
        result = yield from self._repeated(trial)
        if not result.gpu:
            return without_gpu
        if not result.fault or result.fault.side is Side.CANDIDATE:
            return result.fault
        fault = result.fault
        control = _as_control(trial.cases)
        tried = yield from self._repeated(replace(control, only_on=result.gpu))
        if (tried if tried.gpu else (yield from self._repeated(control))).fault:
            return fault if trial.not_on else (yield from self._kills(replace(trial, not_on=result.gpu), fault))
        if not (yield from self._repeated(trial)).fault:  # A GPU that fails by chance could have done it once.
            return None
        return replace(fault, side=Side.CANDIDATE, detail=f"damaged its process, so that eager then {fault.detail}")

    def _repeated(self, trial: Trial) -> Generator[Trial, TrialResult, TrialResult]:
        """Runs a trial until a worker survives it, or enough have died to rule out a kill from outside."""
        weight = 0
        while (result := (yield trial)).fault:
            as_before = trial.cases == (self._case,) and not self._fault.explained
            weight += _PROOF if result.fault.explained else _VANISHED_AS_BEFORE if as_before else _VANISHED_OTHERWISE
            if weight >= _PROOF:
                break
        return result

    def _of_the_case(self, fault: Fault) -> Conclusion:
        if fault.side is Side.REFERENCE:
            return self._of_eager(fault)
        return Conclusion(Cause.CASE, f"the candidate {fault.detail}", fault, self._case.op)

    def _of_eager(self, fault: Fault) -> Conclusion:
        who = "the checker" if fault.raised else "the reference"
        return Conclusion(Cause.EAGER, f"{who} {fault.detail}", fault, self._case.op)

    def _of_kernel(self, op: str, sure: bool = True) -> Conclusion:
        fault, case = self._fault, self._case
        if op != case.op or fault.side is Side.REFERENCE:
            reason = (
                f"the kernel of {op} damages its process, though each case passes alone: after it had run, "
                f"the {fault.side} of {case.op} (case {case.id}) {fault.detail}"
            )
        else:
            reason = f"the candidate {fault.detail}. It does so only now and then: this case passes alone"
        if not sure:
            reason += ". No replay brought it back, so a kernel that ran before it may have damaged the process"
        return Conclusion(Cause.KERNEL, reason, fault, op)


def _as_control(cases: tuple[Case, ...]) -> Trial:
    return Trial(cases, frozenset(case.id for case in cases))
