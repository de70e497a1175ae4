"""The driver's record of a case whose ranks are running, on one worker or several."""

from collections.abc import Sequence
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from orchestrator.actors.slot import WorkerSlot
from orchestrator.records import Rank, RankResult, Seat, Status
from orchestrator.scheduling.groups import Group


class RunningGroup:
    """No rank is killed before all have answered, or its peers would fail too and could take the blame."""

    def __init__(self, key: tuple[int, int], group: Group, workers: Sequence[WorkerSlot]) -> None:
        """`key` has the ids of the job and of the group, and `workers` has each rank's worker."""
        self._key, self.group, self._actors = key, group, {worker: worker.actor for worker in workers}
        self.results: list[RankResult] | None = []  # None once a worker is lost.
        self._is_halted = self._is_closing = False
        places = [worker.place for worker in workers if worker.place]
        seats = tuple(Seat(place.node, place.gpu, place.address, place.port) for place in places)
        ranks = [Rank(at, seats, f"{places[0].folder}/store-{key[1]}") for at in range(len(seats))]
        self.calls = [
            actor.run_ranks.remote(
                key, group.case, [one for one in ranks if workers[one.number] is worker], *worker.received
            )
            for worker, actor in self._actors.items()
        ]

    def hear(self, ready: set[Any]) -> None:
        """No call is left once the processes are gone, and the GPUs are free."""
        for call in [call for call in self.calls if call in ready]:
            self.calls.remove(call)
            if not self._is_closing:
                self._take(call)
        if not (self.calls or self._is_closing):
            self.calls = [actor.close_ranks.remote(self._key) for actor in self._actors.values()]
            self._is_closing = True

    def _take(self, call: Any) -> None:
        try:
            results = ray.get(call)
        except RayTaskError:
            raise
        except RayError:
            results = None
        self.results = None if results is None or self.results is None else self.results + results
        has_failed = results is None or not all(one.row and one.row.status is Status.PASSED for one in results)
        if has_failed and self.calls and not self._is_halted:
            self._is_halted = True
            for actor in self._actors.values():
                actor.halt_ranks.remote(self._key)
