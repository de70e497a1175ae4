"""The actor that holds one GPU and measures the shards it is handed."""

import gc
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import pyarrow as pa
import ray

from orchestrator.actors import chunked_args, readiness
from orchestrator.actors.flight_recorder import FlightRecorder, clean_up
from orchestrator.actors.reuse import ProcessHistory, release_memory
from orchestrator.backends import Backend, uses_triton
from orchestrator.backends.loading.loaded_files import LoadWatcher
from orchestrator.backends.loading.source_bundle import SourceBundle
from orchestrator.config import MeasureConfig
from orchestrator.engine import compile_ahead
from orchestrator.errors import UserError, describe
from orchestrator.lake.schema import Stamp, measurement_table
from orchestrator.platform.environment import set_environment
from orchestrator.platform.numa import stay_near_gpu
from orchestrator.records import FAILURES, Case, Environment, Fault, Flag, Measurement, Side, Status
from orchestrator.redaction import redact
from orchestrator.scheduling.scheduler import Shard

SLICE_S = 2.0  # no new case starts after this, so results flow and a death loses little
_LEAK_BYTES = 2 << 30  # held between cases, beyond what was held at the start


@dataclass(frozen=True)
class Job:
    stamp: Stamp
    code: SourceBundle
    measure: MeasureConfig
    seed: int
    device: str
    workers: int
    cases: Sequence[Case] = ()  # Those whose kernels are worth compiling ahead.
    sanitized: frozenset[str] = frozenset()  # The ids of the cases that also run under compute-sanitizer.
    cache_by_gpu: Mapping[str, str] = field(default_factory=dict)  # The mode of the baseline on each GPU model.


@dataclass(frozen=True)
class Place:
    node: str
    host: str
    gpu: str | None  # Ray's index on that node
    folder: str  # of the worker's own files there


@dataclass(frozen=True)
class Refusal:
    """Why a worker cannot start."""

    message: str
    bad_gpu: bool = False  # otherwise it is the user's set-up, and no other worker will do better


@dataclass(frozen=True)
class Reply:
    # An Arrow table, as one IPC stream. Ray would take it apart a column at a time, which costs the driver more.
    stream: bytes
    fault: Fault | None = None
    worn_out: bool = False  # sound, but holding so much memory that later cases would suffer

    @classmethod
    def of(cls, table: pa.Table, fault: Fault | None, worn_out: bool) -> "Reply":
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        return cls(sink.getvalue().to_pybytes(), fault, worn_out)

    @property
    def table(self) -> pa.Table:
        return pa.ipc.open_stream(self.stream).read_all()


