"""Sums, moments, norms and extremes."""

import math

import torch
from torch import Tensor

from orchestrator.operators.call import Call, flatten
from orchestrator.operators.draw import Draw, Round
from orchestrator.operators.magnitudes import offset_groups
from orchestrator.operators.recipes.pointwise import signed
from orchestrator.operators.rules import NAN, RANGE, SELECTS, Check, always, define

_FEW_ROWS = 16  # With fewer, two planted values may well share one.


def _reduced_dims(call: Call) -> list[int]:
    source, dims = call["self"], call.get("dim")
    if dims is None or dims == [] or not source.dim():
        return list(range(source.dim()))
    return [range(source.dim())[dim] for dim in flatten(dims)]


def term_count(call: Call) -> int:
    return math.prod(call["self"].shape[dim] for dim in _reduced_dims(call))


def plant_infinity(draw: Draw) -> None:
    """Compensated sums and running means subtract it from itself."""
    if draw.round is Round.INFINITE and draw["self"].is_floating_point():
        draw.put("self", dict.fromkeys([0, draw.random.randrange(2**40)], draw.random.choice([math.inf, -math.inf])))


def _sum(draw: Draw) -> None:
    source, terms = draw["self"], term_count(draw.call)
    draw.signal(source, terms=terms)
    if draw.round is Round.LARGE and not source.is_floating_point() and not source.is_complex() and source.itemsize < 8:
        top = 2 if source.dtype is torch.bool else torch.iinfo(source.dtype).max
        draw.integers(source, top // 2, top)  # the sum needs the wider type that it is given
    if source.is_floating_point() and draw.round is Round.SMALL and 0 not in source.stride():
        # One term in a million is lost in the rounding, so the two likeliest to be dropped weigh as much as the rest.
        weight = draw.safe_std(source, draw.gain, terms) * math.sqrt(terms)
        draw.put(source, {0: weight, -1: 2 * weight})
    plant_infinity(draw)


def _mean(draw: Draw) -> None:
    """An offset in the large round overflows a sum kept in f16, and shows a wrong count."""
    if draw.round is Round.LARGE:
        draw.normal("self", draw.gain, mean=draw.gain)
    elif draw.round is Round.SMALL and draw.call.operator.base_name == "mean":
        draw.normal("self")
        draw.put("self", {0: math.sqrt(term_count(draw.call)), -1: 2 * math.sqrt(term_count(draw.call))})
    elif draw.round is Round.OFFSET:
        draw.normal("self")
        draw.assign("self", offset_groups(draw["self"], _reduced_dims(draw.call), draw.generator))
    elif draw.round is Round.ZERO:
        draw.integers("self", 0, 1)
    signed(draw)
    plant_infinity(draw)


def _norm_rounds(call: Call) -> list[Round]:
    """Higher powers of huge values overflow in eager too."""
    order = call.get("ord" if "ord" in call else "p")
    return [Round.ZERO, Round.INFINITE, *(RANGE if order is None or abs(order) <= 2 or math.isinf(order) else ())]


def last_row(tensor: Tensor, dim: int) -> Tensor | None:
    """A view of the last line along a dimension, if there are others."""
    if tensor.dim() < 2 or not tensor.numel() or tensor.numel() == tensor.shape[dim]:
        return None
    return tensor.movedim(dim, -1)[(-1,) * (tensor.dim() - 1)]


def extreme(draw: Draw) -> None:
    """In turn: the winner comes first; it comes last, and all are on the far side of zero; a row is infinitely far."""
    source, sign = draw["self"], 1 if "min" in draw.call.operator.base_name else -1
    alone = source.dtype.is_signed and len(draw.unfilled()) == 1
    if alone and draw.round is Round.SPECIAL and source.numel() < _FEW_ROWS * term_count(draw.call):
        # One NaN hides another in its row, so only the sign stays that loses when floats are compared by their bits.
        draw.nan_signs = [sign] if sign in draw.nan_signs else draw.nan_signs
    signed(draw)
    if alone and draw.round is Round.SMALL:
        draw.uniform(source, *sorted([2 * sign, 100 * sign]))
        draw.put(source, {-1: sign})
    elif alone and draw.round is Round.LARGE and source.is_floating_point():
        draw.put(source, {0: -8 * sign * draw.gain})
    elif draw.round is Round.SPECIAL and source.is_floating_point():
        dims = flatten(draw.call.get("dim"))
        if dims and dims[0] is not None and (row := last_row(source, dims[0])) is not None:
            row.fill_(sign * math.inf)


def _rare(draw: Draw) -> None:
    """`any` of random values is always true, so each round has its own few deciding elements, or all."""
    usual = int(draw.call.operator.base_name == "all")
    anywhere = [[draw.random.randrange(2**40)] for _ in range(4)]
    deciding = [[], [-1], [0], [0, -1], list(range(256)), None, *anywhere]
    positions = deciding[draw.number % len(deciding)]
    value = 1 - usual if positions is None else usual
    draw.integers("self", value, value + 1)
    draw.put("self", dict.fromkeys(positions or [], 1 - usual))
    if draw.round is Round.TINY:  # True, and yet zero in a narrower type.
        draw.uniform("self", draw.reach, 2 * draw.reach)


def picked(source: Tensor, dim: int, indices: Tensor) -> dict[str, Tensor]:
    """What matters about indices when values may tie: that they are in range, and what they point at."""
    inside = indices.clamp(0, max(source.shape[dim] - 1, 0))
    return {"whether each index is in range": inside == indices, "the values indexed": source.gather(dim, inside)}


def arg_extreme(call: Call, outputs: list[Tensor]) -> dict[str, Tensor]:
    source, dim = torch.atleast_1d(call["self"]), call["dim"]
    if dim is None:
        source, dim = source.flatten(), 0
    shape = list(source.shape)
    shape[dim] = 1
    values = {"output 0": outputs[0]} if len(outputs) == 2 else {}
    return values | picked(source, dim, outputs[-1].reshape(shape))


def _tied_extreme(draw: Draw) -> None:
    if draw.round is Round.TIED:
        draw.integers("self", -1, 2)
    extreme(draw)


def _first_extreme(call: Call, outputs: list[Tensor]) -> dict[str, Tensor]:
    """PyTorch documents that the first of equal extremes wins. It does not say which of several NaNs does."""
    found = arg_extreme(call, outputs)
    values = found["the values indexed"]
    indices = outputs[-1].reshape(values.shape).masked_fill(values.isnan(), 0)
    return found | {"the index (the first, among equal values)": indices}


_ADDING = always(*RANGE, Round.INFINITE)
define("sum", Check.SUMMED, _sum, large=64, specials=NAN, rounds=_ADDING)
define("cumsum", Check.SUMMED, _sum, specials=NAN, rounds=_ADDING)
define("mean", Check.SUMMED, _mean, large=64, specials=NAN, rounds=_ADDING)
define(
    "std var var_mean std_mean",
    Check.SUMMED,
    _mean,
    large=100,
    specials=NAN,
    rounds=always(*RANGE, Round.OFFSET, Round.ZERO),
)
define("norm linalg_vector_norm", Check.SUMMED, _mean, large=100, specials=NAN, rounds=_norm_rounds)
define("max min amax amin", Check.EXACT, extreme, **SELECTS)
define("max.dim min.dim", Check.TIES, extreme, observe=arg_extreme, **SELECTS)
define("argmax argmin", Check.TIES, _tied_extreme, observe=_first_extreme, rounds=always(*RANGE, Round.TIED), **SELECTS)
define("any all", Check.EXACT, _rare, more_rounds=True, rounds=always(Round.TINY))
