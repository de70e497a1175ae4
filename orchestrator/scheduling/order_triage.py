"""Finds the cases after which another fails, when it failed in a sweep and then passed in its second measurement.

Kernels that share a cache or a workspace can each be right alone. Like the triage of a crash, this is a pure
generator that yields trials for fresh workers.
"""

from collections.abc import Generator, Sequence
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
    worker_cases: Sequence[Case]  # all that its worker ran, in order
    position: int  # of the case among those

    @property
    def ran_before(self) -> list[Case]:
        """The cases to replay. Of too many, those with the same arguments, which a loose key mixes up, and the last."""
        likely_last = sorted(range(self.position), key=lambda at: self.worker_cases[at].args == self.case.args)
        return [self.worker_cases[at] for at in sorted(likely_last[-REPLAYED_CASES:])]


def find_needed_cases(failure: EarlierFailure) -> Generator[Trial, TrialResult, str | None]:
    """Halves the cases that ran before a failure. Returns its reason, or None if a replay does not bring it back."""

    def fails_after(cases: list[Case]) -> Generator[Trial, TrialResult, bool]:
        result = yield Trial((*cases, failure.case))
        return result.last_status == failure.status

    needed = failure.ran_before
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
