"""Keeps a worker on each GPU from run to run, has them start engine processes, and turns their answers into events."""

import contextlib
import itertools
import logging
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError

from orchestrator.actors import chunked_args
from orchestrator.actors.capacity import MAX_ENGINES, SUBMISSION_ENGINES
from orchestrator.actors.messages import Answered, Job, Joined, Place, Refusal, Request, TaskResult
from orchestrator.actors.placement import Placement, ResourceRequest
from orchestrator.actors.running_group import RunningGroup
from orchestrator.actors.slot import EngineSlot, Phase, WorkerSlot
from orchestrator.actors.worker import START_S, Reply, Worker
from orchestrator.errors import UserError
from orchestrator.lake.schema import Stamp
from orchestrator.records import Environment, Fault, Side, Status
from orchestrator.scheduling.groups import Group
from orchestrator.scheduling.scheduler import Shard

log = logging.getLogger(__name__)

SILENT_S = 30.0  # A worker that answers nothing for this long, not even a ping, counts as lost.
_PLACED_WITHIN_S = 15.0
_GROW_EVERY_S = 2.0
_FAILED_STARTS = 3  # In a row in one slot, before it is given up. A death that may have come from outside counts half.
_FAILED_LOADS = 10  # In a row on a GPU that has loaded the same backend before.
_STALL_S = 5.0  # A longer gap between two polls means that the driver was suspended, and perhaps the workers with it.

Event = Joined | Answered


@dataclass
class _OpenJob:
    id: int
    parts: list[Any]
    engines: int  # The most that are worth starting on one GPU.
    takes_submissions: bool
    retired: set[str] = field(default_factory=set)  # GPUs.
    proven: set[str] = field(default_factory=set)  # The GPUs on which an engine process has started.


