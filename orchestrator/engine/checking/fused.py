"""Judges the result of a problem, which an honest kernel may round in other places than eager does."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from orchestrator.engine.checking import error_bound, low_precision, piecewise, selections
from orchestrator.engine.checking.emulation import FACTORS
from orchestrator.engine.checking.error_bound import EAGER_MULTIPLE, Bound, Difference, compare, size
from orchestrator.engine.checking.error_profile import ENOUGH_FOR_A_MEAN, ErrorProfile
from orchestrator.engine.checking.reruns import Reruns, Results
from orchestrator.engine.checking.values import Doubts, Slack, ValueComparison
from orchestrator.engine.checking.verdict import Incorrect
from orchestrator.engine.inputs.operands import Operands
from orchestrator.operators.draw import GENERAL_ROUNDS, Round
from orchestrator.operators.rules import Check, Rule
from orchestrator.tolerance import Tolerance

_RANDOM_CHOICES = 36  # A tie among three is then missed in one row of a million.
_HALVES = (torch.float16, torch.bfloat16)
_MAGNIFIED = 8.0
_VACUOUS = 0.5  # Of an output's largest magnitude. If an error of this size is allowed, nearly anything passes.
_GROSS, _SOUND = 0.25, 0.01  # Of an output's RMS: an error that no rounding explains, if eager's is under the second.
_STRAY_STEPS = 2e-3  # The share of quantised values that may be a step off although none of eager's is.
_FLOAT4_STEP = Bound(0.51, 0.51)


def comparison_for(expected: Results, rule: Rule, pristine: Callable[[], Operands], allowed: str) -> ValueComparison:
    return (FusedComparison if rule.fused else ValueComparison)(expected, rule, pristine, allowed)


class FusedComparison(ValueComparison):
    """A kernel may err as much as eager does or a sound low-precision kernel would, and may break ties its own way.

    The worst of those errors can be large, and a multiple of it would hide a small fault. So a kernel that needs that
    allowance must also be as near on the whole, and in each row and column.
    """

    def __init__(self, expected: Results, rule: Rule, pristine: Callable[[], Operands], allowed: str) -> None:
        super().__init__(expected, rule, pristine, allowed)
        assert rule.fused
        self._spec, self._allowed = rule.fused, allowed
        self._actual: Results = {}
        self._selects = not selections.SELECTIONS.isdisjoint(self._spec.operators)
        self._honest: dict[str, ErrorProfile] = {}  # The most that eager or an emulation has erred, by output.
        self._emulated_slack: Slack = {}
        if isinstance(self._spec.tolerance, str):
            stated, asked = Tolerance.parse(self._spec.tolerance), self._tolerance
            self._tolerance = Tolerance(max(stated.multiple, asked.multiple), stated.tf32 or asked.tf32)

    def require(self, actual: Results) -> None:
        self._indices = [one for one in actual.values() if not one.is_floating_point()]
        try:
            super().require(actual)
        except Incorrect:
            if not self._has_diverged():
                raise

    def _has_diverged(self) -> bool:
        """On guessed values a recurrence can blow up. A chunked kernel then spreads NaN to earlier steps too."""
        if self._round not in self._rule.tentative or self._round is Round.IRRELEVANT:
            return False
        floats = [one for one in self._expected.values() if one.is_floating_point()]
        return any(2 * int(one.isnan().sum()) > one.numel() for one in floats)

    def _doubts(self, actual: Results) -> Doubts:
        doubts = super()._doubts(actual)
        quantised = {label: step for label in doubts if (step := self._step(label))}
        wide = self._reruns.wide(torch.float64) if quantised else {}
        for label, step in quantised.items():
            eager = self._expected[label]
            if _is_a_step_apart(actual[label].float(), eager.float(), wide.get(label, eager).float(), step):
                del doubts[label]
        for label in filter(self._shows_drift, self._differing):  # Each element may be within its bound all the same.
            doubts.setdefault(label, compare(actual[label], self._expected[label], self._check))
        return doubts

    def _shows_drift(self, label: str) -> bool:
        """Where all terms have one sign, rounded factors average out, and a rounded accumulator does not."""
        has_products = any(name in FACTORS or "attention" in name for name in self._spec.operators)
        return has_products and self._expected[label].dtype in _HALVES and self._round is Round.SHIFTED

    def _step(self, label: str) -> Bound | None:
        """The distance between neighbouring values, if this output is quantised."""
        dtype = self._spec.narrow_outputs.get(label, self._expected[label].dtype)
        if dtype is torch.float4_e2m1fn_x2:
            return _FLOAT4_STEP
        if label in self._spec.narrow_outputs:
            return Bound(1.01 * torch.finfo(dtype).eps, torch.finfo(dtype).tiny)
        rounds = not low_precision.ROUNDING.isdisjoint(self._spec.operators)
        return Bound(0.0, 1.01) if dtype in (torch.int8, torch.uint8) and rounds else None

    def _may_differ(self, label: str) -> bool:
        return label not in self._spec.narrow_outputs and (self._selects or super()._may_differ(label))

    def _unexplained(self, actual: Results, doubts: Doubts) -> Doubts:
        if not piecewise.is_large(self._expected, self._pristine):
            return self._unexplained_whole(actual, doubts)
        if pieces := piecewise.pieces(self._expected, self._pristine):
            for rows, inputs in pieces:
                self._require_rows(actual, rows, inputs)
            return {}
        with contextlib.suppress(torch.OutOfMemoryError):
            return self._unexplained_whole(actual, doubts)
        self._truth, self._honest = dict(self._expected), {}
        self._reruns = Reruns(self._expected, partial(piecewise.never_widened, self._pristine))
        return self._unexplained_whole(actual, doubts)

    def _require_rows(self, actual: Results, rows: slice, inputs: Callable[[], Operands]) -> None:
        piece = FusedComparison(piecewise.rows_of(self._expected, rows), self._rule, inputs, self._allowed)
        try:
            piece.require(piecewise.rows_of(actual, rows))
        except Incorrect as error:
            where = f"in rows {rows.start:,} to {rows.stop - 1:,} of the batch, with indices from the first of them"
            raise Incorrect(f"{where}: {error}", error.failure.wrong_outputs) from None
        self.tolerated |= piece.tolerated
        self.vacuous |= piece.vacuous

    def _unexplained_whole(self, actual: Results, doubts: Doubts) -> Doubts:
        self._actual = actual
        self._ties = selections.Ties(self._reruns, self._indices) if self._selects else None
        if self._ties:
            self._reruns = self._reruns.within(self._ties.as_eager)
        remaining = super()._unexplained(actual, doubts)
        for label in self._slack.keys() - remaining.keys():
            slack = max(self._slack[label], self._emulated_slack.get(label, 0.0))
            if slack and slack > _VACUOUS * size(self._truth[label], actual[label].dtype)[1]:
                self.vacuous.add(label)
        return {label: doubt for label, doubt in remaining.items() if not self._is_within_stated(label, actual[label])}

    def _honest_errors(self, labels: list[str], truth: Results, dtype: torch.dtype) -> Iterator[Slack]:
        """An empty result means that the truth or the emulated errors have changed, so the doubts are judged again."""
        errors, is_widened = super()._honest_errors(labels, truth, dtype), truth is not self._expected
        if is_widened:
            self._honest = {label: ErrorProfile.of(self._expected[label], truth[label]) for label in labels}
        yield next(errors)
        if self._ties:
            self._nearest = {label: selections.NearestRows(self._actual[label], truth[label]) for label in self._slack}
            yield from self._with_choices(self._ties.usual_results(dtype))
        # A plainly wrong kernel should not be skipped for want of room for these reruns.
        if self._ties or self._round is not Round.ORDINARY or not any(map(self._is_gross, labels)):
            with contextlib.suppress(torch.OutOfMemoryError):  # Attention is emulated with all its scores in memory.
                yield from self._with_low_precision(labels, truth, dtype) if is_widened else ()
            yield from errors
        with contextlib.suppress(torch.OutOfMemoryError):
            yield from self._with_errors_of_f32(labels, truth) if is_widened and dtype is torch.float32 else ()
        if self._ties:
            yield from self._with_choices(itertools.islice(self._ties.random_results(dtype), _RANDOM_CHOICES))

    def _with_errors_of_f32(self, labels: list[str], truth: Results) -> Iterator[Slack]:
        """Where terms cancel, the result in f32 is itself mostly noise, which eager shares if it computes in f32."""
        if exact := self._reruns.wide(torch.float64):
            for label in labels:
                self._honest[label] = self._honest[label].at_least(ErrorProfile.of(truth[label], exact[label]))
            yield {at: EAGER_MULTIPLE * error_bound.largest_difference(truth[at], exact[at]) for at in labels}

    def _with_choices(self, results: Iterator[Results]) -> Iterator[Slack]:
        for result in filter(None, results):
            self._truth |= {label: rows.add(result[label]) for label, rows in self._nearest.items()}
            yield {}

    def _with_low_precision(self, labels: list[str], truth: Results, dtype: torch.dtype) -> Iterator[Slack]:
        tensors = [*(tensor for _, tensor in self._pristine().bind().leaves(Tensor)), *self._expected.values()]
        half = next((tensor.dtype for tensor in tensors if tensor.dtype in _HALVES), None)
        forward = list(self._expected.values())[: min(self._rule.output_names, default=0)]
        emulation = low_precision.LowPrecision(half, {output.numel() for output in forward if output.dtype is half})
        for scale in low_precision.SCALES:
            result = self._reruns.within(partial(emulation.run, scale, 1.0)).wide(dtype)
            if not (result and emulation.has_effect):
                return
            for label in labels:
                rounded = result[label].to(self._expected[label].dtype)
                slack = EAGER_MULTIPLE * error_bound.own_error(rounded, truth[label])
                self._emulated_slack[label] = max(slack, self._emulated_slack.get(label, 0.0))
                self._honest[label] = self._honest[label].at_least(ErrorProfile.of(rounded, truth[label]))
            yield {}
        if emulation.scales_a_product and self._round in GENERAL_ROUNDS:
            # On huge logits one rounding can pick another key. Magnified ones show whether any is that near.
            for scale, gain in itertools.product(low_precision.SCALES[:3], (_MAGNIFIED, -_MAGNIFIED)):
                if result := self._reruns.within(partial(emulation.run, scale, gain)).wide(dtype):
                    yield {label: error_bound.largest_difference(result[label], truth[label]) for label in labels}

    def _is_gross(self, label: str) -> bool:
        got, truth = self._actual[label], self._truth[label]
        if label not in self._honest or got.numel() < ENOUGH_FOR_A_MEAN:
            return False
        scale, error = size(truth, got.dtype)[0], ErrorProfile.of(got, truth).whole
        return bool(error > _GROSS * scale and self._honest[label].whole < _SOUND * scale)

    def _difference(self, label: str, got: Tensor, multiple: float) -> Difference:
        found, truth, eager = super()._difference(label, got, multiple), self._truth[label], self._expected[label]
        if found.count and self._emulated_slack.get(label, 0.0) > self._slack[label]:
            found = compare(got, truth, self._check, eager, self._emulated_slack[label], multiple)
        elif got.itemsize > 2 or self._round in GENERAL_ROUNDS:
            return found  # There the inputs' own rounding decides too much for a mean to tell.
        if found.count or label not in self._honest:
            return found
        error, against = ErrorProfile.of(got, truth), (self._honest[label], ErrorProfile.of(truth), got.dtype, multiple)
        if excess := error.excess(*against):
            found = compare(got, truth, Check.SUMMED, eager, multiple=multiple)
        if not found.count and self._shows_drift(label) and (excess := error.drift(*against)):
            found = compare(got, truth, Check.SUMMED, eager, multiple=multiple / 4)
        return (
            replace(found, worst=f"{found.worst}. {excess}", worst_ratio=max(found.worst_ratio, 1.0))
            if excess
            else found
        )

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
