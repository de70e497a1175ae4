"""Keeps a worker on each GPU, hands out shards, and turns whatever Ray reports into a few events."""

import contextlib
import logging
import socket
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.actors import chunked_args, flight_recorder
from orchestrator.actors.events import Answered, Joined
from orchestrator.actors.placement import Placement, ResourceRequest
from orchestrator.actors.slot import Phase, WorkerSlot
from orchestrator.actors.spares import Spares
from orchestrator.actors.worker import SLICE_S, Job, Place, Refusal, Reply, Worker
from orchestrator.errors import UserError, describe
from orchestrator.records import Environment, Fault, Side, Status
from orchestrator.scheduling.scheduler import Shard

log = logging.getLogger(__name__)

START_S = 300.0  # to import torch and the backend, which from a cold network disk can take minutes
EXAMINE_S = 30.0  # a node that cannot run a tiny task in this time counts as lost
_PLACED_WITHIN_S = 15.0
_GROW_EVERY_S = 2.0
_FAILED_STARTS = 3  # In a row on one GPU, before it is retired. A death that may have come from outside counts half.
_FAILED_LOADS = 10  # In a row on a GPU that has loaded the same backend before.
_STALL_S = 5.0  # A longer gap between two polls means that the driver was suspended, and perhaps the workers with it.


