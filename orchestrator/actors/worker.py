"""The Ray actor that holds one GPU for as long as the pool lasts, and runs engine processes on it.

It never loads a candidate and never touches CUDA. Each of its calls has a thread, so its engine processes work at once.
"""

import math
import os
import socket
import sys
import tempfile
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import pyarrow as pa
import ray

from orchestrator.actors import capacity, chunked_args
from orchestrator.actors.descendants import MARK, Janitor
from orchestrator.actors.engine_handle import EngineHandle, TimeLimits
from orchestrator.actors.engine_process import RELEASE_MEMORY, EngineStart, no_room
from orchestrator.actors.fork_server import ForkServer
from orchestrator.actors.memory_budget import ALONE, MemoryBudget
from orchestrator.actors.messages import Job, Place, Refusal, Request, Task, TaskResult
from orchestrator.actors.start_batches import StartBatches
from orchestrator.errors import UserError
from orchestrator.lake.schema import Stamp, measurement_table
from orchestrator.platform.cores import usable_cores
from orchestrator.platform.environment import compile_for
from orchestrator.platform.sandbox import without_secrets
from orchestrator.records import Case, Environment, Fault, Measurement, Rank, RankResult, Side, Status
from orchestrator.scheduling.scheduler import Shard

START_S = 300.0  # To import torch and the backend, which from a cold network disk can take minutes.
SLICE_S = 2.0  # No new case of a shard starts after this, so that results flow.
_CALL_SHARE = 1 / 12  # Of a submission's time limit: how long a hung kernel keeps the GPU from the others.
_GRACE_S = 1.0  # After one rank has failed, for the others to say the same.
_STUCK_PINGS = 6  # In a row. The pool sends one after five seconds of silence.


@dataclass(frozen=True)
class Reply:
    # An Arrow table, as one IPC stream. Ray would take it apart a column at a time, which costs the driver more.
    stream: bytes
    fault: Fault | None
    stays: bool  # Whether the engine process can be given more.
    worn_out: bool = False

    @classmethod
    def of(cls, table: pa.Table, fault: Fault | None, stays: bool) -> "Reply":
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        return cls(sink.getvalue().to_pybytes(), fault, stays)

    @property
    def table(self) -> pa.Table:
        return pa.ipc.open_stream(self.stream).read_all()


@dataclass(eq=False)
class _Engine:
    handle: EngineHandle
    job_id: int
    stamp: Stamp
    limits: TimeLimits
    is_builder: bool
    environment: Environment | None = None


@dataclass
class _Ranks:
    """This worker's processes of one case."""

    handles: list[EngineHandle] = field(default_factory=list)
    deadline: float = math.inf

    def halt(self) -> None:
        self.deadline = min(self.deadline, time.monotonic() + _GRACE_S)

    def is_over(self) -> bool:
        return time.monotonic() > self.deadline


