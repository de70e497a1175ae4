"""One round of the check: run both sides on the values now in the operands, and compare all that they did."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from orchestrator.checking import randomness, structure, values
from orchestrator.checking.first_call import FirstCallMonitor
from orchestrator.checking.structure import FinishedCall, Incorrect
from orchestrator.checking.tampering import ProcessDamaged, TamperDetector
from orchestrator.compat import wait_for_gpu
from orchestrator.errors import Unsupported, describe
from orchestrator.inputs.operands import POISON, Operands
from orchestrator.operators import cost
from orchestrator.operators.call import Call, flatten
from orchestrator.operators.rules import Check
from orchestrator.records import Flag, Measurement, Side
from orchestrator.timing.cupti import CuptiError

Kernel = Callable[..., Any]

_KEEP_TWIN_BYTES = 2**28  # the reference's copy of larger inputs is let go in each round, to make room


class CandidateError(Exception):
    """The candidate raised. The message is the row's reason."""


class CandidateGuard:
    """Draws the line around candidate code: says who is running, and cleans up afterwards."""

    def __init__(self, device: torch.device, announce: Callable[[Side], None]) -> None:
        self.device, self.announce = device, announce
        self._tampering = TamperDetector(device)

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            wait_for_gpu()

    def require_context(self) -> None:
        """After an error: a fault on the GPU fails every later call of the process."""
        try:
            self.synchronize()
        except RuntimeError as error:
            raise ProcessDamaged(f"faulted on the GPU ({str(error).splitlines()[0]})") from None

    @contextmanager
    def candidate(self, *, importing: bool = False) -> Iterator[None]:
        """Many modules set flags as they load, so those are put back without complaint."""
        self.announce(Side.CANDIDATE)
        # Not the exception itself: it would refer to this frame, and that cycle would keep the case's tensors alive.
        problem: tuple[type[Exception], str] | None = None
        try:
            yield
        except (Unsupported, Incorrect, CuptiError) as error:
            problem = type(error), str(error)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # even SystemExit is the candidate's own affair
            problem = CandidateError, f"{'would not import' if importing else 'raised'} {describe(error)}"
        tampered = self._tampering.restore_functions()
        self.require_context()  # also waits for every stream, and brings out faults that come after the return
        flags = self._tampering.restore_flags()
        self.announce(Side.REFERENCE)
        if tampered := tampered + ([] if importing else flags):
            raise Incorrect(f"the candidate changed {', '.join(tampered)}")
        if problem:
            raise problem[0](problem[1])


