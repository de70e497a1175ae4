"""Without a GPU, a limit of Triton's interpreter skips a case. A real fault still fails it."""

import os

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.libdevice import rsqrt

from orchestrator import benchmark, check

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"


@triton.jit
def unary(out, x, count, BODY: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + index, BODY(tl.load(x + index, index < count, 0.0)), index < count)


@triton.jit
def doubled(x):
    return x + x


@triton.jit
def doubled_in_f32(x):
    return x.to(tl.float32) * 2


@triton.jit
def summed(x):
    return tl.sum(x[:, None], 1)


@triton.jit
def same(x):
    return x


@triton.jit
def tanh(x):
    return libdevice.tanh(x)


@triton.jit
def atan(x):
    return libdevice.atan(x)


@triton.jit
def inverse_root(x):
    return rsqrt(x)


@triton.jit
def larger_of_square(x):
    return tl.where(x * x > x, x * x, x)


@triton.jit
def scale(out, x, factors, count, last=1.0):
    index = tl.arange(0, 128)
    scaled = tl.load(x + index, index < count) * factors[0] * factors[1].to(tl.float32) * last.to(tl.float32)
    tl.store(out + index, scaled, index < count)


@triton.jit
def scale_doubles(out, x, factor: tl.float64):
    tl.store(out + tl.arange(0, 64), tl.load(x + tl.arange(0, 64)) * factor)


@triton.jit
def in_assembly(x):
    return tl.inline_asm_elementwise("add.f32 $0, $1, $1;", "=r,r", [x], tl.float32, True, 1)


@triton.jit
def misshapen(x):
    return x + tl.zeros([3], tl.float32)


tuned = triton.autotune([triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 128})], key=["count"])(unary)


def launching(body, dtype=None):
    def kernel(x, *_, **__):
        out = torch.empty_like(x, dtype=dtype)
        unary[(triton.cdiv(x.numel(), 1024),)](out, x, x.numel(), body, 1024)
        return out

    return kernel


def autotuned(x, _):
    out = torch.empty_like(x)
    tuned[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](out, x, x.numel(), doubled)
    return out


def insisting(x, _):
    if not x.is_cuda:
        torch.cuda.current_stream()
    return x * 2


@pytest.mark.parametrize(
    ("kernel", "op", "args", "cause"),
    [
        (launching(summed), "clone", "T([99], bf16)", "cannot compute in bf16"),
        (autotuned, "mul.Tensor", "T([99], f32), 2", "@triton.autotune"),
        (launching(atan), "atan", "T([99], f32)", "no libdevice"),
        (launching(in_assembly), "mul.Tensor", "T([99], f32), 2", "inline_asm"),
        (launching(doubled), "mul.Tensor", "T([300000], f32), 2", "too large for Triton's interpreter"),
        (insisting, "mul.Tensor", "T([99], f32), 2", "calls CUDA"),
    ],
)
def test_a_right_kernel_is_skipped_with_the_cause_or_passes_on_a_gpu(kernel, op, args, cause):
    result = check(kernel, op, args, device=DEVICE)
    assert result.status == ("skipped" if INTERPRETED else "passed"), result.reason
    assert not INTERPRETED or cause in result.reason


def test_bf16_is_loaded_and_stored_as_on_a_gpu():
    assert check(launching(doubled_in_f32), "mul.Tensor", "T([999], bf16), 2", device=DEVICE).passed
    assert check(launching(doubled_in_f32), "mul.Tensor", "T([999], bf16), 3", device=DEVICE).status == "incorrect"
    to_bf16 = launching(same, torch.bfloat16)
    assert check(to_bf16, "_to_copy", "T([999], f32)", {"dtype": torch.bfloat16}, device=DEVICE).passed


def test_bf16_operators_round_as_on_a_gpu():
    assert check(launching(doubled), "mul.Tensor", "T([999], bf16), 2", device=DEVICE).passed
    kernel = launching(larger_of_square)
    assert check(kernel, lambda x: torch.where(x * x > x, x * x, x), "T([999], bf16)", device=DEVICE).passed


@pytest.mark.parametrize(("body", "op"), [(tanh, "tanh"), (inverse_root, "rsqrt")])
def test_the_commonest_functions_of_libdevice_run(body, op):
    assert check(launching(body), op, "T([99], f32)", device=DEVICE).passed
    assert check(launching(body), "sin", "T([99], f32)", device=DEVICE).status == "incorrect"
    assert rsqrt(1) is None


def test_a_float_argument_is_f32_as_on_a_gpu():
    def kernel(x, factor):
        out = torch.empty_like(x)
        scale[(1,)](out, x, (2.0**40, factor / 2**40), x.numel())  # In f16 the first product would overflow.
        return out

    result = check(kernel, "mul.Tensor", "T([99], f16), 0.3", device=DEVICE)
    assert result.passed, result.reason


def test_a_float_argument_that_is_declared_f64_keeps_its_digits():
    def kernel(x, factor):
        out = torch.empty_like(x)
        scale_doubles[(1,)](out, x, factor=factor)
        return out

    assert check(kernel, "mul.Tensor", "T([64], f64), 0.3", device=DEVICE).passed


def test_a_real_error_is_the_kernels_and_names_its_line():
    result = check(launching(misshapen), "neg", "T([99], f32)", device=DEVICE)
    line = 1 + next(at for at, text in enumerate(open(__file__)) if "tl.zeros([3]" in text)  # noqa: PTH123, SIM115
    assert (result.status, result.reason.rpartition(" at ")[2]) == ("error", f"{__file__}:{line}")


def test_a_wrapper_around_an_interpreted_kernel_is_flagged_and_not_timed():
    (row,) = benchmark({"v1": launching(doubled)}, "mul.Tensor", "T([99], f32), 2", device=DEVICE).to_pylist()
    assert (row["status"], "interpreted" in row["flags"], row["speedup"] is None) == (
        "passed",
        INTERPRETED,
        INTERPRETED,
    )


def test_the_interpreters_size_limit_counts_outputs():
    def outer(a, b):
        return launching(same)(a @ b)

    result = check(outer, "mm", "T([3072, 8], f32), T([8, 768], f32)", device=DEVICE)
    assert result.passed if not INTERPRETED else "2,359,296 elements" in result.reason
