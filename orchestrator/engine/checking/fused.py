"""Judges the result of a problem, which an honest kernel may round in other places than eager does."""

import math
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from orchestrator.engine.checking import error_bound
from orchestrator.engine.checking.error_bound import EAGER_MULTIPLE, Bound, compare, rms_difference, size
from orchestrator.engine.checking.reruns import Results
from orchestrator.engine.checking.values import Doubts, Slack, ValueComparison
from orchestrator.engine.checking.verdict import Incorrect, WrongOutput
from orchestrator.engine.inputs.operands import Operands
from orchestrator.operators.draw import GENERAL_ROUNDS, Round
from orchestrator.operators.rules import Check, Rule
from orchestrator.tolerance import Tolerance

_ENOUGH_FOR_A_MEAN = 256  # In elements.
_VACUOUS = 0.5  # Of an output's largest magnitude. If an error of this size is allowed, nearly anything passes.
_GROSS, _SOUND = 0.25, 0.01  # Of an output's RMS: an error that no rounding explains, if eager's is under the second.
_STRAY_STEPS = 2e-3  # The share of quantised values that may be a step off although none of eager's is.
_FLOAT4_STEP = Bound(0.51, 0.51)


def comparison_for(expected: Results, rule: Rule, pristine: Callable[[], Operands], allowed: str) -> ValueComparison:
    return (FusedComparison if rule.fused else ValueComparison)(expected, rule, pristine, allowed)


class FusedComparison(ValueComparison):
    """Eager rounds after every step, so its worst error can be large, and a multiple of it would hide a small fault in
    every element. A kernel that needs that allowance must therefore also be as near as eager on the whole.
    """

    def __init__(self, expected: Results, rule: Rule, pristine: Callable[[], Operands], allowed: str) -> None:
        super().__init__(expected, rule, pristine, allowed)
        assert rule.fused
        self._spec = rule.fused
        self._actual: Results = {}
        if isinstance(self._spec.tolerance, str):
            stated, asked = Tolerance.parse(self._spec.tolerance), self._tolerance
            self._tolerance = Tolerance(max(stated.multiple, asked.multiple), stated.tf32 or asked.tf32)

    def _doubts(self, actual: Results) -> Doubts:
        doubts = super()._doubts(actual)
        quantised = {label: step for label in doubts if (step := self._step(label))}
        wide = self._reruns.wide(torch.float64) if quantised else {}
        for label, step in quantised.items():
            eager = self._expected[label]
            if _is_a_step_apart(actual[label].float(), eager.float(), wide.get(label, eager).float(), step):
                del doubts[label]
        return doubts

    def _step(self, label: str) -> Bound | None:
        """The distance between neighbouring values, if this output is quantised."""
        dtype = self._spec.narrow_outputs.get(label, self._expected[label].dtype)
        if dtype is torch.float4_e2m1fn_x2:
            return _FLOAT4_STEP
        if label in self._spec.narrow_outputs:
            return Bound(1.01 * torch.finfo(dtype).eps, torch.finfo(dtype).tiny)
        return Bound(0.0, 1.01) if dtype in (torch.int8, torch.uint8) and self._spec.rounds_to_integers else None

    def _settle(self, actual: Results, doubts: Doubts) -> Doubts:
        quantised = {label: doubt for label, doubt in doubts.items() if label in self._spec.narrow_outputs}
        rest = {label: doubt for label, doubt in doubts.items() if label not in quantised}
        self._actual = actual
        remaining = super()._settle(actual, rest) if rest else {}
        for label in rest:
            if label not in remaining:
                self._require_near_on_the_whole(label, actual[label])
                if self._slack[label] > _VACUOUS * size(self._truth[label], actual[label].dtype)[1]:
                    self.vacuous.add(label)
        doubts = quantised | remaining
        return {label: doubt for label, doubt in doubts.items() if not self._is_within_stated(label, actual[label])}

    def _honest_errors(self, labels: list[str], truth: Results, dtype: torch.dtype) -> Iterator[Slack]:
        """The later ones rerun the reference, and a plainly wrong kernel should not be skipped for want of room."""
        errors = super()._honest_errors(labels, truth, dtype)
        yield next(errors)
        if self._pristine().round is not Round.ORDINARY or not any(self._is_gross(label) for label in labels):
            yield from errors

    def _is_gross(self, label: str) -> bool:
        got, eager, truth = self._actual[label], self._expected[label], self._truth[label]
        if truth is eager or got.numel() < _ENOUGH_FOR_A_MEAN:
            return False
        scale, (error, eagers) = size(truth, got.dtype)[0], (rms_difference(one, truth) for one in (got, eager))
        return error > _GROSS * scale and eagers < _SOUND * scale

    def _require_near_on_the_whole(self, label: str, got: Tensor) -> None:
        eager, truth = self._expected[label], self._truth[label]
        if got.itemsize > 2 or got.numel() < _ENOUGH_FOR_A_MEAN or truth is eager:
            return
        if self._pristine().round in GENERAL_ROUNDS:  # On those values the inputs' own rounding decides too much.
            return
        info, (error, eagers) = torch.finfo(got.dtype), (rms_difference(one, truth) for one in (got, eager))
        allowed = max(EAGER_MULTIPLE * eagers, info.eps * max(size(truth, got.dtype)[0], info.tiny))
        if error <= allowed or self._is_within_stated(label, got):
            return
        if error <= allowed * self._tolerance.multiple:
            self.tolerated = True
            return
        wrong = WrongOutput(label, got, eager, truth, compare(got, truth, Check.SUMMED, eager))
        if wrong.difference.count:
            raise Incorrect(f"{wrong}. Its RMS error is {error:.2g}, where eager's is {eagers:.2g}", (wrong,))

    def _require_rounded(self, actual: Results) -> None:
        if not isinstance(self._spec.tolerance, Mapping):
            super()._require_rounded(actual)

    def _is_within_stated(self, label: str, got: Tensor) -> bool:
        """Whether the problem's own `rtol` and `atol` allow it, around eager's result or the wider one."""
        if not isinstance(stated := self._spec.tolerance, Mapping):
            return False
        bound, eager = Bound(stated.get("rtol", 0.0), stated.get("atol", 0.0)), self._expected[label]
        wrong = [error_bound.out_of_bounds(got, centre, eager, bound) for centre in (eager, self._truth[label])]
        within = not (wrong[0] & wrong[1]).any()
        self.tolerated |= within
        return within


def _is_a_step_apart(got: Tensor, eager: Tensor, wide: Tensor, step: Bound) -> bool:
    """Whether quantised values are at most a step off, and about as seldom as eager's are."""
    near_zero = torch.finfo(torch.bfloat16).eps * size(wide, torch.float32)[0]
    if error_bound.out_of_bounds(got, wide, eager, Bound(step.relative, max(step.absolute, near_zero))).any():
        return False
    strays, eagers = (int(((one != wide) & ~wide.isnan()).sum()) for one in (got, eager))
    expected = max(eagers, _STRAY_STEPS * got.numel())
    return strays <= EAGER_MULTIPLE * (expected + math.sqrt(expected) + 1)
