"""Runs a backend's kernels on recorded cases, through the engine. An engine process has one, and so has `debug`."""

import platform
import socket
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Any

import psutil
import torch

import orchestrator
from orchestrator.backends import Backend, runs_triton
from orchestrator.backends.directory import DirectoryBackend
from orchestrator.config import MeasureConfig
from orchestrator.engine import attribution, confirmation, oom
from orchestrator.engine.checking import settings
from orchestrator.engine.checking.checker import CaseChecker
from orchestrator.engine.checking.guard import NO_HOOKS, CandidateGuard, Hooks
from orchestrator.engine.checking.verdict import ENDINGS, CandidateError, Incorrect, ProcessDamaged, Skipped, Verdict
from orchestrator.engine.inputs.edge_problems import is_derived
from orchestrator.engine.inputs.operands import Operands
from orchestrator.engine.inputs.prepare import prepare, require_planned, subject_of
from orchestrator.engine.inputs.prepared_call import PreparedCall
from orchestrator.engine.pipeline import Engine, Result
from orchestrator.engine.ranks import RankEngine
from orchestrator.errors import Unsupported, UserError, describe
from orchestrator.operators.migration import current_name
from orchestrator.operators.operator import Kernel
from orchestrator.operators.problems.naming import problem_name
from orchestrator.operators.recipes.sequence import NeedsGpu
from orchestrator.operators.rules import Check
from orchestrator.platform import triton_compat
from orchestrator.platform.gpu_lease import LEASE
from orchestrator.platform.process_group import ProcessGroup
from orchestrator.platform.source_files import engine_digest, installed_version
from orchestrator.records import FAILURES, Case, Environment, Flag, Measurement, Side, Status


