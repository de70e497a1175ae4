"""A worker's hold on one engine process: it sends it messages, keeps its time, and says why it died."""

import contextlib
import math
import os
import pickle
import signal
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import psutil

from orchestrator.actors import untrusted
from orchestrator.actors.descendants import remove_folder
from orchestrator.actors.flight_recorder import STACK_SIGNAL, FlightRecord
from orchestrator.actors.fork_server import ForkServer
from orchestrator.actors.messages import TaskResult
from orchestrator.platform.gpu_lease import Access, nothing_measured
from orchestrator.platform.sandbox import Sandbox
from orchestrator.records import Fault, Side, Status, Waits

_TICK_S = 0.1
_STALL_S = 2.0  # A longer tick means that the worker was suspended, and perhaps the process with it.
_FROZEN_S = 10.0  # A stopped process may hold the lease, and so does not get all of its time.
_DYING_S = 20.0  # The driver has to free all of a process's GPU memory.
# Ray ends workers once 95% of a node's memory is in use. A case that has taken this much of it is ended before that.
_FULL_PERCENT, _HOG_SHARE = 90.0, 0.1


@dataclass(frozen=True)
class TimeLimits:
    task_s: float
    build_s: float = math.inf  # Builds count towards this alone.
    call_s: float = math.inf  # For one call or burst of the candidate, while others wait for the GPU.
    is_over: Callable[[], bool] | None = None  # Only a rank has this. It is not killed when its time is over.


class EngineHandle:
    def __init__(self, parent_folder: Path, server: ForkServer) -> None:
        """Asks for a fresh process, whose files go in a folder of its own beside the lease."""
        self.is_trusted = True
        self.sandbox: Sandbox | None = None  # Its limits hold from the next message on.
        self._server = server
        self._supervisor, self._engine = server.fork()
        self.folder = Path(tempfile.mkdtemp(dir=parent_folder))
        self._record = FlightRecord(self.folder)
        self._process: psutil.Process | None = None
        self._exit_code: int | None = None
        self._in_use = threading.RLock()
        self._stopping = self._was_killed = False
        self._watcher: threading.Thread | None = None
        self._exceeded: str | None = None  # The sandbox's limit for which it was killed.

    @property
    def has_lease(self) -> bool:
        return not self._was_killed and self._record.access in (Access.SHARED, Access.EXCLUSIVE)

    @property
    def is_blocked(self) -> bool:
        """Whether the process is waiting for the lease, or its death is being waited for."""
        return self._was_killed or self._record.access is None

    def ask(self, message: object, case_id: str, limits: TimeLimits) -> Any:
        """The process's answer, or a `Fault` if it gives none. It is None if the process was stopped on purpose."""
        with self._in_use:
            if self._stopping:
                return None
            if self.sandbox and not self._watcher:
                self._watcher = threading.Thread(target=self._watch, args=(self.sandbox, self._process), daemon=True)
                self._watcher.start()
            answer = self._answer_to(message, case_id, limits)
            return None if self._stopping else answer

    def located(self, timeout: Fault) -> tuple[Fault, Waits]:
        """Adds where a rank is that has not finished, and what it waits for."""
        if self._process:
            with contextlib.suppress(psutil.Error):
                self._process.send_signal(STACK_SIGNAL)
            time.sleep(2 * _TICK_S)
        stack, waits = self._record.whereabouts()
        side = Side.CANDIDATE if self._record.side is Side.CANDIDATE else timeout.side
        return replace(timeout, side=side, traceback=stack), waits

    def kill(self) -> None:
        """Any thread may call this. It does not wait."""
        self._stopping = True
        self._send_kill()

    def close(self) -> None:
        """Ends the process, waits for that, and removes its files."""
        if self._record.access is Access.NONE:  # It holds no lease, so a neighbour's timing can end first.
            with contextlib.suppress(OSError), nothing_measured(self.folder.parent):
                self._close()
        self._close()

    def _close(self) -> None:
        self.kill()
        with self._in_use:
            if not self._supervisor.closed:
                self._reap()
                self._supervisor.close()
                self._engine.close()
                remove_folder(self.folder)

    def _answer_to(self, message: object, case_id: str, limits: TimeLimits) -> Any:
        clock = _TaskClock(self._record)
        with contextlib.suppress(EOFError, OSError, pickle.UnpicklingError, psutil.NoSuchProcess):
            while not self._process:  # The fork server may still be importing.
                self._server.thaw()
                if self._supervisor.poll(_TICK_S):
                    self._parent, self._process = map(psutil.Process, self._supervisor.recv())
                elif (fault := clock.tick(None, case_id, limits)) or self._stopping:
                    return fault
            self._engine.send(message)
            while not self._stopping:
                if self._engine in (ready := wait([self._engine, self._supervisor], _TICK_S)):
                    return self._engine.recv() if self.is_trusted else self._checked_answer(case_id)
                if ready:
                    break
                if fault := clock.tick(self._process, case_id, limits):
                    if self._record.has_crashed():
                        break
                    if not limits.is_over:
                        self._reap()
                    return fault
        self._reap()
        if self._exceeded:
            return Fault(case_id, self._record.side, Status.CRASHED, self._exceeded, printed=self._record.printed())
        return self._record.death(case_id, self._exit_code)

    def _checked_answer(self, case_id: str) -> TaskResult | Fault:
        if result := untrusted.decoded(self._engine.recv_bytes(untrusted.MAX_BYTES)):
            return result
        self._reap()
        return Fault(case_id, Side.CANDIDATE, Status.CRASHED, "wrote to its process's connection to the worker")

    def _watch(self, sandbox: Sandbox, process: psutil.Process) -> None:
        """For as long as the process lives, since its threads and children go on between tasks."""
        while process.is_running():
            if exceeded := sandbox.exceeded(process.pid, self.folder):
                self._exceeded = exceeded
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
                return
            time.sleep(_TICK_S)

    def _send_kill(self) -> None:
        self._was_killed = True
        if self._process and self._process.is_running():  # Its id is not another's by now.
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
            with contextlib.suppress(psutil.Error):  # It may not lead its group yet.
                self._process.kill()

    def _reap(self) -> None:
        """A context that is torn down disturbs the GPU, so no timing starts until the process has gone."""
        if not self._process or self._exit_code is not None:
            return
        with contextlib.suppress(psutil.Error):
            self._parent.resume()  # A frozen supervisor would neither report nor clean up.
        self._supervisor.poll(_TICK_S * (not self._stopping))  # One that is dying keeps its own exit code.
        self._send_kill()
        with contextlib.suppress(EOFError, OSError), nothing_measured(self.folder.parent):
            if self._supervisor.poll(_DYING_S):
                self._exit_code = self._supervisor.recv()


