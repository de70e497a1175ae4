"""The reference, run again on one round's inputs: as it is, in a wider precision, on nudged inputs, or emulated."""

import contextlib
import random
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor

from orchestrator.engine.checking import error_bound, structure
from orchestrator.engine.checking.emulation import NotEmulated
from orchestrator.engine.inputs.operands import Operands
from orchestrator.operators.call import Call
from orchestrator.operators.narrow import is_inexact, is_narrow

Results = dict[str, Tensor]
Around = Callable[[Callable[[Call], Any], Call], Any]  # It is given a way to make a call, and the call.

_FORMULA_AGREEMENT = 0.25  # Of an output's largest magnitude.
_listener: ContextVar[Callable[..., None] | None] = ContextVar("listener", default=None)


@contextlib.contextmanager
def announced(listener: Callable[..., None]) -> Iterator[None]:
    """Before each rerun in the block, `listener` gets the method of `Reruns`, its arguments, and what it is within."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def observed(operands: Operands, call: Call, outputs: dict[str, Any]) -> Results:
    """The tensors whose values count: the outputs, and the inputs that the operator writes."""
    prepared = operands.prepared
    if prepared.rule.observe:
        found = prepared.rule.observe(call, list(outputs.values()))
    else:
        found = {label: torch.as_tensor(value) for label, value in outputs.items()}
    returned = {value.data_ptr() for value in outputs.values() if isinstance(value, Tensor) and not value.is_sparse}
    if not prepared.rule.aliasing_matters:  # The two sides need not return the same memory.
        returned = set()
    for at, (name, tensor) in enumerate(call.leaves(Tensor)):
        if name in prepared.written and name not in prepared.rule.scratch and tensor.data_ptr() not in returned:
            found[f"input '{name}' after the call" + (f" ({at})" if isinstance(call[name], list) else "")] = tensor
    return {label: error_bound.real(tensor) for label, tensor in found.items()}


class Reruns:
    """Each method returns results with the labels and shapes of `expected`, or none where the reference refuses."""

    def __init__(self, expected: Results, pristine: Callable[[], Operands], arounds: tuple[Around, ...] = ()) -> None:
        self._expected, self._pristine, self._arounds = expected, pristine, arounds

    def within(self, around: Around) -> "Reruns":
        """Reruns whose every call also goes through `around`."""
        return Reruns(self._expected, self._pristine, (*self._arounds, around))

    def again(self) -> Results:
        return self.emulated(_eager)

    def emulated(self, emulation: Callable[[Call], Any]) -> Results:
        operands = self._pristine()
        self._announce(Reruns.emulated, emulation)
        return self._run(operands, operands.bind(), emulation)

    def wide(self, dtype: torch.dtype, nudge: float = 0.0, seed: int = 0, shift: float = 0.0) -> Results:
        """Reruns in a wider precision, with each input moved at random by about `nudge` times its size.

        With a `shift`, it starts from the inputs of `last_bit_changed(seed, shift)`.
        """
        operands = self._pristine()
        rule = operands.prepared.rule
        if not rule.widens or any(t.dtype is torch.float64 for t in self._expected.values()):
            return {}
        self._announce(Reruns.wide, dtype, nudge, seed, shift)

        def wider(narrow: torch.dtype) -> torch.dtype:
            if narrow.is_complex:
                return dtype.to_complex()
            return dtype if narrow.is_floating_point and not is_narrow(narrow) else narrow

        seeds = random.Random(seed)
        call = (_with_last_bit_changed(operands, seed, shift) if shift else operands.bind()).map(torch.dtype, wider)
        call = call.map(Tensor, lambda tensor: _nudged(tensor, wider(tensor.dtype), nudge, seeds))
        if "half_to_float" in call:
            call["half_to_float"] = False
        run_wide = partial(call.operator.run_wide, dtype=dtype)
        found = {} if rule.misreads_wide else self._run(operands, call, run_wide)
        if found or not rule.formula:
            return found
        found = self._run(operands, call, rule.formula)
        return found if nudge or self._is_near_eager(found) else {}

    def last_bit_changed(self, seed: int, shift: float = 0.0) -> Results:
        """Reruns in the inputs' own precision, with each moved at random by about one rounding, or by `shift`."""
        operands = self._pristine()
        self._announce(Reruns.last_bit_changed, seed, shift)
        return self._run(operands, _with_last_bit_changed(operands, seed, shift), _eager)

    def _announce(self, method: Callable[..., Results], *arguments: Any) -> None:
        if listener := _listener.get():
            listener(method, arguments, self._arounds)

    def _is_near_eager(self, found: Results) -> bool:
        """Whether a formula agrees with eager. Otherwise the gap would count as eager's error, and excuse any."""
        return all(
            error_bound.largest_difference(self._expected[label], value)
            <= _FORMULA_AGREEMENT * error_bound.size(value, value.dtype)[1]
            for label, value in found.items()
        )

    def _run(self, operands: Operands, call: Call, compute: Callable[[Call], Any]) -> Results:
        for around in self._arounds:
            compute = partial(around, compute)
        try:
            outputs = structure.outputs(compute(call), structure.ignored_outputs(operands, call))
            found = observed(operands, call, outputs)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError, ValueError, AssertionError, NotEmulated):
            return {}
        fits = all(label in found and found[label].shape == wanted.shape for label, wanted in self._expected.items())
        return {label: found[label] for label in self._expected} if fits else {}


def _eager(call: Call) -> Any:
    return call.run(call.op)


def _with_last_bit_changed(operands: Operands, seed: int, shift: float) -> Call:
    seeds = random.Random(seed)

    def change(tensor: Tensor) -> Tensor:
        if not is_inexact(tensor.dtype):
            return tensor
        return _nudged(tensor, tensor.dtype, max(torch.finfo(tensor.dtype).eps, shift), seeds)

    return operands.bind().map(Tensor, change)


def _nudged(tensor: Tensor, dtype: torch.dtype, nudge: float, seeds: random.Random) -> Tensor:
    if not is_inexact(tensor.dtype):
        return tensor
    moved = tensor.to(dtype, copy=True)
    if nudge:
        generator = torch.Generator(tensor.device).manual_seed(seeds.getrandbits(48))
        noise = torch.empty_like(moved, dtype=torch.float16).normal_(generator=generator)
        moved.addcmul_(moved.clone() if moved.is_complex() else moved, noise, value=nudge)
        moved = moved.where(tensor.isfinite(), tensor)  # A nudge would turn a mask's -inf into NaN.
    return moved
