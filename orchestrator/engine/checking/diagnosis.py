"""Says when a wrong result is one of too little precision. The evidence is an emulation that errs in the same way."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from orchestrator.engine.checking import emulation, error_bound
from orchestrator.engine.checking.emulation import HalfAccumulator, HalfResults, NarrowFactors, NarrowInputs
from orchestrator.engine.checking.verdict import WrongOutput
from orchestrator.operators.call import Call

Emulation = Callable[[Call], Any]

_HALVES = {torch.float16: "f16", torch.bfloat16: "bf16"}
_BLOCKS = (32, 64, 16, 128, 8, 256, 512, 1024, 1)
_SAMPLE = 2**16  # Of an output's elements, which are compared with the emulation's.
_ENOUGH_VALUES = 8
_SAME, _SAME_FEW = 0.02, 0.002  # Of the error: how closely an emulation must give it, in many values and in few.
_MAX_ERROR = 0.25  # Of the output's size. No loss of precision explains more.
_MIN_CORRELATION, _MIN_Z = 0.5, 6.0  # Chance reaches the second once in a billion.


@dataclass(frozen=True)
class _Suspect:
    what: str
    emulation: Emulation
    setting: str | None = None  # The tolerance that allows it, if that is not a multiple.


def explain(wrong: WrongOutput, run: Callable[[Emulation], Tensor | None]) -> str | None:
    """A sentence for the reason, or None. `run` gives the same output under an emulation, if that applies."""
    if not wrong.got.is_floating_point():
        return None
    got, truth = _sample(wrong.got), _sample(wrong.truth)
    error, size = (values.nan_to_num(0.0, 0.0, 0.0).norm() for values in (got - truth, truth))
    if not (error < _MAX_ERROR * size and torch.equal(got.isfinite(), truth.isfinite())):
        return _explain_range(wrong, run)
    for suspect in _suspects(wrong.got.dtype):
        if (emulated := run(suspect.emulation)) is not None and _errs_alike(wrong, emulated, suspect.emulation):
            evidence = f"The errors match those of {suspect.what}"
            if suspect.setting:
                return f"{evidence}; if that is meant, set measure.tolerance={suspect.setting}"
            if not math.isfinite(ratio := wrong.difference.worst_ratio):
                return evidence
            # Twice what this round needs, since other values will need a little more.
            return f"{evidence}; if that is meant, try measure.tolerance={2 ** math.ceil(math.log2(2 * ratio))}x"
    return None


def _suspects(dtype: torch.dtype) -> Iterator[_Suspect]:
    if dtype is torch.float32:
        what = "TF32, to which tl.dot truncates f32 operands unless it is given input_precision='ieee'"
        yield _Suspect(what, NarrowFactors(emulation.truncated_to_tf32), "tf32")
        what = "operands rounded to TF32 (or to f16, which has the same 10 bits)"
        yield _Suspect(what, NarrowFactors(emulation.rounded_to_tf32), "tf32")
    for half, name in _HALVES.items():
        if torch.finfo(half).eps > torch.finfo(dtype).eps:
            for narrowed in (NarrowFactors, NarrowInputs):
                yield _Suspect(f"operands rounded to {name}", narrowed(emulation.through(half)))
    for half in [dtype] if dtype in _HALVES else _HALVES:
        # An accumulator's last rounding is this one, so the simpler cause is tried first.
        yield _Suspect(f"a product or sum rounded to {_HALVES[half]} before it is used", HalfResults(half))
        for lanes in (False, True):
            for block in _BLOCKS:
                yield _Suspect(f"an accumulator kept in {_HALVES[half]}", HalfAccumulator(half, block, lanes))


def _explain_range(wrong: WrongOutput, run: Callable[[Emulation], Tensor | None]) -> str | None:
    """Values that a narrower type cannot hold become infinities and zeros, in places that an emulation foretells."""
    narrow, name = (torch.float32, "f32") if wrong.got.dtype is torch.float64 else (torch.float16, "f16")
    emulated = run(NarrowInputs(emulation.through(narrow)))
    if emulated is None or _sample(emulated).nan_to_num().unique().numel() < 2:  # Many faults give all NaN, or zeros.
        return None
    if error_bound.out_of_bounds(wrong.got, emulated, emulated, wrong.difference.bound).any():
        return None
    # The emulation runs on copies, and so does not write the inputs. Nor may the kernel have.
    unchanged = run(NarrowInputs(Tensor.detach))
    if (
        unchanged is None
        or error_bound.out_of_bounds(unchanged, wrong.truth, wrong.eager, wrong.difference.bound).any()
    ):
        return None
    return f"The result is that of inputs narrowed to {name}, which cannot hold these values"


def _errs_alike(wrong: WrongOutput, emulated: Tensor, how: Emulation) -> bool:
    """The emulation must fail too, by about as much at its worst, and with the same error in the same elements."""
    if not error_bound.out_of_bounds(emulated, wrong.truth, wrong.eager, wrong.difference.bound).any():
        return False
    if wrong.difference.max_abs > error_bound.EAGER_MULTIPLE * error_bound.largest_difference(emulated, wrong.truth):
        return False
    truth = _sample(wrong.truth)
    seen, foretold = ((_sample(result) - truth).nan_to_num(0.0, 0.0, 0.0) for result in (wrong.got, emulated))
    if len(seen.unique()) < _ENOUGH_VALUES:  # Half types have so few values that one of many suspects would match.
        is_fine = wrong.got.itemsize > 2 and not isinstance(how, HalfAccumulator | HalfResults)
        return is_fine and bool((seen - foretold).norm() < _SAME_FEW * seen.norm())
    if (seen - foretold).norm() < _SAME * seen.norm():
        return True
    if foretold.abs().median() > error_bound.EAGER_MULTIPLE * seen.abs().median():  # Only a few large errors agree.
        return False
    # Truncation shrinks every element, and so would a wrong factor. Only the rest of the error tells them apart.
    along = torch.nn.functional.normalize(truth.nan_to_num(0.0, 0.0, 0.0), dim=0, eps=1e-300)
    seen, foretold = (error - along * error.dot(along) for error in (seen, foretold))
    products = seen * foretold
    correlation = products.sum() / (seen.norm() * foretold.norm())
    return bool(correlation > _MIN_CORRELATION and products.sum() / products.norm() > _MIN_Z)


def _sample(tensor: Tensor) -> Tensor:
    return tensor.flatten()[:: tensor.numel() // _SAMPLE | 1].double()
