"""The line around a candidate's code: it says who is running, and cleans up afterwards."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from orchestrator import compat
from orchestrator.checking.tampering import TamperDetector
from orchestrator.checking.verdict import CandidateError, Incorrect, ProcessDamaged
from orchestrator.errors import TimerFailed, Unsupported, describe
from orchestrator.records import Side


class CandidateGuard:
    def __init__(self, device: torch.device, announce: Callable[[Side], None]) -> None:
        self.device, self.announce = device, announce
        self._tampering = TamperDetector(device)

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            compat.wait_for_gpu()

    def require_working_gpu(self) -> None:
        """A fault on the GPU fails every later call of the process."""
        try:
            self.synchronize()
        except RuntimeError as error:
            raise ProcessDamaged(f"faulted on the GPU ({str(error).splitlines()[0]})") from None

    @contextmanager
    def candidate(self, *, importing: bool = False) -> Iterator[None]:
        """Many modules set flags as they are imported, so then those are put back without complaint."""
        self.announce(Side.CANDIDATE)
        # Not the exception itself: it would refer to this frame, and that cycle would keep the case's tensors alive.
        problem: tuple[type[Exception], str] | None = None
        try:
            yield
        except (Unsupported, Incorrect, TimerFailed) as error:
            problem = type(error), str(error)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # Even SystemExit is the candidate's own affair.
            problem = CandidateError, f"{'would not import' if importing else 'raised'} {describe(error)}"
        tampered = self._tampering.restore_functions()
        self.require_working_gpu()  # This also waits for every stream, and brings out faults that come late.
        flags = self._tampering.restore_settings()
        self.announce(Side.REFERENCE)
        if tampered := tampered + ([] if importing else flags):
            raise Incorrect(f"the candidate changed {', '.join(tampered)}")
        if problem:
            raise problem[0](problem[1])
