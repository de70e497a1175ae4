"""Reported bugs in pointwise operators and activations."""

import math

import torch
import triton
import triton.language as tl

from harness.reported_bugs.bug import Bug
from harness.reported_bugs.values import as_packed_rows, call, integers, leave_stale_memory, normal

_LANES = 32


def _clamp(faulty):
    def kernel(x, min=None, max=None):
        larger, smaller = (torch.fmax, torch.fmin) if faulty else (torch.maximum, torch.minimum)
        y = x.float()
        if min is not None:
            y = larger(y, torch.full_like(y, min))
        if max is not None:
            y = smaller(y, torch.full_like(y, max))
        return y.to(x.dtype)

    return kernel


def _clamp_witness():
    x = normal(32, 65)
    x[3, 7] = math.nan
    return call(x, 0.0, 1.0)


def _expm1(faulty):
    def kernel(x):
        if faulty:
            return (x.float().exp() - 1).to(x.dtype)
        return x.double().expm1().to(x.dtype)

    return kernel


def _floor_divide(faulty):
    def kernel(x, other):
        quotient = torch.div(x, other, rounding_mode="trunc")
        if faulty:
            return quotient
        rounded_up = (quotient * other != x) & ((x < 0) != (other < 0))
        return quotient - rounded_up.to(x.dtype)

    return kernel


def _power(faulty):
    def kernel(x, exponent):
        y = x.float() ** exponent
        if faulty:
            y = (y.view(torch.int32) & -65536).view(torch.float32)
        return y.to(x.dtype)

    return kernel


def _gelu(faulty):
    def kernel(x, *, approximate="none"):
        v = x.float()
        if approximate == "none":
            return (0.5 * v * torch.erfc(-v * math.sqrt(0.5))).to(x.dtype)
        inner = math.sqrt(2 / math.pi) * (v + 0.044715 * v * v * v)
        grown = (2 * inner).exp()
        tanh = (grown - 1) / (grown + 1) if faulty else inner.tanh()
        return (0.5 * v * (1 + tanh)).to(x.dtype)

    return kernel


def _softplus(faulty):
    def kernel(x, beta=1, threshold=20):
        v = x.float()
        y = (v * beta).exp().log1p() / beta
        return (y if faulty else torch.where(v * beta > threshold, v, y)).to(x.dtype)

    return kernel


def _hardswish_backward(faulty):
    def kernel(grad_output, x):
        grad, v = grad_output.float(), x.float()
        low, high = (v < -3, v > 3) if faulty else (v <= -3, v >= 3)
        return torch.where(low, 0.0, torch.where(high, grad, grad * (v / 3 + 0.5))).to(x.dtype)

    return kernel


def _hardswish_witness():
    x = normal(32, 96, dtype=torch.bfloat16, std=2)
    x[0, 0], x[0, 1] = -3, 3
    return call(normal(32, 96, dtype=torch.bfloat16, seed=1), x)


def _hardsigmoid_backward(faulty):
    def kernel(grad_output, x):
        grad = grad_output.float()
        return torch.where(x.abs() < 3, grad / 6, grad if faulty else 0.0).to(x.dtype)

    return kernel


def _round(faulty):
    def kernel(x):
        wide = x.double()
        return ((wide.abs() + 0.5).floor().copysign(wide) if faulty else wide.round()).to(x.dtype)

    return kernel


def _pow(faulty):
    def kernel(x, exponent):
        wide = x.double()
        return ((exponent * wide.log()).exp() if faulty else wide**exponent).to(x.dtype)

    return kernel


def _fmod(faulty):
    def kernel(x, other):
        if faulty:
            return x - (x * (1 / other)).trunc() * other
        return x.double().fmod(other).to(x.dtype)

    return kernel