class CaseRunner:
    def __init__(
        self,
        load_backend: Callable[[], Backend],
        device: str,
        config: MeasureConfig,
        seed: int = 0,
        memory_share: float = 1.0,
        hooks: Hooks = NO_HOOKS,
        group: ProcessGroup | None = None,
    ) -> None:
        """With a `group`, it is one rank, and runs a case that has as many."""
        self.device = torch.device("cuda", torch.cuda.current_device()) if device == "cuda" else torch.device("cpu")
        self.engine = (partial(RankEngine, group) if group else Engine)(self.device, config, memory_share, hooks)
        self._config, self._seed, self._group = config, seed, group
        self._process = psutil.Process()
        self._memory_at_start = self._gpu_memory()
        self._kernels: dict[str, Kernel | Verdict] = {}  # An operator with no usable kernel has its cases' verdict.
        self._undone: dict[str, list[str]] = {}  # The settings that each operator's import changed.
        self.last, self.pieces = Verdict(), confirmation.Pieces()  # Of the last case.
        self._confirming: tuple[Case, PreparedCall] | None = None
        with self.engine.guarded() as self._guard:
            self.load(load_backend)

    def load(self, load_backend: Callable[[], Backend]) -> None:
        """Takes a backend in place of the present one, which must not have been asked for a kernel."""
        try:
            with self.engine.guarded(self._guard), self._guard.candidate(importing=True):
                self.backend = load_backend()
                self._digest = str(self.backend.digest())
        except (Skipped, triton_compat.TritonChanged) as error:
            raise UserError(f"The backend or a plugin cannot be used: {error}") from None
        except (CandidateError, Incorrect, Unsupported, ProcessDamaged) as error:
            what = str(error).removeprefix("the candidate ")
            raise UserError(f"The backend or a plugin cannot be used: it {what}") from None
        self._undone_for_all = list(self._guard.settings_undone)

    def environment(self) -> Environment:
        gpu = self.engine.gpu
        versions = {
            "orchestrator": f"{orchestrator.__version__}+{engine_digest()}",
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "triton": installed_version("triton"),
            "cudnn": str(torch.backends.cudnn.version()) if gpu else None,
            "driver": gpu.driver if gpu else None,
        }
        facts = (gpu.name, gpu.uuid, gpu.memory_bytes, gpu.copy_gb_per_s, gpu.matmul_tflops) if gpu else ()
        host = socket.gethostname()
        found = Environment(host, self.device.type, self._digest, versions, settings.described(), *facts)
        found = replace(found, plans_launches=bool(getattr(self.backend, "plans_launches", False)))
        return replace(found, cache=str(self._config.cache_mode)) if gpu and self._config.timing else found

    def queue_calls(self, queues: bool) -> None:
        """Whether calls may be queued without a wait for each. That is faster, but hides which side faulted."""
        self._guard.may_queue = queues

    def import_kernel(self, op: str) -> Verdict:
        """Imports an operator's kernel ahead of its cases. The verdict is a pass if there is one."""
        with self.engine.guarded(self._guard) as guard:
            guard.tampering.watch(subject_of(name := current_name(op)))
            return kernel if isinstance(kernel := self._kernel(name), Verdict) else Verdict()

    def find_kernel(self, case: Case) -> Kernel | None:
        """Imports the case's kernel. Where that gives none, `run` says why."""
        try:
            require_planned(case)
            self.import_kernel(case.op)
        except ProcessDamaged:
            raise
        except Exception:
            return None
        return self.kernel_for(case)

    @property
    def guard(self) -> CandidateGuard:
        return self._guard

    def run(
        self, case: Case, eager_only: bool = False, secret: int | None = None, given: Kernel | None = None
    ) -> Result:
        """Checks and times a case. The candidate is the backend's, or one that is `given`, or with `eager_only` eager.

        With a `secret` seed, a pass leaves `pieces` to `confirm`. It raises `ProcessDamaged` if the process is lost.
        """
        self.last, self.pieces = Verdict(), {}
        with self.engine.guarded(self._guard) as guard:
            guard.announce(Side.REFERENCE)
            try:
                require_planned(case)
                op = current_name(case.op)
                guard.tampering.watch(subject_of(op))
                kernel = subject_of(op) if eager_only else given or self._kernel(op)
                if isinstance(kernel, Verdict):
                    return Result(kernel)
                prepared = prepare(case, self.device)
            except ProcessDamaged:
                raise
            except NeedsGpu as error:
                return Result(Verdict(Status.SKIPPED, str(error)))
            except Exception as error:  # The row names no operator, or its arguments do not fit the operator.
                return Result(Verdict(Status.REFERENCE_FAILED, describe(error)))
            interpreted = not (self.engine.gpu or eager_only) and runs_triton(self.backend, kernel)
            is_solution = problem_name(op) and isinstance(self.backend, DirectoryBackend) and not eager_only
            audit = partial(self._audit, secret) if (is_solution and not self._group) or secret is not None else None
            result = self.engine.run(guard, prepared, kernel, case.id, self._seed, interpreted, audit=audit)
        if result.verdict.status is Status.REFERENCE_FAILED and is_derived(case):
            reason = f"the reference does not take these arguments: {result.verdict.reason}"
            result = replace(result, verdict=replace(result.verdict, status=Status.SKIPPED, reason=reason))
        elif result.verdict.failure and result.verdict.failure.is_refusal and is_derived(case):
            result = replace(result, verdict=replace(result.verdict, status=Status.UNSUPPORTED, failure=None))
        self.last = result.verdict
        result = replace(result, verdict=self._allowing_for_others(result.verdict, prepared.input_bytes))
        if result.verdict.status in FAILURES and (undone := self._undone.get(op)):
            reason = f"{result.verdict.reason}. Importing it changed {', '.join(undone)}, which was put back"
            return replace(result, verdict=replace(result.verdict, reason=reason))
        return result

    def confirm(self, case: Case, secret: int, pieces: confirmation.Pieces) -> Verdict:
        """Judges the pieces that a candidate has left in another process."""
        with self.engine.guarded(self._guard):
            LEASE.acquire()
            try:
                if not self._confirming or self._confirming[0] != case:
                    prepared = prepare(case, self.device)
                    self._confirming = case, prepared.completed() if prepared.call.operator.is_pending else prepared
                operands = Operands.allocate(self._confirming[1], self.device)
                confirmation.require_right(pieces, operands, secret, self._config.tolerance)
                self.last = Verdict()
            except Incorrect as error:
                where = "on secret inputs, in parts of the result that another process checked"
                self.last = replace(Verdict().ended_by(error, where), failure=None)
            except Exception as error:
                self.last = Verdict().with_checker_error(error)
        return self.last

    def _audit(
        self, secret: int | None, verdict: Verdict, checker: CaseChecker, operands: Operands, candidate: Kernel
    ) -> Verdict:
        try:  # CUPTI would slow the later cases of a sweep, so only an evaluation has the share.
            verdict = attribution.attributed(verdict, checker, operands, candidate, shares=secret is not None)
            if secret is not None:
                self.pieces = confirmation.pieces_of(checker, operands, candidate, secret)
        except ENDINGS as error:
            return verdict.ended_by(error, "when called again")
        return verdict

    def measure(self, case: Case, secret: int | None = None, kernel: Kernel | None = None) -> Measurement:
        """The case's row."""
        measured_at, started = datetime.now(UTC), LEASE.clock()
        row = as_row(case, self.run(case, secret=secret, given=kernel))
        rss = self._process.memory_info().rss
        row = replace(row, interconnect=self._group.interconnect) if self._group else row
        return replace(row, measured_at=measured_at, worker_rss_bytes=rss, wall_s=LEASE.clock() - started)

    def measure_eager(self, case: Case) -> Measurement:
        """All that `measure` does, with no kernel imported or called."""
        return as_row(case, self.run(case, eager_only=True))

    def kernel_for(self, case: Case) -> Kernel | None:
        """The kernel that has run this case, if one has."""
        found = self._kernels.get(current_name(case.op))
        return None if isinstance(found, Verdict) else found

    def wanted_memory(self, was_refused: bool, gpu_is_full: bool) -> bool:
        """Whether more free memory might have changed the last case. Not every library says why it failed."""
        verdict, gpu = self.last, self.engine.gpu
        if gpu and isinstance(verdict.cause, oom.OutOfMemory):
            return verdict.cause.requested_bytes <= gpu.memory_bytes
        return was_refused or (gpu_is_full and (Flag.BOUNDS_UNCHECKED in verdict.flags or not verdict.passed))

    def held_bytes(self) -> int:
        """Between cases: the GPU and host memory that has not been given back."""
        gpu = self.engine.gpu
        return (gpu.allocated_bytes() if gpu else 0) + self._process.memory_info().rss

    def _gpu_memory(self) -> oom.GpuMemoryUse | None:
        if not self.engine.gpu:
            return None
        free, total = torch.cuda.mem_get_info(self.device)
        return oom.GpuMemoryUse(total, free, torch.cuda.memory_reserved(self.device))

    def _allowing_for_others(self, verdict: Verdict, input_bytes: int) -> Verdict:
        """Skips a case that ran out of memory beside other processes: that says nothing of its kernel or its size."""
        if not isinstance(verdict.cause, oom.OutOfMemory) or not (memory := self._gpu_memory()):
            return verdict
        state = self.engine.gpu and self.engine.gpu.state()
        others = oom.held_by_others(memory, self._memory_at_start or memory, bool(state and state.shared))
        if not (others and oom.could_fit_alone(verdict.cause, input_bytes, memory)):
            return verdict
        held = f"other processes hold at least {others / 1e9:,.1f} GB of the GPU's {memory.total / 1e9:,.1f} GB"
        return replace(verdict, status=Status.SKIPPED, reason=f"{held}: {verdict.reason}", failure=None)

    def _kernel(self, op: str) -> Kernel | Verdict:
        if op not in self._kernels:
            overload, known = subject_of(op), len(self._guard.settings_undone)
            try:
                with self._guard.candidate(importing=True):
                    kernel = self.backend.kernel(overload)
                missing = Verdict(Status.UNSUPPORTED, "the backend has no kernel for this operator")
                self._kernels[op] = missing if kernel is None else kernel
            except ENDINGS as error:
                self._kernels[op] = Verdict().ended_by(error)
            except triton_compat.TritonChanged as error:
                self._kernels[op] = Verdict().with_checker_error(error)
            self._undone[op] = self._undone_for_all + self._guard.settings_undone[known:]
        return self._kernels[op]


