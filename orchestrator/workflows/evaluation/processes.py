"""The pool's processes as coroutines see them: each is taken, asked one thing after another, and discarded."""

import asyncio
import contextlib
import heapq
import itertools
import time
from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING

from orchestrator.actors.messages import Answered, Joined, Request, TaskResult
from orchestrator.actors.ray_thread import RayLost, RayThread
from orchestrator.errors import UserError
from orchestrator.records import Environment
from orchestrator.workflows.sweep import differences, identity

if TYPE_CHECKING:
    from orchestrator.actors.pool import Pool

_POLL_S = 0.02  # A new submission waits for this long at most.


@dataclass(eq=False)
class PoolProcess:
    slot: int
    is_builder: bool
    is_alive: bool = True
    answer: asyncio.Future[TaskResult] | None = None


class Processes:
    """All of it runs on one event loop. The oldest submission gets the next process, whatever it needs one for."""

    def __init__(self, pool: "Pool", ray: RayThread, wait_s: float) -> None:
        self.environment: Environment | None = None
        self._pool, self._ray, self._wait_s, self._last_alive = pool, ray, wait_s, time.monotonic()
        self._by_slot: dict[int, PoolProcess] = {}
        self._fresh: list[PoolProcess] = []
        self._kept: list[PoolProcess] = []  # The judges that are idle, the longest so first.
        self._order = itertools.count()
        # For builders and for the others: a heap of each waiter's age, a tie-breaker, and its future.
        self._waiting: dict[bool, list[tuple[int, int, asyncio.Future[PoolProcess]]]] = {False: [], True: []}

    @property
    def has_idle_builder(self) -> bool:
        return any(process.is_builder for process in self._fresh)

    async def take(self, age: int, is_builder: bool = False) -> PoolProcess:
        """A process that has run nobody's code."""
        future: asyncio.Future[PoolProcess] = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting[is_builder], (age, next(self._order), future))
        self._hand_out()
        return await future

    async def ask(self, process: PoolProcess, request: Request) -> TaskResult:
        if not process.is_alive:
            return TaskResult()
        process.answer = answer = asyncio.get_running_loop().create_future()
        self._ray.call(partial(self._pool.send, process.slot, request))
        return await answer

    def discard(self, process: PoolProcess) -> None:
        if process.is_alive and not process.answer:
            self._forget(process)
            self._ray.call(partial(self._pool.replace, process.slot))

    def keep(self, judge: PoolProcess) -> None:
        """Leaves a process as it is, until half of the slots hold such."""
        self._kept += [judge] if judge.is_alive else []

    def reclaim(self, judge: PoolProcess | None) -> bool:
        """Takes a kept process again, if it is still there."""
        if is_there := judge in self._kept:
            self._kept.remove(judge)
        return is_there

    def poll(self) -> None:
        """Raises `UserError` if the pool can no longer serve."""
        while len(self._kept) > self._pool.on_gpus // 2:
            self.discard(self._kept[0])
        for event in self._ray.call(lambda: list(self._pool.poll(_POLL_S))):
            self._join(event) if isinstance(event, Joined) else self._hear(event)
        self._hand_out()
        if self._pool.on_gpus:
            self._last_alive = time.monotonic()
        elif time.monotonic() - self._last_alive > self._wait_s:
            why = "; ".join(self._pool.notes[-3:]) or f"Ray placed none within cluster.wait_s={self._wait_s:g}"
            raise UserError(f"No worker is left: {why}.")

    def close(self) -> None:
        with contextlib.suppress(RayLost):
            self._ray.call(self._pool.end)

    def _join(self, event: Joined) -> None:
        if not event.is_builder:
            self.environment = first = self.environment or event.environment
            if changed := differences(identity(asdict(first)), identity(asdict(event.environment))):
                raise UserError(f"The workers on {first.host} and {event.environment.host} differ: {changed}.")
        self._by_slot[event.slot] = PoolProcess(event.slot, event.is_builder)
        self._fresh.append(self._by_slot[event.slot])

    def _hear(self, event: Answered) -> None:
        if not (process := self._by_slot.get(event.slot)):
            return
        if not event.stays:
            self._forget(process)
        answer, process.answer = process.answer, None
        if answer and not answer.done():
            answer.set_result(event.result or TaskResult(fault=event.fault))

    def _forget(self, process: PoolProcess) -> None:
        process.is_alive = False
        del self._by_slot[process.slot]
        self._fresh, self._kept = ([one for one in idle if one.is_alive] for idle in (self._fresh, self._kept))

    def _hand_out(self) -> None:
        for process in list(self._fresh):
            if (waiting := self._waiting[process.is_builder]) and not (future := heapq.heappop(waiting)[2]).done():
                self._fresh.remove(process)
                future.set_result(process)
