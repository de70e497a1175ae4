"""Finds the cases after which another fails, when it failed in a sweep and then passed in its second measurement.

Kernels that share a cache or a workspace can each be right alone. Like the triage of a crash, this is a pure
generator that yields trials for fresh workers.
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass

from orchestrator.records import Case, Status
from orchestrator.scheduling.crash_triage import REPLAYED_CASES, Trial, TrialResult

_MAX_NAMED = 5


@dataclass(frozen=True)
class EarlierFailure:
    """A case's failure in the sweep that is being measured again."""

    case: Case
    status: Status
    reason: str
    worker_cases: Sequence[Case]  # all that its worker's engine processes ran, in order
    position: int  # of the case among those

    def ran_before(self, candidate_of: Callable[[str], str]) -> list[Case]:
        """The cases to replay. Of too many, those with the same arguments, which a loose key mixes up, and the last."""
        candidate = candidate_of(self.case.op)  # No other's cases ran in its process.
        own = [at for at in range(self.position) if candidate_of(self.worker_cases[at].op) == candidate]
        likely_last = sorted(own, key=lambda at: self.worker_cases[at].args == self.case.args)
        return [self.worker_cases[at] for at in sorted(likely_last[-REPLAYED_CASES:])]


def find_needed_cases(failure: EarlierFailure, needed: list[Case]) -> Generator[Trial, TrialResult, str | None]:
    """Halves the cases that ran before a failure. Returns its reason, or None if a replay does not bring it back."""

    def fails_after(cases: list[Case]) -> Generator[Trial, TrialResult, bool]:
        result = yield Trial((*cases, failure.case))
        return result.last_status == failure.status

    if not (yield from fails_after(needed)):
        return None
    while len(needed) > 1:
        middle = len(needed) // 2
        if (yield from fails_after(needed[middle:])):
            needed = needed[middle:]
        elif (yield from fails_after(needed[:middle])):
            needed = needed[:middle]
        else:
            break
    named = ", ".join(f"{case.id} of {case.op}" for case in needed[:_MAX_NAMED])
    if len(needed) > _MAX_NAMED:
        named += f" and {len(needed) - _MAX_NAMED} more, of {', '.join(sorted({case.op for case in needed}))}"
    return f"it passes alone, and fails once its process has run case {named}: {failure.reason}"