@triton.jit
def _add_vectors(a, b, out, count, alpha, lanes: tl.constexpr):
    at = tl.program_id(0) * lanes + tl.arange(0, lanes)
    left = tl.load(a + at, mask=at < count).to(tl.float32)
    right = tl.load(b + at, mask=at < count).to(tl.float32)
    tl.store(out + at, left + alpha * right, mask=at < count)


def _add(faulty):
    def kernel(x, other, *, alpha=1):
        out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
        vectors = x.numel() // _LANES if faulty else triton.cdiv(x.numel(), _LANES)
        _add_vectors[(vectors,)](x.contiguous(), other.contiguous(), out, x.numel(), float(alpha), _LANES)
        return out

    return kernel


def _add_witness():
    x, other = normal(9, 80, dtype=torch.float16), normal(9, 80, dtype=torch.float16, seed=1)
    leave_stale_memory(9, 40)
    return call(x, other)


@triton.jit
def _add_constant(x, out, count, constant, lanes: tl.constexpr, masks_load: tl.constexpr):
    at = tl.program_id(0) * lanes + tl.arange(0, lanes)
    loaded = tl.load(x + at, mask=at < count) if masks_load else tl.load(x + at)
    tl.store(out + at, loaded.to(tl.float32) + constant, mask=at < count)


def _add_scalar(faulty):
    def kernel(x, other, alpha=1):
        out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
        _add_constant[(triton.cdiv(x.numel(), 8),)](x.contiguous(), out, x.numel(), float(other * alpha), 8, not faulty)
        return out

    return kernel


def _silu(faulty):
    def kernel(x):
        wide = (as_packed_rows(x) if faulty else x).double()
        return (wide * wide.sigmoid()).to(x.dtype)

    return kernel


def _mish(faulty):
    def kernel(x):
        if faulty:
            return x * torch.where(x > 20, x, torch.where(x < -20, x.exp(), (x.exp() + 1).log())).tanh()
        wide = x.double()
        return (wide * wide.exp().log1p().tanh()).to(x.dtype)

    return kernel


def _elu_backward(faulty):
    def kernel(grad_output, alpha, scale, input_scale, is_result, self_or_result):
        x = self_or_result.float()
        below = input_scale * (x + alpha * scale if is_result else alpha * scale * (x * input_scale).exp())
        slope = (x > 0) * scale + (x <= 0) * below if faulty else torch.where(x <= 0, below, scale)
        return (grad_output.float() * slope).to(grad_output.dtype)

    return kernel


def _leaky_relu_backward(faulty):
    def kernel(grad_output, x, negative_slope, self_is_result):
        # The faulty kernel looks for a negative output, which a slope of zero never gives.
        leaks = torch.where(x > 0, x, x * negative_slope) < 0 if faulty else ~(x > 0)
        wide = grad_output.float()
        return torch.where(leaks, wide * negative_slope, wide).to(x.dtype)

    return kernel


def _tanh(faulty):
    def kernel(x):
        if not faulty:
            return x.double().tanh().to(x.dtype)
        grown = (2 * x.float()).exp()
        return ((grown - 1) / (grown + 1)).to(x.dtype)

    return kernel


def _log1p(faulty):
    def kernel(x):
        wide = x.double()
        shifted = 1 + wide
        out = torch.where(shifted == 1, wide, wide * (shifted.log() / (shifted - 1)))
        return (out if faulty else torch.where(wide == math.inf, wide, out)).to(x.dtype)

    return kernel


def _infinite_witness():
    x = normal(24, 50).abs()
    x[3, 7] = math.inf
    return call(x)


@triton.jit
def _replace_low(x, out, count, threshold, value, lanes: tl.constexpr, strict: tl.constexpr):
    at = tl.program_id(0) * lanes + tl.arange(0, lanes)
    loaded = tl.load(x + at, mask=at < count).to(tl.float32)
    low = loaded < threshold if strict else loaded <= threshold
    tl.store(out + at, tl.where(low, value, loaded), mask=at < count)