class _TaskClock:
    """Counts a task's own time, which leaves out its waits for the lease, and apart from that its builds."""

    def __init__(self, record: FlightRecord) -> None:
        self._record, self._last = record, time.monotonic()
        self._spent_s, self._frozen_s = dict.fromkeys(Side, 0.0), 0.0
        self._build_s, self._call_s, self._step = 0.0, 0.0, record.step
        self._first: tuple[float, int] | None = None  # At the first tick: its waits for a core, and its memory.

    def tick(self, process: psutil.Process | None, case_id: str, limits: TimeLimits) -> Fault | None:
        """The fault, if the task has to be ended."""
        record, now = self._record, time.monotonic()
        elapsed_s, self._last = min(now - self._last, _STALL_S), now
        status = process.status() if process else None
        frozen = status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        self._frozen_s = self._frozen_s + elapsed_s if status == psutil.STATUS_STOPPED else 0.0
        if record.is_building and record.access is Access.NONE and not frozen:
            self._build_s += elapsed_s
        elif frozen or record.access is not None:
            self._spent_s[record.side] += elapsed_s
        in_call = record.access is Access.EXCLUSIVE and record.side is Side.CANDIDATE and record.step == self._step
        self._call_s, self._step = self._call_s + elapsed_s if in_call else 0.0, record.step
        queued_s, rss = (_queued_s(process.pid), process.memory_info().rss) if process else (0.0, 0)
        self._first = self._first or (queued_s, rss)
        memory = psutil.virtual_memory()
        if memory.percent > _FULL_PERCENT and rss - self._first[1] > _HOG_SHARE * memory.total:
            return Fault(case_id, record.side, Status.CRASHED, "exhausted the node's memory", printed=record.printed())
        if self._build_s > limits.build_s:
            detail = f"did not build within measure.build_timeout_s={limits.build_s:g}"
            return Fault(case_id, record.side, Status.TIMEOUT, detail, printed=record.printed(), in_build=True)
        if self._call_s > limits.call_s and not frozen:
            detail = f"did not return from a call within {limits.call_s:.3g} s"
            return Fault(case_id, Side.CANDIDATE, Status.TIMEOUT, detail, printed=record.printed())
        is_over = limits.is_over is not None and limits.is_over()
        if sum(self._spent_s.values()) <= limits.task_s and self._frozen_s <= _FROZEN_S and not is_over:
            return None
        detail = f"did not finish within measure.timeout_s={limits.task_s:g}"
        starved = queued_s - self._first[0] > limits.task_s / 2
        if frozen:
            detail = "did not finish, as its process was stopped"
        elif starved:
            detail += ", as its process waited for a core for most of that time"
        # The side that used the time need not be the one that is running at the end.
        side = max(reversed(Side), key=self._spent_s.__getitem__)
        excused = frozen or starved
        return Fault(case_id, side, Status.TIMEOUT, detail, not excused, printed=record.printed(), outside=excused)


def _queued_s(pid: int) -> float:
    """How long a process's main thread has waited for a core, in all. It is zero where the system does not say."""
    try:
        return int(Path(f"/proc/{pid}/schedstat").read_bytes().split()[1]) / 1e9
    except (OSError, ValueError, IndexError):
        return 0.0
