"""A worker's hold on one engine process: it sends it messages, keeps its time, and says why it died."""

import contextlib
import os
import pickle
import shutil
import signal
import threading
import time
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import psutil

from orchestrator.actors.flight_recorder import FlightRecord
from orchestrator.platform.gpu_lease import nothing_measured
from orchestrator.records import Fault, Side, Status

_TICK_S = 0.1
_STALL_S = 2.0  # A longer tick means that the worker was suspended, and perhaps the process with it.
_DYING_S = 20.0  # The driver has to free all of a process's GPU memory.
# Ray ends workers once 95% of a node's memory is in use. A case that has taken this much of it is ended before that.
_FULL_PERCENT, _HOG_SHARE = 90.0, 0.1


class EngineHandle:
    def __init__(self, folder: Path, supervisor: Connection, engine: Connection) -> None:
        self.record, self._folder = FlightRecord(folder), folder
        self._supervisor, self._engine = supervisor, engine
        self._process: psutil.Process | None = None
        self._exit_code: int | None = None
        self._in_use = threading.RLock()
        self._stopping = False

    def ask(self, message: object, case_id: str, timeout_s: float) -> Any:
        """The process's answer, or a `Fault` if it gives none. It is None if the process was stopped on purpose."""
        with self._in_use:
            if self._stopping:
                return None
            answer = self._answer_to(message, case_id, timeout_s)
            return None if self._stopping else answer

    def kill(self) -> None:
        """Any thread may call this. It does not wait."""
        self._stopping = True
        self._send_kill()

    def close(self) -> None:
        """Ends the process, waits for that, and removes its files."""
        self.kill()
        with self._in_use:
            if not self._supervisor.closed:
                self._reap()
                shutil.rmtree(self._folder, ignore_errors=True)
                self._supervisor.close()
                self._engine.close()

    def _answer_to(self, message: object, case_id: str, timeout_s: float) -> Any:
        clock = _TaskClock(self.record)
        if self._process:
            self._send(message)
        else:  # A job is more than a socket holds, and nothing reads it while the fork server is importing.
            threading.Thread(target=self._send, args=[message], daemon=True).start()
        with contextlib.suppress(EOFError, OSError, pickle.UnpicklingError, psutil.NoSuchProcess):
            while not self._stopping:
                ready = wait([self._engine, self._supervisor], _TICK_S)
                if self._supervisor in ready and not self._process:
                    self._process = psutil.Process(self._supervisor.recv())
                elif self._engine in ready and self._process:
                    return self._engine.recv()
                elif self._supervisor in ready:
                    break
                elif fault := clock.tick(self._process, case_id, timeout_s):
                    if self.record.has_crashed():
                        break
                    self._reap()
                    return fault
        self._reap()
        return self.record.death(case_id, self._exit_code)

    def _send(self, message: object) -> None:
        with contextlib.suppress(OSError):
            self._engine.send(message)

    def _send_kill(self) -> None:
        if self._process and self._process.is_running():  # Its id is not another's by now.
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
            with contextlib.suppress(psutil.Error):  # It may not lead its group yet.
                self._process.kill()

    def _reap(self) -> None:
        """A context that is torn down disturbs the GPU, so no timing starts until the process has gone."""
        if not self._process:
            return
        self._supervisor.poll(_TICK_S * (not self._stopping))  # One that is dying keeps its own exit code.
        self._send_kill()
        with contextlib.suppress(EOFError, OSError), nothing_measured(self._folder.parent):
            if self._exit_code is None and self._supervisor.poll(_DYING_S):
                self._exit_code = self._supervisor.recv()


class _TaskClock:
    """Counts a task's own time, which leaves out its waits for the lease."""

    def __init__(self, record: FlightRecord) -> None:
        self._record, self._last = record, time.monotonic()
        self._spent_s = dict.fromkeys(Side, 0.0)
        self._first: tuple[float, int] | None = None  # At the first tick: its waits for a core, and its memory.

    def tick(self, process: psutil.Process | None, case_id: str, timeout_s: float) -> Fault | None:
        """The fault, if the task has to be ended."""
        record, now = self._record, time.monotonic()
        elapsed_s, self._last = min(now - self._last, _STALL_S), now
        frozen = bool(process and process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP))
        if frozen or record.access is not None:
            self._spent_s[record.side] += elapsed_s
        queued_s, rss = (_queued_s(process.pid), process.memory_info().rss) if process else (0.0, 0)
        self._first = self._first or (queued_s, rss)
        memory = psutil.virtual_memory()
        if memory.percent > _FULL_PERCENT and rss - self._first[1] > _HOG_SHARE * memory.total:
            return Fault(case_id, record.side, Status.CRASHED, "exhausted the node's memory", printed=record.printed())
        if sum(self._spent_s.values()) <= timeout_s:
            return None
        detail = f"did not finish within measure.timeout_s={timeout_s:g}"
        starved = queued_s - self._first[0] > timeout_s / 2
        if frozen:
            detail += ", as its process was stopped"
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
