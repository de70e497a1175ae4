"""Keeps a worker on each GPU, hands out shards, and turns whatever Ray reports into a few events."""

import contextlib
import logging
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import pyarrow as pa
import ray
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.actors import recorder
from orchestrator.actors.cluster import Demand, gpus_by_type
from orchestrator.actors.worker import SLICE_S, Job, Place, Refusal, Reply, Worker
from orchestrator.errors import UserError
from orchestrator.records import Environment, Fault
from orchestrator.scheduler import Shard

log = logging.getLogger(__name__)

START_S = 300.0  # to import torch and the backend, which from a cold network disk can take minutes
EXAMINE_S = 30.0  # a node that cannot run a tiny task in this time counts as lost
_PLACED_WITHIN_S = 15.0
_GROW_EVERY_S = 2.0
_FAILED_STARTS = 3  # in a row on one GPU, before it is retired


@dataclass(frozen=True)
class Joined:
    slot: int
    gpu: str
    environment: Environment


@dataclass(frozen=True)
class Answered:
    """A worker's call has ended: with rows, or with a fault, or both. Unless `stays`, the worker is gone."""

    slot: int
    table: pa.Table | None
    fault: Fault | None
    stays: bool


class _Phase(Enum):
    PLACING = auto()  # waits for a GPU, for as long as that takes
    STARTING = auto()
    IDLE = auto()
    RUNNING = auto()
    EXAMINING = auto()  # the worker is dead, and its node is being asked why
    PARKED = auto()  # holds a retired GPU, so that Ray does not offer it again


@dataclass
class _Slot:
    number: int
    actor: Any = None
    phase: _Phase = _Phase.PLACING
    call: Any = None
    since: float = 0.0
    deadline: float = float("inf")
    place: Place | None = None

    def expect(self, phase: _Phase, call: Any = None, within_s: float = float("inf")) -> None:
        self.phase, self.call, self.since = phase, call, time.monotonic()
        self.deadline = self.since + within_s

    @property
    def gpu(self) -> str:
        assert self.place
        return f"{self.place.node}/{self.place.gpu or f'cpu{self.number}'}"

    @property
    def name(self) -> str:
        assert self.place
        return f"{f'GPU {self.place.gpu}' if self.place.gpu else f'worker {self.number}'} of {self.place.host}"


