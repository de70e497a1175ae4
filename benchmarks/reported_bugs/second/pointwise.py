"""Bugs in pointwise operators and activations."""

import torch
import triton
import triton.language as tl

from benchmarks.reported_bugs.bug import Bug
from benchmarks.reported_bugs.second.layout import as_packed_rows
from benchmarks.reported_bugs.values import call, integers, leave_stale_memory, normal

_LANES = 32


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


BUGS = [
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
]
