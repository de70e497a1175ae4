"""Pointwise operators and activations. Their inputs sit on, and on both sides of, every branch."""

import itertools
import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from orchestrator.notation import TensorSpec
from orchestrator.operators.call import Call
from orchestrator.operators.draw import TINY_TENSOR, Draw, Round, Target
from orchestrator.operators.recipes.jumps import exact_multiples
from orchestrator.operators.rules import NAN, NON_FINITE, RANGE, Check, Recipe, always, define, extend
from orchestrator.platform.torch_compat import OpOverloadPacket

_F16_STEP = 2.0**-10
_TAIL = 15.0  # Adding exp(-15) to 1 in f32 leaves two of its bits.


def _around(bounds: list[float]) -> list[float]:
    near = [bound * factor for bound in bounds for factor in (1, 1 - _F16_STEP, 1 + _F16_STEP)]
    return list(dict.fromkeys([*near, *(bound + step for bound in bounds for step in (-1, 1))]))


def signed(draw: Draw) -> None:
    for tensor in draw.unfilled():
        draw.signal(tensor)


def plant_nan(draw: Draw, target: Target) -> None:
    """For an operator with no special round. Its small round has the least to lose, and another would cost more."""
    if draw.round is Round.SMALL:
        draw.plant(target, NAN)


def branching(*fixed: float) -> Recipe:
    """Plants values around zero, the given bounds and the call's own scalars."""

    def fill(draw: Draw) -> None:
        scalars = [value for kind in (int, float) for _, value in draw.call.leaves(kind) if math.isfinite(value)]
        values = _around([0, *fixed, *scalars])
        for tensor in draw.unfilled():
            draw.signal(tensor)
            if draw.round not in (Round.SPECIAL, *RANGE):
                draw.plant(tensor, values)

    return fill


def _pair_specials(draw: Draw) -> None:
    """Values that are planted at random seldom meet, so two tensors of one shape begin with every pair of them."""
    pairs = list(itertools.product([*NON_FINITE, 0.0], repeat=2))
    tensors = [tensor for _, tensor in draw.call.leaves(Tensor) if tensor.is_floating_point()]
    fits = len(tensors) == 2 and tensors[0].shape == tensors[1].shape and tensors[0].numel() >= 4 * len(pairs)
    if draw.round is Round.SPECIAL and fits:
        for tensor, values in zip(tensors, zip(*pairs, strict=True), strict=True):
            draw.put(tensor, dict(enumerate(values)))


def _paired(draw: Draw) -> None:
    signed(draw)
    _pair_specials(draw)


def _tied(draw: Draw) -> None:
    """Two tensors of random floats are never equal, so one round draws from five values."""
    if draw.round is Round.SMALL and len(draw.unfilled()) > 1:
        for tensor in draw.unfilled():
            draw.integers(tensor, -2, 3)
    branching()(draw)
    _pair_specials(draw)
    if draw.round is Round.LARGE and isinstance(other := draw.call.get("other"), int) and draw["self"].itemsize == 8:
        draw.plant("self", [other + 2**32, other - 2**32])  # equal to it in their low 32 bits


def _reach(draw: Draw, tensor: Tensor) -> float:
    """A power's error grows with the logarithm of its result, so its base goes only half as far."""
    reach = draw.reach if tensor.is_floating_point() else 1.0
    return math.sqrt(reach) if "exponent" in draw.call else reach


def _positive(draw: Draw) -> None:
    for tensor in draw.unfilled():
        draw.uniform(tensor, 0.25 * draw.gain * _reach(draw, tensor), 4 * draw.gain * _reach(draw, tensor))
        if draw.round is Round.SPECIAL:
            draw.plant(tensor, [0.0, -1.0, math.inf, math.nan])