def _threshold(faulty):
    def kernel(x, threshold, value):
        out, count = x.new_empty(x.shape), x.numel()
        _replace_low[(triton.cdiv(count, 512),)](
            x.contiguous(), out, count, float(threshold), float(value), 512, faulty
        )
        return out

    return kernel


def _truncating_division(faulty):
    def kernel(x, other, *, rounding_mode):
        """Divide integers and round towards zero."""
        floored = x // other
        return floored if faulty else floored + ((x % other != 0) & ((x < 0) != (other < 0)))

    return kernel


def _remainder(faulty):
    def kernel(x, other):
        rest = x.fmod(other)
        return rest if faulty else torch.where((rest != 0) & ((rest < 0) != (other < 0)), rest + other, rest)

    return kernel


def _float_floor_division(faulty):
    def kernel(x, other):
        if faulty:
            return (x * other.reciprocal()).floor()
        return torch.div(x, other, rounding_mode="floor")

    return kernel


def _exact_multiple_witness():
    other = integers(1, 100, 32, 48).float()
    return call(other * integers(1, 9, 32, 48, seed=1), other)


def _clamp_min(faulty):
    # The cache starts as an earlier call with a bound of zero leaves it.
    key_format = "f" if faulty else ".17g"
    compiled_bounds = {format(0.0, key_format): 0.0}

    def kernel(x, min):
        bound = compiled_bounds.setdefault(format(min, key_format), min)
        return torch.where(x < bound, bound, x)

    return kernel


@triton.jit
def _scale_rows(x, factor, width, x_row, x_col, f_row, f_col, block: tl.constexpr, faulty: tl.constexpr):
    row, cols = tl.program_id(0), tl.arange(0, block)
    mask = cols < (block if faulty else width)
    at = x + row * x_row + cols * x_col
    tl.store(at, tl.load(at, mask=mask) * tl.load(factor + row * f_row + cols * f_col, mask=mask), mask=mask)


def _rotary_width(faulty):
    def kernel(x, factor):
        width = x.shape[1]
        _scale_rows[(len(x),)](x, factor, width, *x.stride(), *factor.stride(), triton.next_power_of_2(width), faulty)
        return x

    return kernel


def _remainder_rounded_quotient(faulty):
    def kernel(x, y):
        quotient = ((x.float() / y.float()).view(torch.int32) & -65536).view(torch.float32)
        return (x.float() - y.float() * quotient.floor()).to(x.dtype) if faulty else x % y

    return kernel


def _maximum(faulty):
    def kernel(x, y):
        if faulty:
            x, y = (t.masked_fill(t.isnan() & t.signbit(), -torch.inf) for t in (x, y))
        return torch.maximum(x, y)

    return kernel


def _clamp_order(faulty):
    def kernel(x, low, high):
        return x.minimum(high).maximum(low) if faulty else x.maximum(low).minimum(high)

    return kernel


def _sigmoid(faulty):
    def kernel(x):
        return x.exp() / (1 + x.exp()) if faulty else 1 / (1 + (-x).exp())

    return kernel


def _gelu_tanh_overflow(faulty):
    def kernel(x, *, approximate="tanh"):
        z = 0.7978845608028654 * (x + 0.044715 * x**3)
        return x / 2 * (1 + (((2 * z).exp() - 1) / ((2 * z).exp() + 1) if faulty else z.tanh()))

    return kernel


def _log_sigmoid(faulty):
    def kernel(x):
        return -(1 + (-x).exp()).log() if faulty else x.clamp_max(0) - (-x.abs()).exp().log1p()

    return kernel


def _clamp_nan(faulty):
    def kernel(x, low, high):
        return (torch.where(x.isnan(), low, x) if faulty else x).clamp(low, high)

    return kernel


def _elu_backward_output_sign(faulty):
    def kernel(grad, alpha, scale, input_scale, is_result, x):
        growth = (x * input_scale).exp()
        sign = torch.where(x > 0, x, alpha * (growth - 1)) if faulty else x
        return grad * scale * torch.where(sign > 0, 1, alpha * input_scale * growth)

    return kernel