def as_row(case: Case, result: Result) -> Measurement:
    """Turns a result into a row. A field of its verdict, timing or GPU state fills the column of the same name."""
    verdict = result.verdict
    columns: dict[str, Any] = {}
    for part in (verdict, result.timing, result.gpu_state):
        if part:
            columns |= {name: value for name, value in vars(part).items() if name in Measurement.__slots__}
    columns.update(
        traceback=verdict.failure.traceback if verdict.failure else None,
        flags=list(result.flags),
        adaptation=result.adaptation,
        candidate_first_call_us=verdict.first_call_us,
        capturable=result.capturable,
        peak_memory_bytes=result.peak_memory_bytes,
    )
    if facts := result.facts:
        check = Check.VIEW if facts.is_view else facts.check
        columns.update(check=str(check), reference_first_call_us=facts.first_call_us)
        columns.update(bytes=facts.cost.bytes, flops=facts.cost.flops)
    if timing := result.timing:
        columns.update(
            reference_call_us=timing.call.reference_us,
            candidate_call_us=timing.call.candidate_us,
            reference_us=timing.device.reference_us,
            candidate_us=timing.device.candidate_us,
            reference_samples_us=list(timing.device.reference) or None,
            candidate_samples_us=list(timing.device.candidate) or None,
            reference_host_us=timing.host_us.get(Side.REFERENCE),
            candidate_host_us=timing.host_us.get(Side.CANDIDATE),
        )
        if verdict.passed and (speedup := timing.device.speedup):
            columns.update(speedup=speedup.value, speedup_low=speedup.low, speedup_high=speedup.high)
        if verdict.passed and (call := timing.call.speedup):
            columns.update(call_speedup=call.value, call_speedup_low=call.low, call_speedup_high=call.high)
    return Measurement(case, **columns)