def _away_from_zero(draw: Draw, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        return
    if tensor.is_floating_point() or tensor.is_complex():
        draw.uniform(tensor, -1.5, 1.5)
        if tensor.is_floating_point():
            draw.assign(tensor, (tensor + torch.where(tensor < 0, -0.5, 0.5).to(tensor.dtype)) * draw.reach)
    else:
        draw.integers(tensor, 1, 9)


def _reciprocal(draw: Draw) -> None:
    _away_from_zero(draw, draw["self"])
    if draw.round is Round.SPECIAL:
        draw.plant("self", [0.0, *NON_FINITE])


def _divide(draw: Draw) -> None:
    numerator, divisor = draw["self"], draw["other"]
    if draw.round is Round.JUMPS:
        exact_multiples(draw)
        return
    _away_from_zero(draw, divisor)
    if isinstance(divisor, Tensor) and divisor.is_floating_point() and draw.call.operator.base_name.startswith("div"):
        if draw.round is Round.SMALL:
            draw.assign(divisor, divisor * draw.gain)
        elif draw.round is Round.SPECIAL:
            draw.plant(divisor, [0.0, *NON_FINITE])
    if not isinstance(numerator, Tensor):
        return
    size = abs(divisor) if isinstance(divisor, int | float) and math.isfinite(divisor) else 1
    if numerator.is_floating_point() or numerator.is_complex():
        # A large divisor would flush an ordinary quotient to zero, and a small one would overflow it.
        std = min(size or 1, 8000 / draw.gain)
        if draw.call.operator.base_name.startswith("div") and not draw.call.get("rounding_mode") and _is_float(divisor):
            std *= draw.reach  # So that the quotient is out of f16's range too.
        draw.signal(numerator, std)
    elif draw.round is not Round.LARGE:
        draw.integers(numerator, -int(4 * size + 8), int(4 * size + 8))
    signed(draw)


def _modulo(draw: Draw) -> None:
    """A remainder is exact however large the quotient, which x - trunc(x / y) * y is not."""
    _divide(draw)
    numerator, divisor = draw["self"], draw["other"]
    if draw.round is Round.LARGE and _is_float(numerator) and _holds(numerator.dtype, divisor):
        size = 1 if isinstance(divisor, Tensor) else abs(divisor)
        quotients = [sign * draw.random.uniform(1, 2) * 2.0**bits for bits in (12, 26, 30, 58) for sign in (1, -1)]
        draw.plant(numerator, [size * quotient for quotient in quotients])


def _holds(dtype: torch.dtype, value: Tensor | float) -> bool:
    """Whether the value needs no rounding. Kernels may round a divisor or not, and a large quotient magnifies that."""
    if isinstance(value, Tensor):
        return value.dtype is dtype
    return math.isfinite(value) and torch.tensor(value, dtype=torch.float64).to(dtype).item() == value


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _same_scale(call: Call) -> tuple[Round, ...]:
    """A quotient too large to hold its fraction cannot be rounded, so the divisor has to grow with the numerator."""
    both = all(isinstance(call[name], TensorSpec) and "f" in call[name].dtype for name in ("self", "other"))
    return RANGE if both else ()


def _quotient_rounds(call: Call) -> tuple[Round, ...]:
    numerator, divisor = call["self"], call["other"]
    if not (isinstance(numerator, TensorSpec) and "f" in numerator.dtype):
        return ()
    if isinstance(divisor, TensorSpec):
        exact = divisor.dtype == numerator.dtype
    else:  # On a GPU, eager itself truncates a product with a scalar's reciprocal.
        short = not isinstance(divisor, complex) and 0 < abs(divisor) <= 256 and _holds(torch.bfloat16, divisor)
        exact = short and call.get("rounding_mode") != "trunc"
    return (*_same_scale(call), *([Round.JUMPS] if exact else []))


def _multiply(draw: Draw) -> None:
    """Attention masks are multiplied by -65504, which any ordinary value would overflow."""
    factor = draw["other"]
    if isinstance(factor, int | float) and 100 < abs(factor) < math.inf and draw["self"].is_floating_point():
        draw.uniform("self", -1, 1)
        draw.plant("self", [0.0, 1.0])
    signed(draw)


def _add(draw: Draw) -> None:
    """One round matches the tensor to a tiny scalar, like an epsilon, that would otherwise vanish in the sum."""
    other = draw["other"]
    if draw.round is Round.SMALL and isinstance(other, float) and 0 < abs(other) < draw.gain:
        draw.signal("self", std=abs(other) / draw.gain)
    signed(draw)


def _power(draw: Draw) -> None:
    exponent = draw["exponent"]
    if not isinstance(draw["self"], Tensor):
        draw.uniform(exponent, 0, 1)
    elif isinstance(exponent, Tensor):
        draw.uniform(exponent, -2 if exponent.is_floating_point() else 0, 2)
        draw.uniform("self", 0.25, 4)
    elif isinstance(exponent, complex) or exponent < 0 or exponent % 1:
        _positive(draw)
    elif draw.round in RANGE:
        draw.normal("self", _reach(draw, draw["self"]))
    signed(draw)


def _low_power(call: Call) -> tuple[Round, ...]:
    exponent = call["exponent"]
    return RANGE if isinstance(exponent, int | float) and abs(exponent) <= 4 else ()


def _rounding(draw: Draw) -> None:
    draw.signal("self", std=4)
    draw.plant("self", [-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, -1.0, 0.0])


def _selecting(draw: Draw) -> None:
    if "value" in draw.call and not draw["self"].is_floating_point():
        draw.integers(draw.call.get("value"), 0, 100)  # a float value still has to fit an integer destination
    signed(draw)
    if draw.round is Round.IRRELEVANT and "condition" in draw.call:
        for name, unused in (("self", draw["condition"] == 0), ("other", draw["condition"] != 0)):
            _spoil_broadcast(draw, draw[name], unused)
    elif draw.round is Round.IRRELEVANT:
        _spoil_broadcast(draw, draw["self"], draw["mask"] != 0)


def _spoil_broadcast(draw: Draw, tensor: object, unused: Tensor) -> None:
    """An element that is broadcast gets NaN if any of its places is unused. At the others, NaN is the right answer."""
    if isinstance(tensor, Tensor):
        unused = torch.broadcast_tensors(unused, tensor)[0]  # `broadcast_shapes` takes a second to import SymPy.
        draw.spoil(tensor, unused.int().sum_to_size(tensor.shape) > 0)


def _gated(draw: Draw) -> None:
    """Where the gate is shut, the gradient is not multiplied by 0 but replaced with it."""
    branching()(draw)
    if draw.round is Round.IRRELEVANT:
        source, low = draw["self"], draw["threshold" if "threshold" in draw.call else "min_val"]
        shut = (source < low) | (source > draw["max_val"]) if "max_val" in draw.call else source < low
        _spoil_broadcast(draw, draw["grad_output"], shut)


def _exponential(fill: Recipe, tail_types: Collection[torch.dtype] = ()) -> Recipe:
    """Makes sure that even a small tensor has values on both sides past 88, where exp overflows f32.

    In `tail_types`, the special round lies wholly where the result decays, so that the bound shrinks with it.
    """

    def with_logits(draw: Draw) -> None:
        name, source, beta = draw.call.operator.base_name, draw["self"], draw.call.get("beta")
        slope = -1 if name.startswith("log_sigmoid") else 1 if beta is None else beta
        has_tail = source.dtype in tail_types and source.numel() >= TINY_TENSOR and slope != 0
        if draw.round is Round.SPECIAL and has_tail:
            draw.normal(source, 1 / abs(slope), mean=-_TAIL / slope)
            draw.plant(source, NAN)
        if draw.round is Round.HUGE and "grad_output" in draw.call:
            # Only the gradient is huge, since sound formulas for the slope cancel once 1 - x rounds to -x.
            draw.normal("self", 4)
            draw.plant("self", [1e3, -1e3, 1e5, -1e5])
        fill(draw)
        if draw.round is Round.LARGE:
            far = [300.0, -300.0] if "grad_output" in draw.call else []  # Their squares overflow f16.
            # A sigmoid of 1 would set the scale of its tail, so its infinities are here instead.
            infinities = [math.inf, -math.inf] if has_tail and name.startswith("sigmoid") else []
            draw.plant("self", [90.0, -90.0, *far, *infinities])

    return with_logits


def _periodic(draw: Draw) -> None:
    if draw.round is Round.HUGE:
        draw.normal("self", 2.0**16)  # Past f16, as the angles of a long context's rotary embedding are.
    signed(draw)


def truth_values(draw: Draw, tensor: Tensor) -> None:
    """A third are zero. In the tiny round, the rest would be zero in a narrower type."""
    draw.integers(tensor, -1, 2)
    if draw.round is Round.TINY and tensor.is_floating_point():
        draw.assign(tensor, tensor * draw.reach)


def _logical(draw: Draw) -> None:
    for tensor in draw.unfilled():
        truth_values(draw, tensor)


def _finding(draw: Draw) -> None:
    draw.signal("self")
    draw.plant("self", [*NON_FINITE, 65504.0, 0.0])


def _reading_signs(draw: Draw) -> None:
    draw.nan_signs = [1]  # A GPU's conversions between float types need not keep the sign of a NaN.
    branching()(draw)


def _after(forward: OpOverloadPacket) -> Recipe:
    """The backward operator takes the forward one's output."""

    def fill(draw: Draw) -> None:
        draw.normal("output", std=2)
        draw.assign("output", forward(draw["output"]))
        signed(draw)

    return fill


def _elu_backward(draw: Draw) -> None:
    branching()(draw)
    if draw["is_result"]:
        scalars = draw["alpha"], draw["scale"], draw["input_scale"]
        draw.assign("self_or_result", torch.ops.aten.elu(draw["self_or_result"], *scalars))


_LARGE = 32.0  # reaches past 88, where exp overflows f32
_SELECTS = always(*RANGE, Round.IRRELEVANT)
_GATE: dict[str, Any] = {"large": _LARGE, "compares": True, "rounds": _SELECTS}
_COMPARISON: dict[str, Any] = {"large": 1024, "specials": NON_FINITE, "compares": True}
_ACTIVATION: dict[str, Any] = {"large": _LARGE, "f16_reach": 2.0**13}
# Near zero these are constant, or their common formulas subtract from 1 and err as much as a trip through f16 would.
_NEVER_TINY: dict[str, Any] = _ACTIVATION | {"rounds": always(Round.HUGE)}
# Tails are subnormal in f16. In bf16 a sigmoid may come from the hardware's approximate tanh, which has no tail.
_SIGMOID_TAIL = (torch.float32, torch.float64)
_SOFTPLUS_TAIL = (torch.bfloat16, *_SIGMOID_TAIL)

# Infinities are planted only where the answer is no matter of formula: gelu(-inf) is NaN as -inf * 0, but tends to 0.
define("relu abs neg sgn sign", Check.EXACT, branching(), large=_LARGE, specials=NON_FINITE)
define("clamp clamp_min clamp_max hardtanh threshold", Check.EXACT, _tied, **_COMPARISON)
define("threshold_backward", Check.EXACT, _gated, specials=NON_FINITE, **_GATE)
# PyTorch's own kernels for it disagree about NaN.
define("hardtanh_backward", Check.EXACT, _gated, specials=(math.inf, -math.inf), **_GATE)
define("eq ne lt le gt ge maximum minimum fmax fmin", Check.EXACT, _tied, **_COMPARISON)
define("where masked_fill", Check.EXACT, _selecting, large=1024, specials=NON_FINITE, rounds=_SELECTS)
define("bitwise_and bitwise_or bitwise_xor bitwise_not", Check.EXACT, signed)
define("logical_and logical_or logical_xor logical_not", Check.EXACT, _logical, rounds=always(Round.TINY))
define("isnan isinf isfinite isposinf isneginf", Check.EXACT, _finding)
define("floor ceil trunc round.default", Check.EXACT, _rounding, large=256, specials=NON_FINITE)
define("add sub rsub", Check.POINTWISE, _add, large=1024, specials=NON_FINITE)
define("mul", Check.POINTWISE, _multiply, large=_LARGE, specials=NON_FINITE)
define("div", Check.POINTWISE, _divide, large=_LARGE, specials=NON_FINITE)
define(
    "floor_divide div.Tensor_mode div.Scalar_mode div.out_mode",
    Check.POINTWISE,
    _divide,
    jumps=True,
    rounds=_quotient_rounds,
)
define("fmod remainder", Check.POINTWISE, _modulo, jumps=True, rounds=_quotient_rounds)
define("addcmul lerp", Check.SUMMED, signed, large=_LARGE, specials=NAN)
define("pow", Check.POINTWISE, _power, large=6, specials=NAN, rounds=_low_power)
define("reciprocal", Check.POINTWISE, _reciprocal, specials=NON_FINITE)
define("sqrt rsqrt log log2 log10 log1p", Check.POINTWISE, _positive, large=1024, specials=NON_FINITE)
define("exp exp2 expm1", Check.POINTWISE, signed, large=_LARGE, specials=NON_FINITE)
define("erf tanh", Check.POINTWISE, _exponential(signed), specials=NON_FINITE, **_NEVER_TINY)
define("sigmoid", Check.POINTWISE, _exponential(signed, _SIGMOID_TAIL), specials=NON_FINITE, **_NEVER_TINY)
define("sin cos", Check.POINTWISE, _periodic, large=_LARGE, specials=NAN, rounds=always(Round.HUGE))
define("gelu", Check.POINTWISE, _exponential(signed), specials=NAN, **_ACTIVATION)  # Eager's own tail cancels.
define("silu", Check.POINTWISE, _exponential(signed, _SIGMOID_TAIL), specials=NAN, **_ACTIVATION)
define("mish", Check.POINTWISE, _exponential(signed, _SOFTPLUS_TAIL), specials=NAN, **_ACTIVATION)
define("gelu_backward", Check.POINTWISE, _exponential(signed), large=_LARGE, specials=NAN)
define("silu_backward", Check.POINTWISE, _exponential(signed, _SIGMOID_TAIL), large=_LARGE, specials=NAN)
define("elu", Check.POINTWISE, _exponential(branching()), specials=NAN, **_NEVER_TINY)
define("softplus", Check.POINTWISE, _exponential(branching(), _SOFTPLUS_TAIL), specials=NAN, **_NEVER_TINY)
define("leaky_relu leaky_relu_backward", Check.POINTWISE, branching(), large=_LARGE, specials=NAN)
define("elu_backward", Check.POINTWISE, _elu_backward, large=_LARGE)
define("hardswish hardsigmoid", Check.POINTWISE, branching(-3, 3), specials=NAN, **_ACTIVATION)
define("hardswish_backward hardsigmoid_backward", Check.POINTWISE, branching(-3, 3), large=_LARGE)
define("sigmoid_backward", Check.POINTWISE, _after(torch.ops.aten.sigmoid), large=_LARGE, specials=NAN)
define("tanh_backward", Check.POINTWISE, _after(torch.ops.aten.tanh), large=_LARGE, specials=NAN)
extend("nan_to_num relu6", Check.POINTWISE, branching(), specials=NON_FINITE)
extend("copysign signbit", Check.POINTWISE, _reading_signs, specials=NON_FINITE)
extend("atan asinh sinh cosh erfc square hypot", Check.POINTWISE, signed, specials=NON_FINITE)
extend("logaddexp logaddexp2 atan2 xlogy", Check.POINTWISE, _paired, large=_LARGE, specials=NON_FINITE)
extend("celu selu", Check.POINTWISE, _exponential(branching()), large=_LARGE, specials=NAN)
extend("glu", Check.SUMMED, _exponential(signed), large=_LARGE, specials=NAN)
extend(
    "log_sigmoid log_sigmoid_forward", Check.SUMMED, _exponential(signed, _SOFTPLUS_TAIL), large=_LARGE, specials=NAN
)
extend("prelu _prelu_kernel", Check.SUMMED, signed, specials=NAN)
