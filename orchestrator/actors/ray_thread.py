"""Makes the driver's calls to Ray on a thread that can be given up on, since Ray's calls have no time limit."""

import atexit
import contextlib
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from orchestrator.actors.health import RayHealth
from orchestrator.errors import UserError

T = TypeVar("T")

_TICK_S = 0.1
_NOTICED_WITHIN_S = 1.5
_REFUSAL_S = 6.0
# After an interrupt Ray has this long in all, and any one call at least the second figure. The rest of a stop's time
# is for the rows and the summary, which need a third of a second of CPU and may get little of it.
_AFTER_INTERRUPT_S, _MIN_S = 6.0, 1.0


class RayLost(UserError):
    """Ray cannot be called again in this process."""


class RayThread:
    """It serves one connection. The system ends an embedded Ray when the thread that started it ends."""

    def __init__(self, interrupted_at: Callable[[], float | None]) -> None:
        # Larger values go through the raylet's shared memory, and Ray ends a process that finds it gone.
        os.environ.setdefault("RAY_max_direct_call_object_size", str(8 << 20))
        self.health = RayHealth()
        self.lost: str | None = None
        # It is entered and left on the thread, and never left once Ray is lost.
        self.connection = contextlib.ExitStack()
        self._interrupted_at = interrupted_at
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="ray-calls", daemon=True).start()

    def call(
        self, function: Callable[[], T], within_s: float = float("inf"), tick: Callable[[], None] = lambda: None
    ) -> T:
        """Raises `RayLost` if Ray has died or takes too long. `tick` is called now and then during the wait."""
        self._require_ray()
        began, future = time.monotonic(), Future[T]()
        self._calls.put((function, future))
        while not wait([future], _TICK_S).done:
            tick()
            if interrupted_at := self._interrupted_at():
                within_s = min(within_s, max(_MIN_S, interrupted_at + _AFTER_INTERRUPT_S - began))
            if time.monotonic() - began > within_s:
                self.give_up("Ray does not answer")
            # A start that refuses its pool shuts Ray down itself, and then has the better reason to give.
            if self.health.trouble and self.health.starting and wait([future], _REFUSAL_S).done:
                break
            self._require_ray()
        if future.exception() and not isinstance(future.exception(), UserError):
            for _ in range(round(_NOTICED_WITHIN_S / _TICK_S)):  # A death of Ray may be behind the error.
                time.sleep(_TICK_S)
                self._require_ray()
        return future.result()

    def give_up(self, why: str) -> None:
        self.lost = self.lost or why
        if shutdown := getattr(sys.modules.get("ray"), "shutdown", None):
            atexit.unregister(shutdown)

    def close(self) -> None:
        self.health.stop()
        if not self.lost:  # Otherwise the thread keeps the connection from the collector, which would leave it.
            self._calls.put(None)

    def _require_ray(self) -> None:
        if why := self.lost or self.health.trouble:
            self.give_up(why)
            raise RayLost(why)

    def _serve(self) -> None:
        while call := self._calls.get():
            function, future = call
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)
