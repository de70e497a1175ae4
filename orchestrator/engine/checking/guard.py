"""The line around a candidate's code: it says who is running, and cleans up afterwards."""

import signal
from bdb import BdbQuit
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import torch

from orchestrator.engine import oom
from orchestrator.engine.checking import interpreter, tracebacks
from orchestrator.engine.checking.tampering import TamperDetector
from orchestrator.engine.checking.verdict import (
    BLAME_REFERENCE,
    CandidateError,
    Evidence,
    Failure,
    Incorrect,
    ProcessDamaged,
    Skipped,
)
from orchestrator.errors import TimerFailed, Unsupported, describe
from orchestrator.platform import builds, torch_compat, triton_compat
from orchestrator.records import Side


@dataclass(frozen=True)
class Hooks:
    """What the engine's caller wants to hear of, and to keep."""

    announce: Callable[[Side], None] = lambda side: None  # It hears whose code is about to run.
    keep_evidence: bool = False  # A verdict then holds a round's tensors, and the exception of a kernel that raised.
    before_round: Callable[[Evidence], None] = lambda evidence: None  # It gets the inputs, if evidence is kept.


NO_HOOKS = Hooks()


class CandidateGuard:
    def __init__(self, device: torch.device, hooks: Hooks = NO_HOOKS) -> None:
        self.device, self.hooks, self.announce = device, hooks, hooks.announce
        self.settings_undone: list[str] = []  # Those that imports have changed, in order.
        self.may_queue = False  # Whether a block may end without a wait for the GPU.
        self.tampering = TamperDetector(device, debugging=hooks.keep_evidence)

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch_compat.wait_for_gpu()

    def require_working_gpu(self) -> None:
        """A fault on the GPU fails every later call of the process."""
        try:
            self.synchronize()
        except RuntimeError as error:
            raise ProcessDamaged(f"faulted on the GPU ({str(error).splitlines()[0]})") from None

    def wait_for_queued(self) -> None:
        """Call this after blocks that were `queued`. Until then a fault or a hang is put down to the candidate."""
        self.require_working_gpu()
        self.announce(Side.REFERENCE)

    @contextmanager
    def candidate(self, *, importing: bool = False, queued: bool = False) -> Iterator[None]:
        """Runs a block as the candidate's code: blames it for what is raised, and undoes its changes to the process.

        Many modules change settings as they are imported, so with `importing` those are put back without complaint.
        """
        restore_functions = self.tampering.restore_functions  # The block may replace this very method.
        self.tampering.before_candidate()
        self.announce(Side.CANDIDATE)
        # The exception is kept in a list that is emptied as it is raised. A variable would make a cycle with this
        # frame, and keep the case's tensors alive.
        problems: list[Exception] = []
        try:
            yield
        except (Unsupported, Incorrect, Skipped, TimerFailed) as error:
            problems.append(error.with_traceback(None))
        except BaseException as error:  # Even SystemExit is the candidate's own affair.
            # So is KeyboardInterrupt in a worker, where Ctrl-C raises nothing.
            if isinstance(error, KeyboardInterrupt | BdbQuit) and signal.getsignal(signal.SIGINT) is not signal.SIG_DFL:
                raise KeyboardInterrupt from None
            problems.append(self._blame(error, "would not import" if importing else "raised"))
        tampered = restore_functions(importing)
        if waits := not queued or problems or tampered:
            self.require_working_gpu()  # This also waits for every stream, and brings out faults that come late.
        changed = self.tampering.restore_settings()
        if waits:
            self.announce(Side.REFERENCE)
        if importing:
            self.settings_undone += changed
        if tampered := tampered + ([] if importing else changed):
            raise Incorrect(f"the candidate changed {', '.join(tampered)}")
        if problems:
            raise problems.pop()

    def running(self, side: Side, queued: bool = False) -> AbstractContextManager[None]:
        """An error inside the block is that side's."""
        return self.candidate(queued=queued) if side is Side.CANDIDATE else BLAME_REFERENCE

    def _blame(self, error: BaseException, verb: str) -> Exception:
        """The exception to raise for an error in the candidate's block. Not every such error is the candidate's."""
        if moved := next(filter(triton_compat.is_moved_name, tracebacks.causes(error)), None):
            return triton_compat.TritonChanged(moved)
        if self.device.type == "cpu" and (limit := interpreter.limit_behind(error)):
            return Skipped(limit)
        where = tracebacks.location(error)
        # What Triton's interpreter refuses as it runs, a GPU's compiler refuses beforehand.
        in_build = triton_compat.is_interpreter_error(error)
        in_build |= any(map(builds.is_build_error, tracebacks.causes(error)))
        kept = error if self.hooks.keep_evidence else None
        failure = Failure((), tracebacks.formatted(error), kept, tracebacks.is_refusal(error), in_build)
        what = f"{type(error).__name__}: {lines}" if (lines := builds.compiler_errors(error)) else describe(error)
        reason = f"{verb} {what}"  # A lake stores no cause, so `bisect` tells errors apart by this start.
        return CandidateError(f"{reason} at {where}" if where else reason, failure, oom.classify(error))
