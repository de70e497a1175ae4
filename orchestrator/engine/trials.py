"""Runs `tune`'s trials: lists a case's settings, screens one of them, or gives one the whole check.

Screening checks nothing. It times a few bursts of the candidate alone, on inputs that stay from trial to trial.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from orchestrator.backends import runs_triton
from orchestrator.backends.loading.parameters import bound, taken_by
from orchestrator.backends.loading.tuning import lookup
from orchestrator.backends.loading.tuning.choices import Pins, Survey, pinning
from orchestrator.backends.loading.tuning.table import around
from orchestrator.engine import oom
from orchestrator.engine.checking.guard import CandidateGuard
from orchestrator.engine.checking.interpreter import InterpreterMonitor
from orchestrator.engine.checking.reference import ReferenceFacts, first_call
from orchestrator.engine.checking.verdict import BLAME_REFERENCE, ENDINGS, ReferenceFailed, Verdict
from orchestrator.engine.inputs import rounds
from orchestrator.engine.inputs.operands import Operands
from orchestrator.engine.inputs.prepare import prepare, require_planned
from orchestrator.engine.inputs.rotation import Rotation
from orchestrator.engine.pipeline import Result
from orchestrator.engine.runner import CaseRunner, as_row
from orchestrator.engine.timing import bursts
from orchestrator.engine.timing.bursts import BurstShape, BurstTimer, TimedPair, WallTimer
from orchestrator.engine.timing.events import HeldTimer
from orchestrator.engine.timing.graphs import GraphTimer
from orchestrator.engine.timing.statistics import centre
from orchestrator.errors import Unsupported
from orchestrator.operators.operator import Kernel
from orchestrator.platform.gpu_lease import LEASE
from orchestrator.records import Case, Flag, Measurement, SearchSpace, Side, Stage, Status, Trial

# The faster of the first samples decides whether more are taken. One alone may have been disturbed.
_FIRST_SAMPLES, _MORE_SAMPLES = 2, 4
_UNTUNABLE = "there is nothing to tune: the kernel takes no keyword of tune.space, and launches no @triton.autotune"


@dataclass
class _HeldInputs:
    case: Case
    rotation: Rotation
    shape: BurstShape
    is_warm: bool = False  # Whether a candidate has run on them outside a capture, and so has set itself up.


class _Unchecked:
    """In place of the check of timed outputs."""

    def _ignore(self, *_: Any) -> None:
        pass

    begin = keep = end = verify = _ignore

    def keeper(self, side: Side, results: list[Any]) -> Callable[[], None]:
        return self._ignore


class TrialRunner:
    def __init__(self, runner: CaseRunner, seed: int) -> None:
        self._runner, self._engine, self._seed = runner, runner.engine, seed
        self._held: _HeldInputs | None = None
        self._facts: dict[str, ReferenceFacts] = {}  # By case id.

    @property
    def holds_inputs(self) -> bool:
        return self._held is not None

    def release(self) -> None:
        self._held = None

    def run(self, case: Case, trial: Trial) -> tuple[Measurement, SearchSpace | None]:
        """It raises `ProcessDamaged` if the process is lost."""
        runner, started = self._runner, LEASE.clock()
        kernel = runner.find_kernel(case)
        if kernel is None:  # The whole check says why.
            return runner.measure(case), None
        if trial.stage is not Stage.LIST:
            kernel = bound(kernel, trial.setting)
        if hasattr(kernel, "replanned"):
            kernel = kernel.replanned(lambda wrapper: wrapper)
        if trial.stage in (Stage.CHECK, Stage.CONFIRM):
            self.release()
            with pinning(Pins(trial.setting)):
                return runner.measure(case, kernel=kernel), None
        verdict, space, samples = Verdict(), None, list[float]()
        with self._engine.guarded(runner.guard) as guard:
            try:
                held = self._inputs_of(guard, case, kernel)
                if trial.stage is Stage.LIST:
                    space = self._space(guard, held, kernel, trial.setting)
                else:
                    with pinning(Pins(trial.setting)), self._interpreting(held) as monitor:
                        samples = self._screen(guard, held, kernel, trial.cutoff_us)
                    verdict = verdict.with_flag(Flag.INTERPRETED) if monitor.launched else verdict
            except ENDINGS as error:
                guard.wait_for_queued()
                verdict = verdict.ended_by(error)
            except ReferenceFailed as error:
                guard.require_working_gpu()
                verdict = Verdict(Status.REFERENCE_FAILED, str(error), cause=error.cause)
            except torch.OutOfMemoryError:
                verdict = Verdict(Status.SKIPPED, "ran out of memory", cause=oom.OutOfMemory())
        runner.last = verdict
        time_us = centre(samples) if len(samples) > _FIRST_SAMPLES else min(samples, default=None)
        row = replace(as_row(case, Result(verdict)), candidate_us=time_us, candidate_samples_us=samples or None)
        return replace(row, wall_s=LEASE.clock() - started), space

    def _inputs_of(self, guard: CandidateGuard, case: Case, kernel: Kernel) -> _HeldInputs:
        """As many copies as a sweep's bursts have, so that L2 is in the same state. The reference runs once."""
        if self._held and self._held.case == case:
            return self._held
        self.release()
        guard.announce(Side.REFERENCE)
        device, graphs = self._engine.device, self._engine.graphs
        with BLAME_REFERENCE:
            require_planned(case)
            prepared = prepare(case, device)
            self._engine.require_room(prepared, not graphs and runs_triton(self._runner.backend, kernel))
            LEASE.acquire()
            prepared = prepared.completed() if prepared.call.operator.is_pending else prepared
            operands = Operands.allocate(prepared, device)
            operands.fill(rounds.first_round(self._seed, case.id))
        if not (facts := self._facts.get(case.id)):
            facts = self._facts[case.id] = first_call(guard, operands.with_writable(operands.writable.clone()))[1]
        footprint = prepared.input_bytes + sum(facts.created_bytes)
        shape = bursts.cpu_shape(footprint)
        if graphs:
            l2_bytes = torch.cuda.get_device_properties(device).L2_cache_size
            shape = bursts.steady_shape(facts.cost.bytes, footprint, facts.cost.flops, l2_bytes)
        own_memory, arena = footprint <= bursts.LONE_CALL_BYTES, graphs.arena if graphs else None
        self._held = _HeldInputs(case, Rotation(operands, shape.calls, self._seed, own_memory, arena), shape)
        return self._held

    def _space(self, guard: CandidateGuard, held: _HeldInputs, kernel: Any, values: dict[str, Any]) -> SearchSpace:
        """`values` has those of each keyword. Without any that the kernel takes, its own choices are the space."""
        keywords, survey, seen = taken_by(kernel, values), Survey(), list[Any]()

        def noting_arguments(function: Kernel) -> Kernel:
            @functools.wraps(function, updated=())
            def noted(*args: Any, **kwargs: Any) -> Any:
                seen.append(lookup.describe(args))
                if keywords:
                    raise Unsupported("it need not run")
                return function(*args, **kwargs)

            return noted

        try:
            with pinning(survey), self._interpreting(held):
                self._call(guard, held, self._adopted(guard, held, around(kernel, noting_arguments)))
        except ENDINGS:
            if not (seen and (keywords or survey.axes)):
                raise
        if keywords:
            declared = inspect.signature(kernel).parameters
            default = {name: declared[name].default for name in keywords}
            is_plain = all(isinstance(value, int | float | str | None) for value in default.values())
            axes = [[{name: value} for value in keywords[name]] for name in keywords]
            return SearchSpace(axes, default if is_plain else None, seen[0])
        if not survey.axes:
            raise Unsupported(_UNTUNABLE)
        return SearchSpace(list(survey.axes.values()), survey.default or None, seen[0])

    def _screen(self, guard: CandidateGuard, held: _HeldInputs, kernel: Any, cutoff_us: float) -> list[float]:
        kernels = {Side.CANDIDATE: self._adopted(guard, held, kernel)}
        timer = self._timer(guard, held, TimedPair(kernels, held.shape, held.rotation, _Unchecked(), guard))
        defers = isinstance(timer, GraphTimer) and timer.queues and not timer.forks()
        samples: list[float] = []
        for count in (_FIRST_SAMPLES, _MORE_SAMPLES):
            if defers:
                LEASE.defer()
            else:
                LEASE.acquire()
            timer.prepare(count)
            for _ in range(count):
                LEASE.keep_deferring()
                held.rotation.restore()
                timer.time(Side.CANDIDATE)
            samples += filter(None, timer.collect())
            if not samples:
                raise Unsupported("the kernel launches nothing that could be timed")
            if min(samples) > cutoff_us:
                break
        LEASE.release()  # Destroying the graphs takes time.
        return samples

    def _timer(self, guard: CandidateGuard, held: _HeldInputs, pair: TimedPair) -> BurstTimer:
        """Once the candidate is warm, a new setting compiles and loads during its capture, which needs no lease."""
        kernel = pair.kernels[Side.CANDIDATE]
        if not (graphs := self._engine.graphs):
            self._call(guard, held, kernel)
            return WallTimer(pair)
        timer = GraphTimer(pair, graphs, graphs.lead_in.flush)
        for calls_first in (False, True) if held.is_warm else (True,):
            if calls_first:
                self._call(guard, held, kernel)
                held.is_warm = True
            LEASE.release()
            if timer.capture(Side.CANDIDATE):
                timer.instantiate(_FIRST_SAMPLES)
                return timer
        LEASE.acquire()
        with guard.candidate():
            host_us = pair.launch(Side.CANDIDATE)[1]
        return HeldTimer(pair, graphs.lead_in, graphs.lead_in.flush, {Side.CANDIDATE: host_us})

    def _adopted(self, guard: CandidateGuard, held: _HeldInputs, kernel: Any) -> Kernel:
        if isinstance(kernel, type):  # Building a model fills its weights.
            LEASE.acquire()
        elif callable(kernel):
            return held.rotation.prepared.call.operator.adopt(kernel)
        with guard.candidate(importing=True):
            return held.rotation.prepared.call.operator.adopt(kernel)

    def _call(self, guard: CandidateGuard, held: _HeldInputs, kernel: Kernel) -> None:
        LEASE.acquire()
        held.rotation.restore()
        with guard.candidate():
            held.rotation.calls()[0].run(kernel)

    @contextlib.contextmanager
    def _interpreting(self, held: _HeldInputs) -> Iterator[InterpreterMonitor]:
        monitor = InterpreterMonitor()
        with contextlib.nullcontext() if self._engine.gpu else monitor.watching(held.rotation.prepared.visits):
            yield monitor
