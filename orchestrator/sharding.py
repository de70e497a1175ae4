"""Cases into shards. Pure: no clock, no Ray."""

import math
from collections import deque
from collections.abc import Iterable, Set

from orchestrator.records import Case

# At a few milliseconds a case this fills a worker's time slice, and the driver handles about one call a second for it.
MAX_SHARD = 256
# cuDNN builds a plan for every new convolution shape.
_SLOWNESS = {"sequence": 50, "convolution": 5, "attention": 5}


def slowness(case: Case) -> int:
    """Roughly how many ordinary cases take as long as this one."""
    return _SLOWNESS.get(case.family, 1)


class Backlog:
    """Cases waiting for a worker. A shard holds one operator's cases, so its compiled kernels stay warm."""

    def __init__(self, cases: Iterable[Case]) -> None:
        by_op: dict[str, deque[Case]] = {}
        for case in cases:
            by_op.setdefault(case.op, deque()).append(case)
        # Slow operators go first and then rare ones, so that the tail is made of quick cases that split evenly.
        order = sorted(by_op, key=lambda op: (-slowness(by_op[op][0]), len(by_op[op]), op))
        self._by_op = {op: by_op[op] for op in order}
        self._count = self._total = sum(map(len, by_op.values()))

    def __len__(self) -> int:
        return self._count

    def has(self, op: str) -> bool:
        return bool(self._by_op[op])

    def take(self, workers: int, last_op: str | None = None, busy_ops: Set[str] = frozenset()) -> list[Case]:
        """The next shard, or an empty list. Shards shrink toward the tail, so that workers finish together.

        A worker keeps to its last operator, and then takes one that no other on its GPU is on. So few of them load and
        compile the same kernels, and work for the host is mixed with work for the GPU.
        """
        if not (waiting := self._queue_for(last_op, busy_ops)):
            return []
        # The more workers there are, the more the many small calls of a long run's tail would queue up at the driver.
        smallest = min(workers // 4, self._total // (16 * workers))
        size = min(MAX_SHARD, max(smallest, math.ceil(self._count / (3 * workers))))
        # Or one worker would hand the same slow cases back, slice after slice, while the others ran dry.
        size = math.ceil(size / slowness(waiting[0]))
        shard = [waiting.popleft() for _ in range(min(size, len(waiting)))]
        self._count -= len(shard)
        return shard

    def _queue_for(self, last_op: str | None, busy_ops: Set[str]) -> deque[Case] | None:
        if own := self._by_op.get(last_op or ""):
            return own
        queues = {op: waiting for op, waiting in self._by_op.items() if waiting}
        most_work = max(queues.values(), key=lambda waiting: len(waiting) * slowness(waiting[0]), default=None)
        return next((waiting for op, waiting in queues.items() if op not in busy_ops), most_work)

    def put_back(self, cases: list[Case]) -> None:
        for case in reversed(cases):
            self._by_op[case.op].appendleft(case)
        self._count += len(cases)

    def drop(self, op: str) -> list[Case]:
        """Remove and return what is left of an operator."""
        dropped, self._by_op[op] = list(self._by_op.get(op, ())), deque()
        self._count -= len(dropped)
        return dropped
