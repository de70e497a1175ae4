"""What the check returns, and the exceptions that end it."""

from dataclasses import dataclass, replace

from orchestrator.errors import Unsupported
from orchestrator.records import Flag, Status


class Incorrect(Exception):
    """The candidate is wrong. The message is the row's reason."""


class CandidateError(Exception):
    """The candidate raised. The message is the row's reason."""


class Skipped(Exception):
    """The case cannot be judged here, through no fault of the candidate. The message is the row's reason."""


class ProcessDamaged(Exception):
    """The process can no longer be trusted, and has to be replaced."""


_STATUSES = {
    Incorrect: Status.INCORRECT,
    CandidateError: Status.ERROR,
    Skipped: Status.SKIPPED,
    Unsupported: Status.UNSUPPORTED,
}
ENDINGS = tuple(_STATUSES)  # The exceptions that end a check with a verdict.


@dataclass(frozen=True)
class Verdict:
    status: Status = Status.PASSED
    reason: str | None = None
    flags: tuple[Flag, ...] = ()
    max_abs_error: float | None = None  # Both errors are those of the first round.
    max_rel_error: float | None = None
    first_call_us: float | None = None  # The candidate's, with its compilation.

    @property
    def passed(self) -> bool:
        return self.status is Status.PASSED

    def ended_by(self, error: Exception, where: str | None = None) -> "Verdict":
        """`error` is one of ENDINGS, and `where` describes the round in which it was raised."""
        status = next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
        reason = str(error) or "the kernel declined the case"
        return replace(
            self, status=status, reason=f"{reason} ({where})" if where and status is Status.INCORRECT else reason
        )
