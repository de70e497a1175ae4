"""What the check returns, and the exceptions that end it."""

from dataclasses import dataclass, field, replace
from typing import Any

from torch import OutOfMemoryError, Tensor

from orchestrator.engine import oom
from orchestrator.engine.checking import error_bound, tracebacks
from orchestrator.engine.inputs.operands import Operands
from orchestrator.errors import TimerFailed, Unsupported, describe, message_of
from orchestrator.records import Flag, Status
from orchestrator.redaction import redact


@dataclass(frozen=True)
class WrongOutput:
    """One tensor whose values are out of bounds."""

    label: str
    got: Tensor = field(repr=False)
    eager: Tensor = field(repr=False)
    truth: Tensor = field(repr=False)  # Eager's result, or the same in a wider precision.
    difference: error_bound.Difference

    def __str__(self) -> str:
        found = self.difference
        return f"{self.label}: {found.count:,} of {self.got.numel():,} elements wrong; {found.worst}"

    def mask(self) -> Tensor:
        """True where an element is wrong."""
        return error_bound.out_of_bounds(self.got, self.truth, self.eager, self.difference.bound)


@dataclass(frozen=True)
class Failure:
    """What is known of a failure beyond its reason."""

    wrong_outputs: tuple[WrongOutput, ...] = ()
    traceback: str | None = None
    exception: BaseException | None = None  # It holds the candidate's frames, so it is kept only with evidence.
    is_refusal: bool = False  # Whether the kernel or its compiler said that it does not take such a call.
    in_build: bool = False  # A compiler refused the candidate's code.


@dataclass(frozen=True)
class Evidence:
    """The round that failed, or the first if none did. A side that did not return has None."""

    inputs: Operands  # As they were before the call.
    expected: Any = None
    got: Any = None
    earlier_inputs: tuple[Operands, ...] = ()  # Those of the first round, which a kernel may have remembered.


class Incorrect(Exception):
    """The candidate is wrong. The message is the row's reason."""

    def __init__(self, reason: str, wrong_outputs: tuple[WrongOutput, ...] = ()) -> None:
        super().__init__(reason)
        self.failure = Failure(wrong_outputs)


class CandidateError(Exception):
    """The candidate raised. The message is the row's reason."""

    def __init__(self, reason: str, failure: Failure, cause: oom.OutOfMemory | None) -> None:
        super().__init__(reason)
        self.failure, self.cause = failure, cause


class Skipped(Exception):
    """The case cannot be judged here, through no fault of the candidate. The message is the row's reason."""


class ProcessDamaged(Exception):
    """The process can no longer be trusted, and has to be replaced."""


class ReferenceFailed(Exception):
    """Eager raised, or the row's inputs could not be made. The message is the row's reason."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(describe(error))
        self.cause = oom.classify(error)


class _BlameReference:
    """Turns what is raised inside it into `ReferenceFailed`, unless that has a status of its own."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        own_status = (ReferenceFailed, Skipped, ProcessDamaged, TimerFailed, OutOfMemoryError)
        if isinstance(error, Exception | SystemExit) and not isinstance(error, own_status):
            raise ReferenceFailed(error) from None


BLAME_REFERENCE = _BlameReference()

_STATUSES: dict[type[Exception], Status] = {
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
    repeatable: bool | None = None  # Whether it repeats bit for bit. It is None if it does not and nor does eager.
    custom_kernel: bool | None = None  # Whether its own kernels make its result, if that was asked.
    custom_share: float | None = None
    declined: tuple[str, ...] = ()  # The input sets that the candidate was allowed to decline, each with its reason.
    failure: Failure | None = None
    cause: oom.OutOfMemory | None = None  # Code decides by this. The reason is only for people to read.
    evidence: Evidence | None = None  # It holds tensors, so it is kept only on request.

    @property
    def passed(self) -> bool:
        return self.status is Status.PASSED

    @property
    def is_refusal(self) -> bool:
        """Whether the candidate said that it does not take the call, by `Unsupported` or by an assertion of its own."""
        is_own_error = self.status is Status.ERROR and self.failure and self.failure.is_refusal
        return self.status is Status.UNSUPPORTED or bool(is_own_error)

    def ended_by(self, error: Exception, where: str | None = None) -> "Verdict":
        """The verdict after `error`, one of ENDINGS. `where` describes the round in which it was raised."""
        status = next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
        reason = redact(message_of(error)) or "the kernel declined the case"
        if where and status is Status.INCORRECT:
            reason += f" ({where})"
        failure = error.failure if isinstance(error, Incorrect | CandidateError) else None
        cause = error.cause if isinstance(error, CandidateError) else None
        return replace(self, status=status, reason=reason, failure=failure, cause=cause)

    def with_checker_error(self, error: Exception) -> "Verdict":
        """The verdict after an exception that neither side raised: a bug in this tool, and not in the candidate."""
        failure = Failure(traceback=tracebacks.formatted(error, own_frames=True))
        reason = f"the checker itself raised {describe(error)}"
        return replace(self, status=Status.CHECK_FAILED, reason=reason, failure=failure, cause=oom.classify(error))

    def with_flag(self, flag: Flag) -> "Verdict":
        return self if flag in self.flags else replace(self, flags=(*self.flags, flag))