class Pool:
    def __init__(self, demand: ResourceRequest, job: Job, spares: Spares | None = None) -> None:
        self._spares = spares or Spares()
        self.notes: list[str] = []  # what an operator of the cluster should hear of
        self._demand, self._timeout_s = demand, job.measure.timeout_s
        self._job_parts = chunked_args.parts_of(job)
        # With Ray's own restarts and retries, a crashing case would run again behind the scheduler's back.
        self._actor_class = ray.remote(max_restarts=0, max_task_retries=0)(Worker)
        self._placement = Placement(demand)
        self._examine = ray.remote(num_cpus=0, max_retries=0)(flight_recorder.examine)
        self._slots: list[WorkerSlot] = []
        self._names: dict[str, str] = {}  # of the GPUs seen, for messages
        self._retired: set[str] = set()
        self._failed_starts: defaultdict[str, float] = defaultdict(float)
        self._proven: set[str] = set()  # The GPUs on which a worker has started.
        self._cleaning: list[Any] = []
        self._grown = self._polled = time.monotonic()
        self._add(demand.workers)

    @property
    def starting(self) -> bool:
        return any(slot.phase in (Phase.STARTING, Phase.EXAMINING) and not slot.joined for slot in self._slots)

    @property
    def placing(self) -> bool:
        return any(slot.phase is Phase.PLACING for slot in self._slots)

    @property
    def expecting(self) -> bool:
        """Whether a fresh worker is on its way. One that has long waited for a GPU is not."""
        recent = time.monotonic() - _PLACED_WITHIN_S
        return any(
            slot.phase in (Phase.STARTING, Phase.EXAMINING) or (slot.phase is Phase.PLACING and slot.since > recent)
            for slot in self._slots
        )

    @property
    def busy(self) -> bool:
        return any(slot.phase is Phase.RUNNING for slot in self._slots)

    @property
    def alive(self) -> bool:
        return any(slot.phase not in (Phase.PLACING, Phase.PARKED) for slot in self._slots)

    def send(self, number: int, shard: Shard) -> None:
        slot = self._slots[number]
        # A shard's last case may start at the end of the slice, and still gets its full time.
        allowed_s = self._timeout_s + SLICE_S * (len(shard.cases) > 1)
        slot.expect(Phase.RUNNING, slot.actor.run.remote(shard), allowed_s)

    def replace(self, number: int) -> None:
        slot = self._slots[number]
        ray.kill(slot.actor)
        if slot.place:
            self._cleaning.append(self._on_node(slot.place, None, None))
        self._spawn(slot)

    def retire(self, gpu: str, why: str) -> list[int]:
        """Stop using a GPU. Returns the slot that loses its worker, if one does."""
        if gpu in self._retired:
            return []
        self._retired.add(gpu)
        holders = [slot for slot in self._slots if slot.place and slot.gpu == gpu]
        self._note(f"retired {self._names[gpu]}: it {why}")
        for slot in holders:
            self.replace(slot.number)  # the replacement parks itself there
        return [slot.number for slot in holders]

    def poll(self, timeout_s: float) -> Iterator[Joined | Answered]:
        calls = {slot.call: slot for slot in self._slots if slot.call is not None}
        if calls:
            ray.wait(list(calls), timeout=timeout_s)
        else:
            time.sleep(timeout_s)
        now = time.monotonic()  # read first, so that a stalled driver never takes an answer for a timeout
        if (gap_s := now - self._polled) > _STALL_S:
            for slot in self._slots:
                slot.deadline += gap_s
        self._polled = now
        ready = set(ray.wait(list(calls), num_returns=len(calls), timeout=0)[0]) if calls else set()
        for call, slot in calls.items():
            if slot.call is not call:
                continue
            if call in ready:
                yield from self._answered(slot)
            elif now > slot.deadline:
                yield from self._lost(slot, None)
        # While a worker is being replaced its own GPU looks free.
        if self._demand.grows and now - self._grown > _GROW_EVERY_S and not (self.placing or self.expecting):
            self._grown = now
            self._add(self._placement.free_gpus())

    def close(self) -> None:
        """Ends this run's actors, and nobody else's."""
        idle = [slot for slot in self._slots if slot.phase in (Phase.IDLE, Phase.PARKED)]
        kept = self._spares.keep([slot.actor for slot in idle if slot.phase is Phase.IDLE])
        idle = [slot for slot in idle if slot.actor not in kept]
        stops = [slot.actor.stop.remote() for slot in idle]
        for slot in self._slots:
            if slot not in idle and slot.actor not in kept:
                ray.kill(slot.actor)
                if slot.place and slot.phase is not Phase.EXAMINING:
                    self._cleaning.append(self._on_node(slot.place, None, None))
        if waiting := stops + self._cleaning + [slot.call for slot in self._slots if slot.phase is Phase.EXAMINING]:
            with contextlib.suppress(RayError):
                ray.wait(waiting, num_returns=len(waiting), timeout=3)
        for slot in idle:
            ray.kill(slot.actor)

    def close_without_ray(self) -> None:
        """Ends this machine's workers. Those elsewhere end by themselves, once this process or their raylet has."""
        folders = [slot.place.folder for slot in self._slots if slot.place and slot.place.host == socket.gethostname()]
        for folder in folders:
            flight_recorder.kill_worker(folder)
        flight_recorder.clean_up(*folders)

    def _add(self, count: int) -> None:
        for _ in range(count):
            self._slots.append(WorkerSlot(len(self._slots)))
            self._spawn(self._slots[-1])

    def _spawn(self, slot: WorkerSlot) -> None:
        spare = self._spares.take()
        slot.actor = spare or self._actor_class.options(**self._placement.options()).remote()
        slot.place, slot.joined, slot.fresh = None, False, spare is None
        slot.expect(Phase.PLACING, slot.actor.place.remote())

    def _answered(self, slot: WorkerSlot) -> Iterator[Joined | Answered]:
        try:
            answer = ray.get(slot.call)
        except RayError as error:
            yield from self._lost(slot, error)
            return
        match answer:
            case Place():
                slot.place = answer
                self._names[slot.gpu] = slot.name
                if slot.gpu in self._retired:
                    slot.expect(Phase.PARKED)
                else:
                    for part in self._job_parts[:-1]:
                        slot.actor.receive.remote(part)
                    call = slot.actor.receive_and_start.remote(self._job_parts[-1], slot.number)
                    slot.expect(Phase.STARTING, call, START_S)
            case Refusal(bad_gpu=False):
                raise UserError(answer.message)
            case Refusal():
                self._failed_to_start(slot, answer.message)
            case Environment() if slot.place and not self._placement.admits(slot.place.node, answer):
                self._skip_gpu(slot, slot.place)
            case Environment():
                self._failed_starts[slot.gpu], slot.joined = 0, True
                self._proven.add(slot.gpu)
                slot.expect(Phase.IDLE)
                yield Joined(slot.number, slot.gpu, answer, slot.fresh)
            case Reply():
                stays = not (answer.fault or answer.worn_out)
                slot.expect(Phase.IDLE) if stays else self.replace(slot.number)
                yield Answered(slot.number, answer.table, answer.fault, stays)
            case _ if not slot.joined:  # From here on it is the examination's: a fault, or None if nothing was running.
                self._died_starting(slot, answer)
            case _:
                ray.kill(slot.actor)
                self._spawn(slot)
                yield Answered(slot.number, None, answer, stays=False)

    def _lost(self, slot: WorkerSlot, error: RayError | None) -> Iterator[Answered]:
        """A call failed, or with no error, ran out of time."""
        if isinstance(error, RayTaskError) and slot.phase in (Phase.PLACING, Phase.STARTING):
            raise error  # The worker is alive, no kernel has run in it, and our own code raised.
        if slot.phase in (Phase.RUNNING, Phase.STARTING):
            assert slot.place
            allowed_s = self._timeout_s if slot.joined else START_S
            # Only a node that answers can accuse a case. If it is dead or frozen, nobody is blamed.
            slot.expect(
                Phase.EXAMINING, self._on_node(slot.place, None if error else allowed_s, _cause(error)), EXAMINE_S
            )
        elif slot.phase is Phase.EXAMINING:
            self._note(f"lost {slot.name}: its node died or froze, and its cases were queued again")
            ray.kill(slot.actor)
            self._spawn(slot)
            yield Answered(slot.number, None, None, stays=False)
        else:
            self._failed_starts[""] += 1
            if self._failed_starts[""] > _FAILED_STARTS * len(self._slots) and not self._names:
                needs = "Every node needs this package, and room in its temporary folder."
                raise UserError(f"Ray cannot start a worker. {needs} {error}")
            self.replace(slot.number)

    def _skip_gpu(self, slot: WorkerSlot, place: Place) -> None:
        if self._placement.avoids(place.node):
            self.replace(slot.number)  # Its next worker goes to another node.
        else:  # Its node has GPUs of both kinds, and Ray would offer this one again.
            slot.expect(Phase.PARKED)
            self._add(1)

    def _died_starting(self, slot: WorkerSlot, fault: Fault | None) -> None:
        hung = fault is not None and fault.status is Status.TIMEOUT
        weight = 1 if fault and fault.explained else 0.5
        # A death in the backend's code tells against a GPU only if that code loads on others, and never has there.
        if not (fault and fault.side is Side.CANDIDATE) or (self._proven and slot.gpu not in self._proven):
            verb = "hangs" if hung else "kills"
            self._failed_to_start(slot, f"{verb} a worker as it starts", weight)
            return
        self._failed_starts[slot.gpu] += weight
        everywhere = min(self._failed_starts[gpu] for gpu in self._names) >= _FAILED_STARTS
        if everywhere or self._failed_starts[slot.gpu] >= _FAILED_LOADS:
            detail = f"did not finish within {START_S:g} s" if hung else fault.detail
            raise UserError(f"The backend or a plugin cannot be used: as it was loaded, it {detail}.")
        self.replace(slot.number)

    def _failed_to_start(self, slot: WorkerSlot, why: str, weight: float = 1) -> None:
        self._failed_starts[slot.gpu] += weight
        if self._failed_starts[slot.gpu] >= _FAILED_STARTS:
            self.retire(slot.gpu, why)
        else:
            self.replace(slot.number)

    def _on_node(self, place: Place, timeout_s: float | None, cause: str | None) -> Any:
        strategy = NodeAffinitySchedulingStrategy(place.node, soft=False)
        return self._examine.options(scheduling_strategy=strategy).remote(place.folder, timeout_s, cause)

    def _note(self, note: str) -> None:
        log.warning("%s", note)
        self.notes.append(note)


def _cause(error: RayError | None) -> str | None:
    if isinstance(error, RayTaskError):
        return f"broke the worker, which raised {describe(error.cause)}"
    return "exhausted the node's memory, and Ray killed the worker" if isinstance(error, OutOfMemoryError) else None
