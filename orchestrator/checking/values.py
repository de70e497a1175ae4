"""Judges a result's values, paying for a wider reference only when a cheap comparison leaves doubt."""

import random
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from orchestrator.checking import structure, tolerance
from orchestrator.checking.tolerance import Difference
from orchestrator.checking.verdict import Incorrect, WrongOutput
from orchestrator.inputs.operands import Operands
from orchestrator.operators.call import Call
from orchestrator.operators.rules import Check, Rule

_EAGER_REPEATS = 4  # atomics make eager's error a random draw, and one draw can be luckily small
_MAX_NAMED = 4  # Of the wrong outputs, in a reason.
_NUDGES = 3
_NUDGE = 2.0**-8
_BOUNDS = {Check.SPARSE: Check.SUMMED, Check.TIES: Check.EXACT}


def observed(operands: Operands, call: Call, outputs: dict[str, Any]) -> dict[str, Tensor]:
    """The tensors whose values count: the outputs, and the inputs that the operator writes."""
    prepared = operands.prepared
    if prepared.rule.observe:
        found = prepared.rule.observe(call, list(outputs.values()))
    else:
        found = {label: torch.as_tensor(value) for label, value in outputs.items()}
    returned = {value.data_ptr() for value in outputs.values() if isinstance(value, Tensor) and not value.is_sparse}
    for at, (name, tensor) in enumerate(call.leaves(Tensor)):
        if name in prepared.written and name not in prepared.rule.scratch and tensor.data_ptr() not in returned:
            found[f"input '{name}' after the call" + (f" ({at})" if isinstance(call[name], list) else "")] = tensor
    return {label: tolerance.real(tensor) for label, tensor in found.items()}


