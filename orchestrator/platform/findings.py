"""What a check of the set-up found."""

from dataclasses import dataclass, replace
from enum import StrEnum

from orchestrator.errors import UserError


class Severity(StrEnum):
    OK = "ok"
    WARNING = "warning"  # A sweep runs, but tells less than it could.
    FAULT = "fault"  # A sweep cannot run, or cannot use this GPU.


@dataclass(frozen=True)
class SetupFinding:
    check: str
    level: Severity
    found: str
    cure: str = ""

    @classmethod
    def of(cls, check: str, error: UserError | str, cure: str = "") -> "SetupFinding":
        """The fault that would have ended a sweep with this error. Most such messages hold their own cure."""
        return cls(check, Severity.FAULT, str(error).rstrip("."), cure)

    def tolerated(self) -> "SetupFinding":
        """For a fault in something that this sweep can do without."""
        return replace(self, level=Severity.WARNING) if self.level is Severity.FAULT else self

    def __str__(self) -> str:
        return f"{self.found}. {self.cure}." if self.cure else f"{self.found}."


def require(*findings: SetupFinding) -> None:
    """Raises one error for all the faults."""
    if faults := [str(finding) for finding in findings if finding.level is Severity.FAULT]:
        raise UserError(" ".join(faults))