class Worker:
    _place: Place | None = None
    _held = sys.maxsize
    _job_parts: tuple[bytes, ...] = ()
    _history: ProcessHistory | None = None  # From the first start on. A spare worker is placed and started again.
    _watcher: LoadWatcher | None = None  # Only once the process has loaded a user's code.

    def place(self) -> Place | Refusal:
        """Touches no GPU, so that even a broken one can be named."""
        if self._place:
            return self._place
        try:
            self._folder = Path(tempfile.mkdtemp(prefix="orchestrator-worker-"))
            self._recorder = FlightRecorder(self._folder)
        except OSError as error:
            return _no_room(error)
        gpu = next((str(index) for index in ray.get_gpu_ids()), None)
        self._place = Place(ray.get_runtime_context().get_node_id(), socket.gethostname(), gpu, str(self._folder))
        return self._place

    def receive(self, part: bytes) -> None:
        self._job_parts += (part,)

    def receive_and_start(self, last_part: bytes, slot: int) -> Environment | Refusal:
        parts, self._job_parts = [*self._job_parts, last_part], ()
        return self.start(chunked_args.value_of(parts), slot)

    def start(self, job: Job, slot: int) -> Environment | Refusal:
        if self._history:
            self._forget_last_run()
        self._job, self._slot = job, slot
        self._recorder.capture_output()
        self._recorder.begin("start")
        sys.breakpointhook = _no_debugger
        try:
            return self._start(job)
        except UserError as error:
            return Refusal(job.code.with_user_paths(str(error)))
        except OSError as error:
            return _no_room(error)
        except (RuntimeError, MemoryError) as error:  # The GPU failed, or has no memory left for this process.
            return Refusal(f"fails with PyTorch eager ({describe(error)})", bad_gpu=True)

    def _start(self, job: Job) -> Environment | Refusal:
        gc.disable()  # PyTorch's import leaves little garbage, and looking for it takes most of a second.
        try:
            set_environment(job.device)
            readiness.require_node(job.device)
            if job.device == "cuda":
                stay_near_gpu()
            if problem := readiness.self_test(job.device):
                readiness.require_no_set_up_fault(problem)
                return Refusal(f"fails with PyTorch eager ({problem})", bad_gpu=True)
            from orchestrator.engine.checking.guard import Hooks
            from orchestrator.engine.runner import CaseRunner

            self._history = self._history or ProcessHistory()
            job.code.require_checked_files(self._folder)
            hooks = Hooks(self._recorder.enter)
            self._runner = CaseRunner(self._load, job.device, _measure_here(job), job.seed, 1 / job.workers, hooks)
            readiness.require_compiler(job.code, self._runner.backend, job.device)
            if job.sanitized:
                _require_sanitizer(job.device)
        finally:
            gc.freeze()  # Each full collection would otherwise walk all of PyTorch's modules.
            gc.enable()
        found = self._runner.environment()
        self._environment = replace(found, backend_digest=found.backend_digest + job.code.module_digest)
        if job.device == "cuda" and uses_triton(self._runner.backend, job.code.files.values()):
            compile_ahead.once_for_this_node(job.code, job.cases, self._environment, job.measure.timeout_s)
        self._few_cores = job.measure.timing and readiness.short_of_cores(job.workers, job.device)
        self._held = min(self._held, self._runner.held_bytes())  # What earlier runs have left counts as a leak.
        self._recorder.begin("")
        return self._environment

    def why_not_reusable(self) -> str | None:
        assert self._history
        return self._history.why_not_reusable(self._job.code, self._runner.settings_undone)

    def _forget_last_run(self) -> None:
        self._job.code.unload()
        del self._runner
        release_memory(self._job.device)

    def _load(self) -> Backend:
        code = self._job.code
        if not code.is_self_contained:
            self._watcher = self._watcher or LoadWatcher()
            self._watcher.start(self._folder, [code.backend["_target_"], *code.plugins])
        self._recorder.enter(Side.CANDIDATE)
        return code.load(self._folder)

    def run(self, shard: Shard) -> Reply:
        from orchestrator.engine.checking.verdict import ProcessDamaged

        rows: list[Measurement] = []
        fault, worn_out = None, False
        listed: dict[str, list[str]] = {}  # For each operator, the last `loaded_files` in this reply.
        deadline = time.monotonic() + SLICE_S
        for case in shard.cases:
            self._recorder.begin(case.id)
            try:
                row = self._runner.measure_eager(case) if case.id in shard.eager_only else self._measure(case)
            except ProcessDamaged as error:
                fault = self._fault(case, str(error))
                break
            except BaseException as error:  # The engine catches what a sound process raises.
                fault = self._fault(case, f"broke the worker, which raised {describe(error)}", traceback.format_exc())
                break
            if row.status in (*FAILURES, Status.CHECK_FAILED):
                texts = {"reason": row.reason, "traceback": row.traceback, "printed": self._recorder.printed()}
                row = replace(row, **{column: self._readable(text) for column, text in texts.items()})  # type: ignore[arg-type]
            if self._watcher and (loaded := self._watcher.record()) and loaded is not listed.get(case.op):
                row, listed[case.op] = replace(row, loaded_files=loaded), loaded
            assert self._history
            self._history.note(row)
            rows.append(replace(row, attempts=shard.attempts.get(case.id, 1)))
            if self._runner.held_bytes() > self._held + _LEAK_BYTES:
                gc.collect()
                worn_out = self._runner.held_bytes() > self._held + _LEAK_BYTES
            if worn_out or time.monotonic() > deadline:
                break
        self._recorder.enter(Side.REFERENCE)  # The case stays on record, for a death that comes before the next.
        return Reply.of(measurement_table(rows, self._job.stamp, self._environment, self._slot), fault, worn_out)

    def stop(self) -> None:
        clean_up(str(self._folder))

    def _measure(self, case: Case) -> Measurement:
        row = self._runner.measure(case)
        if self._few_cores and row.timer:
            row = replace(row, flags=[*row.flags, Flag.FEW_CORES])
        return self._sanitized(row) if row.status is Status.PASSED and case.id in self._job.sanitized else row

    def _fault(self, case: Case, detail: str, trace: str | None = None) -> Fault:
        texts = self._readable(trace), self._readable(self._recorder.printed())
        return Fault(case.id, self._recorder.side, Status.CRASHED, detail, True, *texts, raised=trace is not None)

    def _sanitized(self, row: Measurement) -> Measurement:
        from orchestrator.debugging import sanitizer

        job = self._job
        try:  # Half of the time limit is left for the case itself.
            found = sanitizer.sanitize(job.code, [row.case], job.seed, job.measure.timeout_s / 2, in_place=False)
        except UserError as error:  # The case has passed the check, and the tool's trouble is not the kernel's.
            return replace(row, flags=[*row.flags, Flag.NOT_SANITIZED], printed=self._readable(str(error)))
        row = replace(row, findings=[str(self._readable(str(finding))) for finding in found])
        return row.as_incorrect(sanitizer.reason(found)) if found else row

    def _readable(self, text: str | None) -> str | None:
        """With the user's own paths in place of this worker's, and without secrets that only this node knows."""
        return text and redact(self._job.code.with_user_paths(text))


def _no_room(error: OSError) -> Refusal:
    return Refusal(
        f"A worker on {socket.gethostname()} cannot start: {describe(error)}. "
        "If its temporary folder is full or cannot be written, make room there or set TMPDIR."
    )


def _measure_here(job: Job) -> MeasureConfig:
    import torch

    adopted = job.cache_by_gpu.get(torch.cuda.get_device_name()) if job.device == "cuda" else None
    return replace(job.measure, cache=adopted) if adopted else job.measure


def _require_sanitizer(device: str) -> None:
    from orchestrator.debugging import sanitizer

    sanitizer.require_tool(device)


def _no_debugger(*args: object, **kwargs: object) -> None:
    print("breakpoint() was skipped, since a worker has no terminal. It stops under `orchestrator debug CASE`.")