class ValueComparison:
    """For one round. `pristine` gives operands as they were before the call, for the reference to run on again."""

    def __init__(self, expected: dict[str, Tensor], rule: Rule, pristine: Callable[[], Operands]) -> None:
        self._expected, self._check, self._pristine = expected, _BOUNDS.get(rule.check, rule.check), pristine
        self._rule, self._truth = rule, dict(expected)
        self.max_abs = self.max_rel = 0.0

    def require(self, actual: dict[str, Tensor]) -> None:
        doubts: dict[str, Difference] = {}
        for label, wanted in self._expected.items():
            if not tolerance.identical(actual[label], wanted):
                difference = tolerance.compare(actual[label], wanted, self._check)
                self.max_abs = max(self.max_abs, difference.max_abs)
                self.max_rel = max(self.max_rel, difference.max_rel)
                if difference.count:
                    doubts[label] = difference
        inexact = {label: doubt for label, doubt in doubts.items() if actual[label].is_floating_point()}
        if doubts and self._check is Check.EXACT and self._rule.compares:
            doubts = self._settle_exactly(actual, doubts)
        elif inexact and self._check is not Check.EXACT:
            settled = {label: doubts[label] for label in doubts if label not in inexact} | self._settle(actual, inexact)
            doubts = {label: settled[label] for label in doubts if label in settled}
        if doubts:
            wrong = tuple(
                WrongOutput(label, actual[label], self._expected[label], self._truth[label], difference)
                for label, difference in doubts.items()
            )
            more = [f"And {len(wrong) - _MAX_NAMED} more outputs"] if len(wrong) > _MAX_NAMED else []
            raise Incorrect(". ".join([*map(str, wrong[:_MAX_NAMED]), *more]), wrong)

    def _settle_exactly(self, actual: dict[str, Tensor], doubts: dict[str, Difference]) -> dict[str, Difference]:
        """Eager rounds a scalar to the tensor's type before it compares them. Not rounding it is no worse."""
        call = self._pristine().bind()
        scalars = [*call.leaves(float), *call.leaves(int), *(pair for pair in call.leaves(Tensor) if not pair[1].dim())]
        sizes = [tensor.element_size() for _, tensor in call.leaves(Tensor) if tensor.is_floating_point()]
        wide = self._wide(torch.float32 if min(sizes) == 2 else torch.float64) if scalars and sizes else {}
        return {
            label: difference
            for label, difference in doubts.items()
            if not wide or tolerance.compare(actual[label], wide[label].to(actual[label].dtype), Check.EXACT).count
        }

    def _settle(self, actual: dict[str, Tensor], doubts: dict[str, Difference]) -> dict[str, Difference]:
        halves = all(actual[label].element_size() == 2 for label in doubts)
        dtype = torch.float32 if halves and not self._rule.jumps else torch.float64
        truth = self._wide(dtype) or self._expected
        self._truth |= {label: truth[label] for label in doubts}
        slack = dict.fromkeys(doubts, 0.0)
        for allowance in self._allowances(list(doubts), truth, dtype):
            for label in list(doubts):
                slack[label] = max(slack[label], allowance[label])
                eager = self._expected[label]
                doubts[label] = tolerance.compare(actual[label], truth[label], self._check, eager, slack[label])
            doubts = {label: difference for label, difference in doubts.items() if difference.count}
            if not doubts:
                break
        return doubts

    def _allowances(
        self, labels: list[str], truth: dict[str, Tensor], dtype: torch.dtype
    ) -> Iterator[dict[str, float]]:
        """Absolute errors that an honest kernel can show, the cheapest to find first."""

        def own_error(eager: dict[str, Tensor]) -> dict[str, float]:
            return {
                label: tolerance.EAGER_MULTIPLE * tolerance.own_error(eager[label], truth[label]) for label in labels
            }

        yield own_error(self._expected)
        if self._check is not Check.SUMMED:
            return
        repeats = [own_error(self._run(*self._bound())) for _ in range(_EAGER_REPEATS)]
        yield {label: max(repeat[label] for repeat in repeats) for label in labels}
        # Terms can cancel to nearly nothing, and then the output says little about the noise of summing them.
        # How far it moves when the inputs are nudged does.
        terms = dict.fromkeys(labels, 0.0)
        for seed in range(_NUDGES if truth is not self._expected else 0):
            for label, nudged in self._wide(dtype, seed).items():
                if label in terms:
                    terms[label] = max(terms[label], tolerance.size(nudged.sub_(truth[label]), dtype)[0] / _NUDGE)
        yield {label: tolerance.ACCUMULATOR_NOISE * terms[label] for label in labels}

    def _bound(self) -> tuple[Operands, Call]:
        operands = self._pristine()
        return operands, operands.bind()

    def _run(self, operands: Operands, call: Call) -> dict[str, Tensor]:
        outputs = structure.outputs(call.run(call.op), structure.ignored_outputs(operands, call))
        return observed(operands, call, outputs)

    def _wide(self, dtype: torch.dtype, nudge_seed: int | None = None) -> dict[str, Tensor]:
        """The reference in a wider precision, or nothing where it has none."""
        operands, call = self._bound()
        if not self._rule.widens or any(t.dtype is torch.float64 for t in self._expected.values()):
            return {}

        seeds = random.Random(nudge_seed)

        def wider(narrow: torch.dtype) -> torch.dtype:
            if narrow.is_complex:
                return dtype.to_complex()
            return dtype if narrow.is_floating_point else narrow

        def widen(tensor: Tensor) -> Tensor:
            if not (tensor.is_floating_point() or tensor.is_complex()):
                return tensor
            wide = tensor.to(wider(tensor.dtype), copy=True)
            if nudge_seed is not None:
                generator = torch.Generator(tensor.device).manual_seed(seeds.getrandbits(48))
                noise = torch.empty_like(wide, dtype=torch.float16).normal_(0, _NUDGE, generator=generator)
                wide.addcmul_(wide.clone() if wide.is_complex() else wide, noise)
            return wide

        call = call.map(Tensor, widen).map(torch.dtype, wider)
        if "half_to_float" in call:
            call["half_to_float"] = False
        try:
            found = self._run(operands, call)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError):
            return {}
        fits = all(label in found and found[label].shape == wanted.shape for label, wanted in self._expected.items())
        return found if fits else {}