class CaseChecker:
    """The candidate always runs on `operands`. The reference gets a copy of them in each round."""

    def __init__(self, guard: CandidateGuard, operands: Operands, kernel: Kernel, row: Measurement) -> None:
        self.guard, self.operands, self.kernel, self.row = guard, operands, kernel, row
        self.check = operands.prepared.rule.check
        self.output_elements = 0
        self._before = operands.writable
        self._twin: Operands | None = None
        self._output_bytes: list[int] = []
        self._output_sizes: set[int] = set()
        self._earlier_outputs: list[StorageWeakRef] = []

    def first(self) -> None:
        """The first call of each side: timed, and the candidate's watched."""
        self._round(self._watched_call, first=True)

    def again(self) -> None:
        self._round(lambda call: call.run(self.kernel))

    def around(self, run: Callable[[Call], Any]) -> None:
        """Check whichever result `run` returns, having called the candidate as often as it likes."""
        self._round(run)

    def restore(self) -> None:
        if self._before.numel():
            self.operands.writable.copy_(self._before)

    def poison_free_memory(self) -> None:
        """The allocator hands out what was freed last, and that may still hold a right answer."""
        blocks = [
            torch.full((size,), POISON, dtype=torch.uint8, device=self.guard.device) for size in self._output_bytes
        ]
        del blocks

    def _round(self, run: Callable[[Call], Any], first: bool = False) -> None:
        operands = self.operands
        if operands.writable.numel():
            self._before = operands.writable.clone()
        reference = self._run_reference(first)
        call = operands.bind()
        with self.guard.candidate():
            result = run(call)
        candidate = FinishedCall(operands, call, result)
        expected, actual = structure.match(reference, candidate)
        structure.require_untouched(reference.operands, operands, writable=False)
        self._require_fresh(actual)
        twin = Operands(operands.prepared, operands.slots, operands.frozen, reference.operands.writable)
        if self.check not in (Check.RANDOM, Check.UNINITIALISED):
            rule = operands.prepared.rule
            judge = values.ValueComparison(values.observed(twin, reference.call, expected), rule, self._pristine)
            del reference, expected  # its read-only inputs have served, and a wider reference may need the room
            try:
                judge.require(values.observed(operands, call, actual))
            finally:
                if first:
                    self.row.max_abs_error, self.row.max_rel_error = judge.max_abs, judge.max_rel
        if self._before.numel():
            self._require_gaps_untouched(twin)
            self.restore()
        if first and self.check is Check.RANDOM:
            self._require_same_distribution()

    def _pristine(self) -> Operands:
        operands = self.operands
        return Operands(operands.prepared, operands.slots, operands.frozen, self._before.clone())

    def _run_reference(self, first: bool) -> FinishedCall:
        if self._twin:
            self._twin.copy_from(self.operands)
        twin = self._twin or self.operands.clone()
        self._twin = twin if twin.frozen.nbytes < _KEEP_TWIN_BYTES else None
        call = twin.bind()
        if not first:
            return FinishedCall(twin, call, call.run(call.op))
        seeded = call.operator.may_be_random
        state = self._random_state() if seeded else None
        self.guard.synchronize()
        started = time.perf_counter()
        outcome = FinishedCall(twin, call, call.run(call.op))
        self.guard.synchronize()
        self.row.reference_first_call_us = (time.perf_counter() - started) * 1e6
        if state is not None and not torch.equal(state, self._random_state()):  # attention is, with dropout only
            self.check = Check.RANDOM
        self._describe(outcome)
        return outcome

    def _random_state(self) -> Tensor:
        device = self.guard.device
        return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()

    def _describe(self, reference: FinishedCall) -> None:
        """What the reference's first result tells of the case."""
        prepared, call = self.operands.prepared, reference.call
        found = structure.outputs(reference.result, structure.ignored_outputs(self.operands, call))
        tensors = [value for value in found.values() if isinstance(value, Tensor)]
        created = [t for t in tensors if t.layout is torch.strided and not reference.operands.locate(t)]
        self._output_bytes = [cost.distinct_bytes(tensor) for tensor in created]
        self._output_sizes = {tensor.numel() for tensor in created}
        self.output_elements = max((tensor.numel() for tensor in tensors), default=0)
        moves_nothing = not prepared.written or call.operator.reshapes_in_place
        is_view = tensors and not created and moves_nothing and self.check is not Check.SPARSE
        self.row.check = Check.VIEW if is_view else self.check
        self.row.bytes = 0 if is_view else cost.bytes_moved(call, prepared.rule, created, prepared.written)
        self.row.flops = prepared.rule.flops(call, tensors) if prepared.rule.flops else None

    def _watched_call(self, call: Call) -> Any:
        self.poison_free_memory()
        watch = FirstCallMonitor(self._output_sizes)
        self.guard.synchronize()
        started = time.perf_counter()
        with watch:
            result = call.run(self.kernel)
        self.guard.synchronize()
        self.row.candidate_first_call_us = (time.perf_counter() - started) * 1e6
        watch.require_guards_intact()
        if Flag.INTERPRETED in self.row.flags:
            watch.called.discard("aten.copy")  # the interpreter copies each argument back
        if self.kernel is not call.op:
            if call.operator.name.rpartition(".")[0].removesuffix("_") in watch.called:
                self.row.flags.append(Flag.CALLS_REFERENCE)
            elif any(name.startswith("aten.") for name in watch.called):
                self.row.flags.append(Flag.USES_TORCH)
        return result

    def _require_fresh(self, actual: dict[str, Any]) -> None:
        """A buffer kept from call to call would overwrite a result that the caller still holds."""
        earlier = {weak.cdata for weak in self._earlier_outputs}
        for label, value in actual.items():
            if isinstance(value, Tensor) and value.layout is torch.strided and not self.operands.locate(value):
                weak = StorageWeakRef(value.untyped_storage())
                if weak.cdata in earlier and value.numel():
                    raise Incorrect(f"{label} is the same buffer that an earlier call returned")
                self._earlier_outputs.append(weak)

    def _require_gaps_untouched(self, twin: Operands) -> None:
        if torch.equal(twin.writable, self.operands.writable):
            return
        for slot in twin.slots:  # the elements have been judged, so make them equal and see what else differs
            if slot.writable:
                self.operands.tensor(slot).copy_(twin.tensor(slot))
        structure.require_untouched(twin, self.operands, writable=True)

    def _draws(self, kernel: Kernel, calls: int, step: int) -> Tensor:
        call, drawn = self.operands.bind(), []
        for _ in range(calls):
            drawn.append(flatten(call.run(kernel))[0].flatten()[::step].to(torch.float64, copy=True))
            self.restore()
        return torch.stack(drawn)

    def _require_same_distribution(self) -> None:
        if self.output_elements:
            plan = randomness.calls_and_step(self.output_elements)
            wanted = self._draws(self.operands.prepared.call.op, *plan)
            with self.guard.candidate():
                got = self._draws(self.kernel, *plan)
            randomness.require_same_distribution(wanted, got)