class Pool:
    """It serves one job at a time, between `begin` and `end`. A slot is a place for one engine process.

    A job either has one candidate, whose shards go to any process, or takes submissions. Then its processes wait ready,
    are each sent code of their own, and are replaced after it. Beside them are builders, which only compile.
    """

    def __init__(self, request: ResourceRequest, engines: int | None = None) -> None:
        """`engines` is the number of processes on each GPU, if the workers are not to choose it."""
        self.notes: list[str] = []  # What an operator of the cluster should hear of the present job.
        self._request, self._engines, self._placement = request, engines, Placement(request)
        # With Ray's own restarts and retries, a case would run again behind the scheduler's back.
        # Its record of each call would keep growing in a pool that stays up.
        options: dict[str, Any] = {"max_restarts": 0, "max_task_retries": 0, "enable_task_events": False}
        self._actor_class = ray.remote(**options)(Worker)
        self._threads = 2 * max(engines or 0, MAX_ENGINES) + MAX_ENGINES + 2  # A job's calls may outlast it.
        self._workers: list[WorkerSlot] = []
        self._job: _OpenJob | None = None
        self._groups: list[RunningGroup] = []
        self._numbers = itertools.count()
        self._failures: Counter[str] = Counter()  # Of workers that were lost before a row came from them, by GPU.
        self._ending: list[Any] = []
        self._grown = self._polled = time.monotonic()
        self._add(request.workers)

    @property
    def starting(self) -> bool:
        return any(engine.phase is Phase.STARTING for _, engine in self._slots())

    @property
    def placing(self) -> bool:
        return not all(worker.place for worker in self._workers)

    @property
    def expecting(self) -> bool:
        """Whether a fresh engine process is on its way. One whose worker has long waited for a GPU is not."""
        recent = time.monotonic() - _PLACED_WITHIN_S
        return self.starting or any(not worker.place and worker.heard > recent for worker in self._workers)

    @property
    def busy(self) -> bool:
        return bool(self._groups) or any(engine.phase is Phase.RUNNING for _, engine in self._slots())

    @property
    def alive(self) -> bool:
        return any(worker.engines for worker in self._workers)

    @property
    def on_gpus(self) -> int:
        """How many slots are for measuring."""
        return sum(worker.on_gpu for worker in self._workers)

    def begin(self, stamp: Stamp, job: Job, engines: int = SUBMISSION_ENGINES) -> None:
        """Starts fresh processes for a job: up to `engines` on each GPU."""
        parts = chunked_args.parts_of((stamp, job))
        self._job = _OpenJob(next(self._numbers), parts, self._engines or engines, job.takes_submissions)
        self.notes = []
        for worker in self._workers:
            self._open(worker)

    def end(self) -> None:
        """Discards the job's processes, without waiting for that."""
        assert self._job
        self._ending = [self._end_job(worker) for worker in self._workers if worker.received]
        self._job, self._groups = None, []
        for worker in self._workers:
            worker.engines, worker.received = [], []

    def close(self) -> None:
        """Ends this pool's actors, and nobody else's."""
        with contextlib.suppress(RayError):
            ray.wait(self._ending, num_returns=len(self._ending), timeout=3)
        for worker in self._workers:
            ray.kill(worker.actor)

    def send(self, slot: int, work: Shard | Request) -> None:
        worker, engine = self._find(slot)
        method = worker.actor.run if isinstance(work, Shard) else worker.actor.ask
        engine.phase, engine.work, engine.call = Phase.RUNNING, work, method.remote(slot, work)

    def send_group(self, group: Group) -> None:
        """Starts a case's ranks, in processes of their own, on GPUs whose slots are idle."""
        assert self._job
        holders = {worker.gpu: worker for worker in self._workers if worker.place}
        key = self._job.id, next(self._numbers)
        self._groups.append(RunningGroup(key, group, [holders[gpu] for gpu in group.gpus]))

    def take_ended_groups(self) -> list[RunningGroup]:
        """Those whose processes were gone at the last `poll`."""
        ended = [group for group in self._groups if not group.calls]
        self._groups = [group for group in self._groups if group.calls]
        return ended

    def replace(self, slot: int) -> None:
        self._start(*self._find(slot))

    def retire(self, gpu: str, why: str) -> list[int]:
        """Stops using a GPU for this job. Returns the slots that go with it."""
        assert self._job
        holders = [worker for worker in self._workers if worker.place and worker.gpu == gpu]
        if gpu in self._job.retired or not holders:
            return []
        self._job.retired.add(gpu)
        self._note(f"retired {holders[0].name}: it {why}")
        return [engine.number for worker in holders for engine in self._vacate(worker)]

    def poll(self, timeout_s: float) -> Iterator[Event]:
        calls = [worker.call for worker in self._workers if worker.call]
        calls += [engine.call for _, engine in self._slots() if engine.call]
        calls += [call for group in self._groups for call in group.calls]
        if calls:
            ray.wait(calls, timeout=timeout_s)
        else:
            time.sleep(timeout_s)
        now = time.monotonic()  # It is read first, so that a stalled driver never takes an answer for silence.
        stalled_s, self._polled = now - self._polled, now
        ready = set(ray.wait(calls, num_returns=len(calls), timeout=0)[0]) if calls else set()
        for worker in list(self._workers):
            worker.heard += stalled_s if stalled_s > _STALL_S else 0
            try:
                yield from self._hear(worker, ready, now)
            except RayError as error:
                yield from self._lost(worker, error)
        for group in self._groups:
            group.hear(ready)
        # While a worker is being replaced its own GPU looks free.
        if self._request.grows and now - self._grown > _GROW_EVERY_S and not self.placing:
            self._grown = now
            self._add(self._placement.free_gpus())

    def _hear(self, worker: WorkerSlot, ready: set[Any], now: float) -> Iterator[Event]:
        for engine in list(worker.engines):
            if engine in worker.engines and engine.call in ready:
                answer, engine.call, worker.heard = ray.get(engine.call), None, now
                if engine.phase is Phase.STARTING:
                    yield from self._started(worker, engine, answer)
                else:
                    yield self._answered(worker, engine, answer)
        if worker.call in ready:
            answer, worker.call, worker.heard = ray.get(worker.call), None, now
            if isinstance(answer, Refusal):
                self._spawn(worker)
                raise UserError(answer.message)
            if isinstance(answer, Place):
                worker.place = answer
                self._open(worker)
        elif worker.place and now - worker.heard > SILENT_S:
            yield from self._lost(worker, None)
        elif not worker.call and now - worker.heard > SILENT_S / 6:
            worker.call = worker.actor.ping.remote()

    def _slots(self) -> Iterator[tuple[WorkerSlot, EngineSlot]]:
        return ((worker, engine) for worker in self._workers for engine in worker.engines)

    def _find(self, slot: int) -> tuple[WorkerSlot, EngineSlot]:
        return next((worker, engine) for worker, engine in self._slots() if engine.number == slot)

    def _add(self, count: int) -> None:
        for _ in range(count):
            self._workers.append(WorkerSlot(len(self._workers)))
            self._spawn(self._workers[-1])

    def _spawn(self, worker: WorkerSlot) -> None:
        if worker.actor:
            ray.kill(worker.actor)
        options = self._placement.options() | {"max_concurrency": self._threads}
        worker.actor = self._actor_class.options(**options).remote(worker.number)
        request = self._request
        worker.call = worker.actor.place.remote(request.device, request.workers, self._engines, request.gpu_type)
        worker.place, worker.engines, worker.received, worker.heard = None, [], [], time.monotonic()

    def _open(self, worker: WorkerSlot) -> None:
        """Gives a worker the job, and has it start the job's processes."""
        job = self._job
        if not (job and worker.place) or worker.unwanted or worker.gpu in job.retired:
            return
        worker.received = [worker.actor.receive.remote(job.id, at, part) for at, part in enumerate(job.parts)]
        worker.engines = [EngineSlot(next(self._numbers)) for _ in range(min(job.engines, worker.place.engines))]
        if job.takes_submissions:
            worker.engines += [EngineSlot(next(self._numbers), is_builder=True) for _ in range(worker.place.builders)]
        for engine in worker.engines:
            self._start(worker, engine)

    def _start(self, worker: WorkerSlot, engine: EngineSlot) -> None:
        assert self._job
        engine.phase, engine.work = Phase.STARTING, None
        arguments = engine.number, self._job.id, worker.on_gpu > 1, engine.is_builder
        engine.call = worker.actor.start.remote(*arguments, *worker.received)

    def _vacate(self, worker: WorkerSlot) -> list[EngineSlot]:
        """The worker keeps its GPU, and does nothing with it."""
        engines, worker.engines = worker.engines, []
        self._end_job(worker)
        return engines

    def _end_job(self, worker: WorkerSlot) -> Any:
        assert self._job
        return worker.actor.end.remote(self._job.id, *worker.received)

    def _started(self, worker: WorkerSlot, engine: EngineSlot, answer: object) -> Iterator[Event]:
        assert self._job and worker.place
        match answer:
            case Environment() if not self._placement.admits(worker.place.node, answer):
                yield from (Answered(gone.number, None, None, stays=False) for gone in worker.engines)
                self._skip_gpu(worker, worker.place)
            case Environment():
                engine.phase, engine.failed_starts = Phase.IDLE, 0
                self._job.proven.add(worker.gpu)
                yield Joined(engine.number, worker.gpu, answer, engine.is_builder)
            case Refusal(bad_gpu=False):
                raise UserError(answer.message)
            case Refusal():
                self._failed_to_start(worker, engine, answer.message)
            case Fault():
                self._died_starting(worker, engine, answer)
            case _:  # It was ended to make room for another's case.
                self._start(worker, engine)

    def _answered(self, worker: WorkerSlot, engine: EngineSlot, reply: Reply | TaskResult | None) -> Answered:
        self._failures.pop(worker.gpu, None)
        engine.phase, engine.work = Phase.IDLE, None
        if isinstance(reply, TaskResult):
            if not (stays := bool(reply.row and not reply.fault)):
                self._start(worker, engine)
            return Answered(engine.number, None, reply.fault, stays, result=reply)
        if not (reply and reply.stays):
            self._start(worker, engine)
        if not reply:
            return Answered(engine.number, None, None, stays=False)
        return Answered(engine.number, reply.table, reply.fault, reply.stays, reply.worn_out)

    def _lost(self, worker: WorkerSlot, error: RayError | None) -> Iterator[Event]:
        """A worker has died, or with no error, has gone silent."""
        if isinstance(error, RayTaskError):
            raise error  # It runs no kernel, so our own code raised.
        place, engines = worker.place, worker.engines
        if place:
            self._note(f"lost {worker.name}: its worker or its node died or froze, and its cases were queued again")
        self._failures[where := worker.gpu if place else ""] += 1
        if not where and self._failures[where] > _FAILED_STARTS * len(self._workers) and not self.alive:
            needs = "Every node needs this package, and room in its temporary folder."
            raise UserError(f"Ray cannot start a worker. {needs} {error}")
        if place and self._job and self._failures[where] >= _FAILED_LOADS and self.starting:
            self.retire(where, "loses its worker again and again")
        self._spawn(worker)
        node_lives = place and error and any(node["Alive"] and node["NodeID"] == place.node for node in ray.nodes())
        for engine in engines:
            fault = _suspicion(engine.work, error) if engine.work and node_lives else None
            yield Answered(engine.number, None, fault, stays=False)

    def _skip_gpu(self, worker: WorkerSlot, place: Place) -> None:
        if self._placement.avoids(place.node):
            self._spawn(worker)  # It goes to another node.
        else:  # Its node has GPUs of both kinds, and Ray would offer this one again.
            worker.unwanted = True
            self._vacate(worker)
            self._add(1)

    def _died_starting(self, worker: WorkerSlot, engine: EngineSlot, fault: Fault) -> None:
        assert self._job
        hung, weight, proven = fault.status is Status.TIMEOUT, 1 if fault.explained else 0.5, self._job.proven
        # A death in the backend's code tells against a GPU only if that code loads on others, and never has there.
        if fault.side is Side.REFERENCE or (proven and worker.gpu not in proven):
            self._failed_to_start(worker, engine, f"{'hangs' if hung else 'kills'} a worker as it starts", weight)
            return
        engine.failed_starts += weight
        # A fork is quick, so one GPU can fail many times before the next has had its first try.
        untried = not proven and any(
            not other.place or any(not slot.failed_starts for slot in other.engines)
            for other in self._workers
            if other is not worker
        )
        everywhere = not untried and all(other.failed_starts >= _FAILED_STARTS for _, other in self._slots())
        if everywhere or engine.failed_starts >= _FAILED_LOADS * (3 if untried else 1):
            detail = f"did not finish within {START_S:g} s" if hung else fault.detail
            raise UserError(f"The backend or a plugin cannot be used: as it was loaded, it {detail}.")
        self._start(worker, engine)

    def _failed_to_start(self, worker: WorkerSlot, engine: EngineSlot, why: str, weight: float = 1) -> None:
        engine.failed_starts += weight
        if engine.failed_starts < _FAILED_STARTS:
            self._start(worker, engine)
        elif engine.is_builder or worker.on_gpu > 1:  # The GPU may have room for the others.
            worker.engines.remove(engine)
        else:
            self.retire(worker.gpu, why)

    def _note(self, note: str) -> None:
        log.warning("%s", note)
        self.notes.append(note)


def _suspicion(work: Shard | Request, error: RayError | None) -> Fault:
    """A worker runs no kernel, so its death is put down to outside causes, unless it keeps coming with one case."""
    memory = "exhausted the node's memory, and Ray killed the worker"
    detail = memory if isinstance(error, OutOfMemoryError) else "ended the worker that had started its process"
    case_id = work.cases[0].id if isinstance(work, Shard) else ""
    return Fault(case_id, Side.CANDIDATE, Status.CRASHED, detail, explained=False, outside=True)