class WithoutPandas:
    """An import hook. Arrow's first array would import pandas, which can take seconds and serves no purpose here."""

    @staticmethod
    def find_spec(name: str, path: object, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


class Worker:
    def __init__(self, number: int) -> None:
        sys.meta_path.insert(0, WithoutPandas)
        self._number, self._stuck_pings = number, 0
        self._lock, self._memory, self._starts = threading.Lock(), MemoryBudget(), StartBatches()
        self._parts: defaultdict[int, dict[int, bytes]] = defaultdict(dict)  # Of each job that has not ended.
        self._engines: dict[int, _Engine] = {}  # By slot.
        self._ranks: defaultdict[tuple[int, int], _Ranks] = defaultdict(_Ranks)  # By job and group.
        self._priming = threading.Lock()
        self._triton_files: dict[str, bytes] | None = None

    def place(self, device: str, workers: int, engines: int | None, gpu_type: str | None) -> Place | Refusal:
        """`workers` is the size of the pool, and `engines` the user's choice. Even a broken GPU can be placed."""
        if device == "cpu":
            compile_for(gpu_type)
        try:
            shared = os.environ.get(MARK)  # An embedded Ray has a fork server and a janitor for all of its workers.
            self._folder = Path(tempfile.mkdtemp(prefix="orchestrator-worker-", dir=shared))
            self._for_builders = Path(f"{self._folder}-builders")  # A folder beside the lease counts as a context.
            self._servers = {kind: ForkServer(Path(shared or self._folder), device, kind) for kind in (False, True)}
            if not shared:
                self._janitor, os.environ[MARK] = Janitor(self._folder, self._for_builders), str(self._folder)
            node, gpu = ray.get_runtime_context().get_node_id(), next(map(str, ray.get_gpu_ids()), None)
            engines = engines or capacity.engines(workers, device)
            self._reserved = _reserve_port(address := ray.util.get_node_ip_address())
        except OSError as error:
            return no_room(error)
        except UserError as error:
            return Refusal(str(error))
        few_cores, builders = capacity.short_of_cores(workers, device), capacity.builders(workers, device)
        host, meeting = socket.gethostname(), (str(self._folder), address, self._reserved.getsockname()[1])
        self._place = Place(node, host, gpu, device, engines, 1 / workers, few_cores, builders, *meeting)
        self._room = {False: threading.Semaphore(engines), True: threading.Semaphore(builders)}  # By `is_builder`.
        return self._place

    def ping(self) -> None:
        """Ends this worker if its lease is lost, as to a process that a broken GPU keeps from dying.

        No clock runs during a wait for the lease, so nothing else would end that. The next worker has a new lease.
        """
        handles = [engine.handle for engine in list(self._engines.values())]
        is_stuck = any(handle.is_blocked for handle in handles) and not any(handle.has_lease for handle in handles)
        self._stuck_pings = self._stuck_pings + 1 if is_stuck else 0
        if self._stuck_pings >= _STUCK_PINGS:
            os._exit(1)

    def receive(self, job_id: int, at: int, part: bytes) -> None:
        self._parts[job_id][at] = part

    def start(
        self, slot: int, job_id: int, has_neighbours: bool, is_builder: bool, *received: None
    ) -> Environment | Refusal | Fault | None:
        """Puts a fresh process in a slot. Passing `receive`'s results makes it wait for those."""
        self._discard(slot)
        if not is_builder:
            self._starts.wait_for_others()
        self._room[is_builder].acquire()  # The processes of the last job may still be ending.
        with nullcontext() if is_builder else self._memory.reserved(0):
            try:
                with self._lock:
                    if not (parts := self._parts.get(job_id)):
                        self._room[is_builder].release()
                        return None
                    stamp, job = chunked_args.value_of([parts[at] for at in sorted(parts)])
                    handle = self._fork(job.takes_submissions, is_builder)
                    engine = self._engines[slot] = _Engine(handle, job_id, stamp, _limits_of(job), is_builder)
            except OSError as error:
                self._room[is_builder].release()
                return no_room(error)
            surroundings = without_secrets(os.environ) if job.sandbox else dict(os.environ), sys.path, Path.cwd()
            start = EngineStart(job, self._place, handle.folder, has_neighbours, *surroundings, is_builder)
            if job.sandbox and not is_builder:
                start = replace(start, triton_files=self._primed(start))
            answer = handle.ask(start, "start", TimeLimits(START_S, max(START_S, engine.limits.build_s)))
        if isinstance(answer, Environment):
            engine.environment, handle.is_trusted = answer, not job.takes_submissions
            handle.sandbox = job.sandbox
        else:
            self._discard(slot)
        return answer

    def run(self, slot: int, shard: Shard) -> Reply | None:
        """Measures as much of a shard as fits in a time slice. It is None if the slot's process has been ended."""
        if not (engine := self._engines.get(slot)) or not engine.environment:
            return None
        rows: list[Measurement] = []
        listed: dict[str, list[str] | None] = {}  # For each operator, the last `loaded_files` in this reply.
        result, started = TaskResult(), time.monotonic()
        for case in shard.cases:
            result = self._measure(engine, Task(case, case.id in shard.eager_only, is_trial=shard.is_trial))
            if row := result.row:
                loaded = None if row.loaded_files == listed.get(case.op) else row.loaded_files
                listed[case.op] = row.loaded_files
                rows.append(replace(row, attempts=shard.attempts.get(case.id, 1), loaded_files=loaded))
            if not row or result.worn_out or time.monotonic() - started > SLICE_S:
                break
        table = measurement_table(rows, engine.stamp, engine.environment, self._number)
        reply = Reply.of(table, result.fault, stays=bool(result.row) and not result.worn_out)
        return replace(reply, worn_out=result.worn_out)

    def ask(self, slot: int, request: Request) -> TaskResult:
        """Passes one request to a process that takes submissions, or one trial."""
        if not (engine := self._engines.get(slot)) or not engine.environment:
            return TaskResult()
        if not isinstance(request, Task):
            return _ask(engine, request)
        with nullcontext() if request.tuning else self._starts.busy():  # A trial's process is seldom replaced.
            return self._measure(engine, request)

    def run_ranks(
        self, key: tuple[int, int], case: Case, ranks: list[Rank], *received: None
    ) -> list[RankResult] | None:
        """Runs some of a case's ranks, each in a fresh process, and leaves those for `close_ranks`.

        `key` has the ids of the job and of the group. It gives None if the job has ended.
        """
        with self._memory.reserved(ALONE):
            for slot, other in list(self._engines.items()) if self._place.device == "cuda" else ():
                if self._place.engines == 1 or not _has_released_memory(other):  # The GPU may allow only one process.
                    self._discard(slot)
            with self._lock:
                if not (parts := self._parts.get(key[0])):
                    return None
                job, own = chunked_args.value_of([parts[at] for at in sorted(parts)])[1], self._ranks[key]
                own.handles += [self._fork(False, False) for _ in ranks]
            few_cores = self._place.few_cores or len(ranks[0].on_this_node) > usable_cores()
            place = replace(self._place, memory_share=self._place.memory_share / len(ranks), few_cores=few_cores)
            job = replace(job, sanitized=frozenset())
            start = EngineStart(job, place, self._folder, False, dict(os.environ), sys.path, Path.cwd())
            starts = [
                replace(start, folder=one.folder, rank=rank) for one, rank in zip(own.handles, ranks, strict=True)
            ]
            with ThreadPoolExecutor(len(ranks)) as threads:
                results = list(threads.map(partial(_run_rank, own, case), own.handles, starts))
        return list(filter(None, results)) if all(results) else None

    def halt_ranks(self, key: tuple[int, int]) -> None:
        self._ranks[key].halt()

    def close_ranks(self, key: tuple[int, int]) -> None:
        handles = self._ranks.pop(key, _Ranks()).handles
        for handle in handles:
            handle.kill()
        for handle in handles:
            handle.close()

    def end(self, job_id: int, *received: None) -> None:
        """Discards a job's engine processes. A `receive` that came after it would bring the job back."""
        with self._lock:
            self._parts.pop(job_id, None)
            ending = {slot: engine for slot, engine in self._engines.items() if engine.job_id == job_id}
        for engine in ending.values():
            engine.handle.kill()
        for key in [key for key in list(self._ranks) if key[0] == job_id]:
            self.close_ranks(key)
        for slot in ending:
            self._discard(slot)

    def _primed(self, start: EngineStart) -> dict[str, bytes]:
        """Sandboxed processes may leave nothing for each other, so first one that is sent no code starts unconfined.

        It measures the GPU's figures for the lease, and builds Triton's helper, whose files this returns.
        """
        with self._priming, suppress(OSError):  # Each process then does that for itself, or reports the error.
            if self._triton_files is None:
                with closing(self._fork(takes_submissions=True, is_builder=False)) as handle:
                    cache, job = handle.folder / "triton", replace(start.job, sandbox=None)
                    environment = start.environment | {"TRITON_CACHE_DIR": str(cache)}
                    unconfined = replace(start, job=job, folder=handle.folder, environment=environment)
                    handle.ask(unconfined, "start", TimeLimits(START_S, START_S))
                    self._triton_files = {str(one.relative_to(cache)): one.read_bytes() for one in cache.rglob("*.so")}
        return self._triton_files or {}

    def _measure(self, engine: _Engine, task: Task) -> TaskResult:
        """A case that was short of GPU memory runs again once the others have given theirs up, and then with none."""
        with self._memory.reserved(task.memory_share) as waited_s:
            result = _ask(engine, task)
        for ends_others in (False, True):
            if not result.short_of_memory:
                break
            with self._memory.reserved(ALONE):
                if engine not in list(self._engines.values()):  # Another's case needed its memory first.
                    return TaskResult()
                for slot, other in list(self._engines.items()):
                    if (
                        other is not engine
                        and not other.is_builder
                        and (ends_others or not _has_released_memory(other))
                    ):
                        self._discard(slot)
                result = _ask(engine, replace(task, memory_share=1))
        return replace(result, waited_s=result.waited_s + waited_s)

    def _discard(self, slot: int) -> None:
        if not (engine := self._engines.get(slot)):
            return
        engine.handle.close()
        with self._lock:
            if self._engines.get(slot) is engine:
                del self._engines[slot]
                self._room[engine.is_builder].release()

    def _fork(self, takes_submissions: bool, is_builder: bool) -> EngineHandle:
        folder = self._for_builders if is_builder else self._folder
        if is_builder:
            folder.mkdir(0o700, exist_ok=True)
        try:
            return EngineHandle(folder, self._servers[takes_submissions])
        except (ConnectionError, FileNotFoundError):  # There is no server yet, or it has died.
            server = self._servers[takes_submissions] = ForkServer(self._folder, self._place.device, takes_submissions)
            self._server_process = server.start()
            return EngineHandle(folder, server)


def _limits_of(job: Job) -> TimeLimits:
    timeout_s = job.measure.timeout_s
    call_s = max(_CALL_SHARE * timeout_s, min(timeout_s, 5.0)) if job.takes_submissions or job.tunes else math.inf
    return TimeLimits(timeout_s, job.measure.build_limit_s, call_s)


def _ask(engine: _Engine, request: Request) -> TaskResult:
    answer = engine.handle.ask(request, request.case.id if isinstance(request, Task) else "", engine.limits)
    if isinstance(answer, TaskResult) and not (answer.row or answer.fault):
        answer = Fault("", Side.CANDIDATE, Status.CRASHED, "forged an answer to the worker")
    return TaskResult(fault=answer) if isinstance(answer, Fault) else answer or TaskResult()


def _run_rank(own: _Ranks, case: Case, handle: EngineHandle, start: EngineStart) -> RankResult | None:
    """It is None if the process was ended for a reason of the pool's own."""
    assert start.rank
    number, limits = start.rank.number, replace(_limits_of(start.job), is_over=own.is_over)
    answer = handle.ask(start, case.id, replace(limits, task_s=START_S))
    if isinstance(answer, Environment):
        answer = handle.ask(Task(case), case.id, limits)
    if isinstance(answer, Refusal):
        answer = Fault(case.id, Side.REFERENCE, Status.CRASHED, f"could not start: {answer.message}")
    row, fault = (answer.row, answer.fault) if isinstance(answer, TaskResult) else (None, answer)
    if not (row and row.status is Status.PASSED):
        own.halt()
    if fault and fault.status is Status.TIMEOUT:
        return RankResult(number, None, *handle.located(fault))
    return RankResult(number, row, fault) if answer else None


def _reserve_port(address: str) -> socket.socket:
    """It never listens. It keeps its port from all but a process that asks for that very one."""
    reserved = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    with suppress(OSError):  # Behind NAT the address is not the node's own, and only ranks on several nodes need it.
        reserved.bind((address, 0))
    return reserved


def _has_released_memory(engine: _Engine) -> bool:
    return bool(engine.environment) and isinstance(engine.handle.ask(RELEASE_MEMORY, "", engine.limits), TaskResult)