BUGS = [
    Bug(
        "Clamp turns NaN into a bound",
        "pytorch/pytorch#120899",
        "aten.clamp.default",
        "T([32, 65], f32), 0.0, 1.0",
        _clamp(True),
        _clamp(False),
        _clamp_witness,
    ),
    Bug(
        "Expm1 subtracts one from exp and loses small inputs",
        "pytorch/pytorch#144039",
        "aten.expm1.default",
        "T([1000], f32)",
        _expm1(True),
        _expm1(False),
        lambda: call(normal(1000, std=1e-7)),
    ),
    Bug(
        "Integer floor division rounds toward zero",
        "flagos-ai/FlagGems#204",
        "aten.floor_divide.default",
        "T([16, 40], i32), T([16, 40], i32)",
        _floor_divide(True),
        _floor_divide(False),
        lambda: call(integers(-50, 50, 16, 40).int(), integers(1, 9, 16, 40, seed=1).int()),
    ),
    Bug(
        "A square is truncated to bfloat16 instead of rounded",
        "tenstorrent/tt-metal#57408",
        "aten.pow.Tensor_Scalar",
        "T([64, 64], bf16), 2",
        _power(True),
        _power(False),
        lambda: call(normal(64, 64, dtype=torch.bfloat16), 2),
    ),
    Bug(
        "GELU builds tanh from an exponential that overflows",
        "intel/llm-scaler#484",
        "aten.gelu.default",
        "((T([8, 2112], f16),), {'approximate': 'tanh'})",
        _gelu(True),
        _gelu(False),
        lambda: call(normal(8, 2112, dtype=torch.float16, std=8), approximate="tanh"),
    ),
    Bug(
        "Softplus has no linear branch and overflows",
        "tracel-ai/burn#5373",
        "aten.softplus.default",
        "T([16, 100], f32), 1, 20",
        _softplus(True),
        _softplus(False),
        lambda: call(normal(16, 100, std=50), 1, 20),
    ),
    Bug(
        "Hardswish backward takes the wrong branch at its knees",
        "tenstorrent/tt-metal#55291",
        "aten.hardswish_backward.default",
        "T([32, 96], bf16), T([32, 96], bf16)",
        _hardswish_backward(True),
        _hardswish_backward(False),
        _hardswish_witness,
    ),
    Bug(
        "Hardsigmoid backward has slope one where it saturates",
        "FluxML/NNlib.jl#706",
        "aten.hardsigmoid_backward.default",
        "T([4, 24], f32), T([4, 24], f32)",
        _hardsigmoid_backward(True),
        _hardsigmoid_backward(False),
        lambda: call(normal(4, 24), normal(4, 24, seed=1, std=4)),
    ),
    Bug(
        "Rounding sends halves away from zero",
        "pytorch/pytorch#16498",
        "aten.round.default",
        "T([40, 100], f32)",
        _round(True),
        _round(False),
        lambda: call(integers(-20, 20, 40, 100) / 2),
    ),
    Bug(
        "A power goes through the logarithm of a negative base",
        "mitsuba-renderer/enoki#15",
        "aten.pow.Tensor_Scalar",
        "T([32, 96], f32), 3.0",
        _pow(True),
        _pow(False),
        lambda: call(normal(32, 96), 3.0),
    ),
    Bug(
        "Fmod leaves its range for large quotients",
        "tenstorrent/tt-metal#51661",
        "aten.fmod.Scalar",
        "T([32, 64], f32), 3.0",
        _fmod(True),
        _fmod(False),
        lambda: call(normal(32, 64, std=3e7), 3.0),
    ),
    Bug(
        "A vector loop leaves the tail of a sum uninitialised",
        "amd/IRON#198",
        "aten.add.Tensor",
        "T([9, 80], f16), T([9, 80], f16)",
        _add(True),
        _add(False),
        _add_witness,
    ),
    Bug(
        "The last vector is loaded whole from past the end of the input",
        "google/XNNPACK#4190",
        "aten.add.Scalar",
        "T([7, 43], f32), 1.5",
        _add_scalar(True),
        _add_scalar(False),
        None,
    ),
    Bug(
        "SiLU reads one half of a split tensor as contiguous",
        "vllm-project/vllm#3324",
        "aten.silu.default",
        "T([24, 128], f16, stride=(256, 1))",
        _silu(True),
        _silu(False),
        lambda: call(normal(24, 256, dtype=torch.float16)[:, :128]),
    ),
    Bug(
        "Mish adds one before the logarithm and loses its negative tail",
        "AlexeyAB/darknet#5452",
        "aten.mish.default",
        "T([16, 256], f32)",
        _mish(True),
        _mish(False),
        lambda: call(normal(16, 256, mean=-15.0)),
    ),
    Bug(
        "ELU backward multiplies an overflowed exponential by a zero mask",
        "huggingface/candle#2328",
        "aten.elu_backward.default",
        "T([16, 128], f32), 1.0, 1, 1, False, T([16, 128], f32)",
        _elu_backward(True),
        _elu_backward(False),
        lambda: call(normal(16, 128), 1.0, 1, 1, False, normal(16, 128, seed=1, std=60.0)),
    ),
    Bug(
        "Leaky ReLU backward passes every gradient when the slope is zero",
        "chainer/chainer#5898",
        "aten.leaky_relu_backward.default",
        "T([20, 70], f32), T([20, 70], f32), 0.0, False",
        _leaky_relu_backward(True),
        _leaky_relu_backward(False),
        lambda: call(normal(20, 70), normal(20, 70, seed=1), 0.0, False),
    ),
    Bug(
        "Tanh divides one overflowed exponential by another",
        "apache/tvm#16438",
        "aten.tanh.default",
        "T([16, 200], f32)",
        _tanh(True),
        _tanh(False),
        lambda: call(normal(16, 200, std=30.0)),
    ),
    Bug(
        "Log1p of infinity is NaN",
        "ml-explore/mlx#574",
        "aten.log1p.default",
        "T([24, 50], f32)",
        _log1p(True),
        _log1p(False),
        _infinite_witness,
    ),
    Bug(
        "A threshold keeps a value that equals it",
        "flagos-ai/FlagGems#3867",
        "aten.threshold.default",
        "T([20, 90], f32), 0.0, -1.0",
        _threshold(True),
        _threshold(False),
        lambda: call(normal(20, 90).relu(), 0.0, -1.0),
    ),
    Bug(
        "A truncating integer division rounds down",
        "tile-ai/tilelang#2973",
        "aten.div.Tensor_mode",
        "((T([16, 64], i32), T([16, 64], i32)), {'rounding_mode': 'trunc'})",
        _truncating_division(True),
        _truncating_division(False),
        lambda: call(integers(-50, 50, 16, 64).int(), integers(1, 9, 16, 64, seed=1).int(), rounding_mode="trunc"),
    ),
    Bug(
        "An integer remainder takes the sign of the dividend",
        "tile-ai/tilelang-ascend#1764",
        "aten.remainder.Scalar",
        "T([12, 80], i32), 7",
        _remainder(True),
        _remainder(False),
        lambda: call(integers(-50, 50, 12, 80).int(), 7),
    ),
    Bug(
        "Floor division by a rounded reciprocal falls short of exact quotients",
        "pytorch/pytorch#177926",
        "aten.floor_divide.default",
        "T([32, 48], f32), T([32, 48], f32)",
        _float_floor_division(True),
        _float_floor_division(False),
        _exact_multiple_witness,
    ),
    Bug(
        "A clamp to a tiny bound reuses the kernel compiled for zero",
        "pytorch/pytorch#167767",
        "aten.clamp_min.default",
        "T([16, 96], f32), 1e-7",
        _clamp_min(True),
        _clamp_min(False),
        lambda: call(torch.zeros(16, 96), 1e-7),
    ),
    Bug(
        "An in-place kernel lacks the mask of its columns",
        "sgl-project/sglang#35096",
        "aten.mul_.Tensor",
        "T([8, 6], f32), T([8, 6], f32)",
        _rotary_width(True),
        _rotary_width(False),
        lambda: call(normal(9, 6)[:8], normal(9, 6, seed=1)[:8]),
        held_out=True,
    ),
    Bug(
        "A remainder truncates its quotient to bfloat16",
        "tenstorrent/tt-metal#16406",
        "aten.remainder.Tensor",
        "T([32, 32], bf16), T([32, 32], bf16)",
        _remainder_rounded_quotient(True),
        _remainder_rounded_quotient(False),
        lambda: call(
            normal(32, 32, dtype=torch.bfloat16, mean=95), normal(32, 32, dtype=torch.bfloat16, mean=-94.5, seed=1)
        ),
        held_out=True,
    ),
    Bug(
        "A maximum drops NaN of one sign",
        "tenstorrent/tt-metal#51470",
        "aten.maximum.default",
        "T([32, 32], f32), T([32, 32], f32)",
        _maximum(True),
        _maximum(False),
        lambda: call(normal(32, 32).sqrt().copysign(normal(32, 32, seed=2)), normal(32, 32, seed=1)),
    ),
    Bug(
        "A clamp applies crossed bounds in the wrong order",
        "pytorch/pytorch#123383",
        "aten.clamp.Tensor",
        "T([8, 32], f32), T([8, 32], f32), T([8, 32], f32)",
        _clamp_order(True),
        _clamp_order(False),
        lambda: call(normal(8, 32, seed=0), normal(8, 32, seed=1), normal(8, 32, seed=2)),
        held_out=True,
    ),
    Bug(
        "A sigmoid divides two overflowed exponentials",
        "clab/dynet#1525",
        "aten.sigmoid.default",
        "T([10, 33], f32)",
        _sigmoid(True),
        _sigmoid(False),
        lambda: call(normal(10, 33, std=100)),
        held_out=True,
    ),
    Bug(
        "The tanh inside GELU overflows",
        "ooples/AiDotNet.Tensors#594",
        "aten.gelu.default",
        "((T([8, 64], f32),), {'approximate': 'tanh'})",
        _gelu_tanh_overflow(True),
        _gelu_tanh_overflow(False),
        lambda: call(normal(8, 64, std=15), approximate="tanh"),
        held_out=True,
    ),
    Bug(
        "A log-sigmoid overflows far below zero",
        "pytorch/pytorch#2211",
        "aten.log_sigmoid.default",
        "T([8, 50], f32)",
        _log_sigmoid(True),
        _log_sigmoid(False),
        lambda: call(normal(8, 50, std=100)),
        held_out=True,
    ),
    Bug(
        "A clamp turns NaN into its lower bound",
        "tile-ai/tilelang#3024",
        "aten.clamp.default",
        "T([8, 32], f32), -1.0, 2.0",
        _clamp_nan(True),
        _clamp_nan(False),
        lambda: call(normal(8, 32).sqrt(), -1.0, 2.0),
        held_out=True,
    ),
    Bug(
        "ELU backward branches on the sign of the output",
        "pytorch/pytorch#47671",
        "aten.elu_backward.default",
        "T([8, 32], f32), -2.0, 1, 1, False, T([8, 32], f32)",
        _elu_backward_output_sign(True),
        _elu_backward_output_sign(False),
        lambda: call(normal(8, 32, seed=0), -2.0, 1, 1, False, normal(8, 32, seed=1)),
        held_out=True,
    ),
]
