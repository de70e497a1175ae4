"""The check of one case: in each round both sides run on the same values, and all that they did is compared."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from orchestrator.engine.checking import error_bound, interpreter, randomness, reference, structure, values
from orchestrator.engine.checking.first_call import FirstCallMonitor
from orchestrator.engine.checking.fused import comparison_for
from orchestrator.engine.checking.guard import CandidateGuard
from orchestrator.engine.checking.reference import ReferenceFacts
from orchestrator.engine.checking.structure import FinishedCall
from orchestrator.engine.checking.verdict import (
    BLAME_REFERENCE,
    ENDINGS,
    Evidence,
    Incorrect,
    ReferenceFailed,
    Skipped,
    Verdict,
)
from orchestrator.engine.checking.weakness import WeaknessDetector
from orchestrator.engine.inputs.edits import edit_inputs
from orchestrator.engine.inputs.operands import Operands, poison_free_memory
from orchestrator.engine.inputs.rounds import InputRound
from orchestrator.operators.call import Call, flatten, mapped
from orchestrator.operators.operator import Kernel
from orchestrator.operators.rules import Check
from orchestrator.platform.gpu_lease import LEASE
from orchestrator.records import Flag

_KEEP_COPY_BYTES = 2**28  # The reference's copy of larger inputs is let go in each round, to make room.
_QUEUED_BYTES = 2**30  # What the rounds that wait to be judged may hold.


@dataclass
class _BothCalls:
    """Both sides after their calls on one set of values. All but the values has been found to agree."""

    wanted: FinishedCall
    got: FinishedCall
    expected: dict[str, Any]  # Each side's outputs, by label.
    actual: dict[str, Any]
    before: Tensor  # What the writable inputs held.
    same_bits: Tensor | None  # Whether the sides left the same bits everywhere, if that was worth asking.
    description: str | None
    left: Operands | None  # A copy of the inputs as the candidate left them, if later calls use their memory.


class CaseChecker:
    """The candidate always runs on `operands`, and the reference on a copy of them.

    Each check returns the verdict so far. An error of the reference is raised as `ReferenceFailed`.
    """

    def __init__(
        self,
        guard: CandidateGuard,
        operands: Operands,
        candidate: Kernel,
        interpreted: bool = False,
        tolerance: str = "strict",
    ) -> None:
        self._guard, self._operands, self._candidate = guard, operands, candidate
        self._tolerance, self._weakness = tolerance, WeaknessDetector(operands.prepared.rule.constant_conditions)
        self.verdict = Verdict(flags=(Flag.INTERPRETED,) if interpreted else ())
        self.facts: ReferenceFacts | None = None  # These are known after the first round.
        self._before = operands.writable  # What the writable inputs held when the round began.
        self._reference_operands: Operands | None = None
        self._earlier_outputs: list[StorageWeakRef] = []
        self._is_exact = True  # Whether the candidate has given eager's very bits so far.
        self._evidence: Evidence | None = None  # Of the round in progress.
        self._unjudged: list[_BothCalls] = []
        self._has_compared = False
        self.later_round: InputRound | None = None  # The one that is being run.
        on_cpu = guard.device.type == "cpu" and candidate is not operands.prepared.call.op
        self._interpreter = interpreter.InterpreterMonitor() if on_cpu else None

    @property
    def queue_length(self) -> int:
        """How many rounds may be launched before any is judged, once the candidate is known to keep to its stream."""
        if not (self.facts and self._guard.may_queue) or Flag.INTERPRETED in self.verdict.flags:
            return 1
        held_bytes = 2 * (self._operands.prepared.input_bytes + sum(self.facts.created_bytes))
        return 1 if self._guard.hooks.keep_evidence else max(_QUEUED_BYTES // max(held_bytes, 1), 1)

    def check_rounds(self, rounds: list[InputRound]) -> Verdict:
        """The later rounds. Their calls are queued, so that the GPU is waited for once and not in each."""
        length = self.queue_length
        try:
            for self.later_round in rounds:
                if length > 1:
                    LEASE.defer()
                if self.check_round(self.later_round, queued=length > 1).passed and len(self._unjudged) >= length:
                    self._judge_calls()
                if not self.verdict.passed:
                    break
        except ReferenceFailed:
            if self._judge_calls().passed:
                raise
        self.later_round = None
        return self._judge_calls()

    def check_round(self, round: InputRound, queued: bool = False) -> Verdict:
        # Once eager has run on the row, a built-in recipe has no excuse for failing.
        rule = self._operands.prepared.rule
        with BLAME_REFERENCE if self.facts is None or rule.users_recipe else contextlib.nullcontext():
            self._operands.fill(round)
        run = self._monitored_call if self.facts is None else lambda call: call.run(self._candidate)
        # Only a candidate that calls PyTorch is likely to cache its answers, so no other pays for more than one edit.
        may_cache = Flag.USES_TORCH in self.verdict.flags or Flag.CALLS_REFERENCE in self.verdict.flags
        before = self.verdict
        for _ in edit_inputs(self._operands, round.seed, each=may_cache) if round.edited else [None]:
            LEASE.keep_deferring()
            if not self.check_call(run, round.description, queued).passed:
                break
        if self._operands.prepared.may_decline and round.is_special and self.verdict.is_refusal:
            self.verdict = replace(before, declined=(*before.declined, f"{round.description}: {self.verdict.reason}"))
        return self.verdict

    def check_call(self, run: Callable[[Call], Any], description: str | None, queued: bool = False) -> Verdict:
        """Checks whichever result `run` returns for the present values. It may call the candidate many times.

        If it is `queued`, the values are left to be judged later.
        """
        earlier = self.verdict.evidence
        hooks = self._guard.hooks
        if hooks.keep_evidence:
            self._evidence = Evidence(self._operands.clone(), earlier_inputs=(earlier.inputs,) if earlier else ())
            hooks.before_round(self._evidence)
        try:
            self._call_both(run, description, queued)
        except ENDINGS as error:
            if self._judge_calls().passed:  # An earlier round's failure comes first.
                self.verdict = self.verdict.ended_by(error, description)
        if not queued:
            self._judge_calls()
        if not (earlier and self.verdict.passed):
            self._record(evidence=self._evidence)
        return self.verdict

    def conclude(self) -> Verdict:
        """Call this after the last round, for what only all of them together can tell."""
        if self.verdict.passed and self._interpreter and (error := self._interpreter.build_error()):
            self.verdict = self.verdict.ended_by(error)
        if self.verdict.passed and self._weakness.is_weak(self._operands):
            self.flag(Flag.WEAK)
        return self.verdict

    def flag(self, flag: Flag) -> None:
        self.verdict = self.verdict.with_flag(flag)

    def release(self) -> None:
        """Lets go of the reference's copy of the inputs, to make room for timing."""
        self._reference_operands, self._before = None, self._operands.writable

    def _record(self, **findings: Any) -> None:
        self.verdict = replace(self.verdict, **findings)

    def _call_both(self, run: Callable[[Call], Any], description: str | None, queued: bool) -> None:
        operands = self._operands
        if operands.writable.numel():
            self._before = operands.writable.clone()
        try:
            wanted = self._run_reference(keeps_copy=not queued)
        except ReferenceFailed:
            # The values lie outside the operator's domain, so the round does not count.
            if operands.tentative or operands.round in operands.prepared.rule.integer_rounds:
                return
            raise
        self._keep(expected=wanted.result)
        call = operands.bind()
        with self.candidate_running(queued):
            result = run(call)
        if self._evidence:  # It is copied only once it is known to be safe to read.
            self._evidence = replace(self._evidence, got=result)
        got = FinishedCall(operands, call, result)
        expected, actual = structure.match(wanted, got)
        self._keep(got=result)
        self._require_fresh(actual)
        is_likely_same = self._is_exact and self._weakness.has_seen_enough
        same_bits = _same_bits(wanted.operands, operands, expected, actual) if is_likely_same else None
        left = operands.clone() if queued else None
        self._unjudged.append(_BothCalls(wanted, got, expected, actual, self._before, same_bits, description, left))
        if queued:
            self._restore()

    def _judge_calls(self) -> Verdict:
        """Judges the calls that have been made, in order, until one fails."""
        if self._unjudged and self._unjudged[0].left:
            self._guard.wait_for_queued()
        flags = [calls.same_bits for calls in self._unjudged if calls.same_bits is not None]
        answers = iter(torch.stack(flags).tolist() if flags else ())
        while self._unjudged:
            was_asked, description = self._unjudged[0].same_bits is not None, self._unjudged[0].description
            if was_asked and next(answers):
                if not self._unjudged.pop(0).left:
                    self._restore()
                continue
            self._is_exact &= not was_asked
            try:
                self._compare()
            except ENDINGS as error:
                self.verdict = self.verdict.ended_by(error, description)
                self._unjudged.clear()
        return self.verdict

    def _compare(self) -> None:
        """Takes the oldest of the unjudged calls, and compares the values."""
        assert self.facts
        calls, operands, first = self._unjudged.pop(0), self._operands, not self._has_compared
        wanted, call, expected, actual = calls.wanted, calls.got.call, calls.expected, calls.actual
        self._before, self._has_compared = calls.before, True
        if calls.left:
            operands.copy_from(calls.left)
            operands.round, operands.origins = calls.left.round, calls.left.origins
        del calls
        structure.require_untouched(wanted.operands, operands, writable=False)
        written = operands.with_writable(wanted.operands.writable)
        if self.facts.check not in (Check.RANDOM, Check.UNINITIALISED):
            observed = values.observed(written, wanted.call, expected)
            comparison = comparison_for(observed, operands.prepared.rule, self._pristine, self._tolerance)
            del wanted, expected  # Its read-only inputs have served, and a wider reference may need the room.
            with structure.reading("the result"):
                got = values.observed(operands, call, actual)
            try:
                comparison.require(got)
            finally:
                if first:
                    self._record(max_abs_error=comparison.max_abs, max_rel_error=comparison.max_rel)
            self._is_exact &= not comparison.max_abs
            self._weakness.add(observed, comparison.vacuous)
            if comparison.tolerated:
                self.flag(Flag.TOLERATED)
        elif operands.prepared.rule.fused:  # The distribution of its first output says little of a whole problem.
            self.flag(Flag.WEAK)
        if self._before.numel():
            self._require_gaps_untouched(written)
            self._restore()
        if first and self.facts.check is Check.RANDOM:
            self._require_same_distribution(self.facts.output_elements)

    def _keep(self, **results: Any) -> None:
        """Results are copied, since one that is a view of an input would change with the next round."""
        if self._evidence:
            self._evidence = replace(self._evidence, **{side: copied(result) for side, result in results.items()})

    @contextlib.contextmanager
    def candidate_running(self, queued: bool = False) -> Iterator[None]:
        assert self.facts
        elements = max(self._operands.prepared.visits, self.facts.output_elements)
        if Flag.INTERPRETED in self.verdict.flags and (why := interpreter.too_large(elements)):
            raise Skipped(why)
        watching = self._interpreter.watching(elements) if self._interpreter else contextlib.nullcontext()
        if not queued:
            self._guard.synchronize()  # A kernel that ignores its stream is left to the check that can say so.
        try:
            with self._guard.candidate(queued=queued), watching:
                yield
        finally:
            self._note_interpreter()

    def _note_interpreter(self) -> None:
        if self._interpreter and self._interpreter.launched:
            self.flag(Flag.INTERPRETED)

    def _restore(self) -> None:
        if self._before.numel():
            self._operands.writable.copy_(self._before)

    def _pristine(self) -> Operands:
        return self._operands.with_writable(self._before.clone())

    def _run_reference(self, keeps_copy: bool) -> FinishedCall:
        if self._reference_operands:
            self._reference_operands.copy_from(self._operands)
        copy = self._reference_operands or self._operands.clone()
        self._reference_operands = copy if keeps_copy and copy.frozen.nbytes < _KEEP_COPY_BYTES else None
        if self.facts is None:
            finished, self.facts = reference.first_call(self._guard, copy)
            return finished
        call = copy.bind()
        with BLAME_REFERENCE, self._weakness.watching_reference():
            return FinishedCall(copy, call, call.run(call.op))

    def _monitored_call(self, call: Call) -> Any:
        assert self.facts
        poison_free_memory(self.facts.created_bytes, self._guard.device)
        monitor = FirstCallMonitor(self.facts.created_elements)
        self._guard.synchronize()
        started = LEASE.clock()
        with monitor:
            result = call.run(self._candidate)
        self._guard.synchronize()
        self._record(first_call_us=(LEASE.clock() - started) * 1e6)
        monitor.require_guards_intact()
        if self._candidate is not call.op:
            self._note_interpreter()
            flags = monitor.flags(call.operator, Flag.INTERPRETED in self.verdict.flags)
            self._record(flags=(*self.verdict.flags, *flags))
        return result

    def _require_fresh(self, actual: dict[str, Any]) -> None:
        """A buffer kept from call to call would overwrite a result that the caller still holds."""
        earlier = {weak.cdata for weak in self._earlier_outputs}
        for label, value in actual.items():
            if isinstance(value, Tensor) and value.layout is torch.strided and not self._operands.locate(value):
                weak = StorageWeakRef(value.untyped_storage())
                if weak.cdata in earlier and value.numel():
                    raise Incorrect(f"{label} is the same buffer that an earlier call returned")
                self._earlier_outputs.append(weak)

    def _require_gaps_untouched(self, written: Operands) -> None:
        if torch.equal(written.writable, self._operands.writable):
            return
        for slot in written.slots:  # The elements have been judged, so make them equal and see what else differs.
            if slot.writable:
                self._operands.tensor(slot).copy_(written.tensor(slot))
        # Eager's atomics on halves add 0 to a neighbour, which rewrites its NaN. A candidate need not do the same.
        wanted, got, before = (
            words.view(torch.uint8) for words in (written.writable, self._operands.writable, self._before)
        )
        if not torch.equal(wanted, got):
            allowed = torch.where(got == before, got, wanted).view(written.writable.dtype)
            structure.require_untouched(written.with_writable(allowed), self._operands, writable=True)

    def _draws(self, kernel: Kernel, calls: int, step: int) -> Tensor:
        assert self.facts
        call, drawn = self._operands.bind(), []
        ignored = structure.ignored_outputs(self._operands, call)
        for _ in range(calls):
            result = call.run(kernel)
            structure.repeated_outputs(result, self.facts.output_kinds, ignored)
            drawn.append(flatten(result)[0].flatten()[::step].to(torch.float64, copy=True))
            self._restore()
        return torch.stack(drawn)

    def _require_same_distribution(self, output_elements: int) -> None:
        if output_elements:
            correlated = bool(self._operands.prepared.rule.fused)
            calls, step = randomness.calls_and_step(output_elements, correlated)
            with BLAME_REFERENCE:
                wanted = self._draws(self._operands.prepared.call.op, calls, step)
            with self.candidate_running():
                got = self._draws(self._candidate, calls, step)
            if got.shape != wanted.shape:
                raise Incorrect("output has another shape than eager's when called again")
            randomness.require_same_distribution(wanted, got, correlated)


def _same_bits(wanted: Operands, got: Operands, expected: dict[str, Any], actual: dict[str, Any]) -> Tensor | None:
    """In every input and output, as a flag on the device. It is None where that cannot be told so simply."""
    pairs: list[Any] = [(wanted.frozen, got.frozen)]
    pairs += [(wanted.writable, got.writable)] if wanted.writable.numel() else []
    pairs += [(one, actual.get(label)) for label, one in expected.items()]
    if not all(_is_plain(one, wanted.frozen.device) for pair in pairs for one in pair):
        return None
    return torch.stack([error_bound.same_bits(*pair) for pair in pairs]).all()


def _is_plain(value: Any, device: torch.device) -> bool:
    is_dense = isinstance(value, Tensor) and value.layout is torch.strided and value.device == device
    return is_dense and not (value.is_complex() or value.is_neg())


def copied(result: Any) -> Any:
    def copy(tensor: Tensor) -> Tensor:
        return tensor.clone() if structure.is_readable(tensor) else tensor

    return mapped(tuple(result) if isinstance(result, tuple) else result, Tensor, copy)