class Pool:
    def __init__(self, demand: Demand, job: Job) -> None:
        self.notes: list[str] = []  # what an operator of the cluster should hear of
        self._demand, self._timeout_s = demand, job.measure.timeout_s
        self._job = ray.put(job)
        # With Ray's own restarts and retries, a crashing case would run again behind the scheduler's back.
        options: dict[str, Any] = {
            "num_cpus": 0,
            "num_gpus": int(demand.gpus),
            "max_restarts": 0,
            "max_task_retries": 0,
        }
        if demand.gpu_type:
            options["accelerator_type"] = demand.gpu_type
        if not demand.gpus:
            options["scheduling_strategy"] = "SPREAD"
        self._actor_class = ray.remote(**options)(Worker)
        self._examine = ray.remote(num_cpus=0, max_retries=0)(recorder.examine)
        self._slots: list[_Slot] = []
        self._names: dict[str, str] = {}  # of the GPUs seen, for messages
        self._retired: set[str] = set()
        self._failed_starts: Counter[str] = Counter()
        self._cleaning: list[Any] = []
        self._grown = time.monotonic()
        self._add(demand.workers)

    @property
    def starting(self) -> bool:
        return any(slot.phase is _Phase.STARTING for slot in self._slots)

    @property
    def placing(self) -> bool:
        return any(slot.phase is _Phase.PLACING for slot in self._slots)

    @property
    def expecting(self) -> bool:
        """Whether a fresh worker is on its way. One that has long waited for a GPU is not."""
        recent = time.monotonic() - _PLACED_WITHIN_S
        return any(
            slot.phase in (_Phase.STARTING, _Phase.EXAMINING) or (slot.phase is _Phase.PLACING and slot.since > recent)
            for slot in self._slots
        )

    @property
    def busy(self) -> bool:
        return any(slot.phase is _Phase.RUNNING for slot in self._slots)

    @property
    def alive(self) -> bool:
        return any(slot.phase not in (_Phase.PLACING, _Phase.PARKED) for slot in self._slots)

    def send(self, number: int, shard: Shard) -> None:
        slot = self._slots[number]
        # A shard's last case may start at the end of the slice, and still gets its full time.
        allowed_s = self._timeout_s + SLICE_S * (len(shard.cases) > 1)
        slot.expect(_Phase.RUNNING, slot.actor.run.remote(shard), allowed_s)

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
            self._add(gpus_by_type()[1][self._demand.gpu_type])

    def close(self) -> None:
        """Ends this run's actors, and nobody else's."""
        idle = [slot for slot in self._slots if slot.phase in (_Phase.IDLE, _Phase.PARKED)]
        stops = [slot.actor.stop.remote() for slot in idle]
        for slot in self._slots:
            if slot not in idle:
                ray.kill(slot.actor)
                if slot.place and slot.phase is not _Phase.EXAMINING:
                    self._cleaning.append(self._on_node(slot.place, None, None))
        if waiting := stops + self._cleaning + [slot.call for slot in self._slots if slot.phase is _Phase.EXAMINING]:
            with contextlib.suppress(RayError):
                ray.wait(waiting, num_returns=len(waiting), timeout=5)
        for slot in idle:
            ray.kill(slot.actor)

    def _add(self, count: int) -> None:
        for _ in range(count):
            self._slots.append(_Slot(len(self._slots)))
            self._spawn(self._slots[-1])

    def _spawn(self, slot: _Slot) -> None:
        slot.actor, slot.place = self._actor_class.remote(), None
        slot.expect(_Phase.PLACING, slot.actor.place.remote())

    def _answered(self, slot: _Slot) -> Iterator[Joined | Answered]:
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
                    slot.expect(_Phase.PARKED)
                else:
                    slot.expect(_Phase.STARTING, slot.actor.start.remote(self._job, slot.number), START_S)
            case Refusal(bad_gpu=False):
                raise UserError(answer.message)
            case Refusal():
                self._failed_to_start(slot, answer.message)
            case Environment():
                del self._failed_starts[slot.gpu]
                slot.expect(_Phase.IDLE)
                yield Joined(slot.number, slot.gpu, answer)
            case Reply():
                stays = not (answer.fault or answer.worn_out)
                slot.expect(_Phase.IDLE) if stays else self.replace(slot.number)
                yield Answered(slot.number, answer.table, answer.fault, stays)
            case _:  # from the examination: a fault, or None if no case was running
                self._spawn(slot)
                yield Answered(slot.number, None, answer, stays=False)

    def _lost(self, slot: _Slot, error: RayError | None) -> Iterator[Answered]:
        """A call failed, or with no error, ran out of time."""
        if isinstance(error, RayTaskError) and slot.phase is not _Phase.EXAMINING:
            raise error  # the worker is alive, and our own code raised
        if slot.phase is _Phase.RUNNING:
            assert slot.place
            ray.kill(slot.actor)
            cause = (
                "exhausted the node's memory, and Ray killed the worker"
                if isinstance(error, OutOfMemoryError)
                else None
            )
            # Only a node that answers can accuse a case. If it is dead or frozen, nobody is blamed.
            slot.expect(
                _Phase.EXAMINING, self._on_node(slot.place, None if error else self._timeout_s, cause), EXAMINE_S
            )
        elif slot.phase is _Phase.EXAMINING:
            self._note(f"lost {slot.name}: its node died or froze, and its cases were queued again")
            self._spawn(slot)
            yield Answered(slot.number, None, None, stays=False)
        elif slot.phase is _Phase.STARTING:
            self._failed_to_start(slot, "kills a worker as it starts" if error else "hangs a worker as it starts")
        else:
            self._failed_starts[""] += 1
            if self._failed_starts[""] > _FAILED_STARTS * len(self._slots) and not self._names:
                raise UserError(f"Ray cannot start a worker. Is this package installed on every node? {error}")
            self.replace(slot.number)

    def _failed_to_start(self, slot: _Slot, why: str) -> None:
        self._failed_starts[slot.gpu] += 1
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
