"""Without a GPU, what the interpreter runs is also compiled."""

import os
import subprocess
import types
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from harness.helpers import rows, run
from orchestrator import check
from orchestrator.backends.triton import TritonBackend
from orchestrator.platform import triton_builds
from orchestrator.platform.environment import TARGET_VARIABLE
from orchestrator.platform.gpu_models import architecture_of

pytestmark = [
    pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="On a GPU, Triton compiles as it launches."),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]

MINUS_ONE = -1
ONE = tl.constexpr(1)
x = torch.zeros(3)  # The kernels' own `x` is another.
minus = lambda value: -value  # noqa: E731


@triton.jit
def unary(out, x, count, BODY: tl.constexpr):
    index = tl.arange(0, 128)
    tl.store(out + index, BODY(tl.load(x + index, index < count)), index < count)


def plain(x):
    return -x


@triton.jit
def negated(x):
    return -x


@triton.jit
def calls_python(x):
    return plain(x)


@triton.jit
def calls_a_lambda(x):
    return minus(x)


@triton.jit
def reads_a_global(x):
    return x * MINUS_ONE


@triton.jit
def changes_type_in_a_loop(x):
    total = 0
    for _ in range(1):  # The line at fault.
        total -= x
    return total


@triton.jit
def names_float8(x):
    return tl.where(x == x, -x, tl.zeros_like(x).to(tl.float8e4nv).to(tl.float32) - x)


@triton.constexpr_function
def sign(negative):
    return -1 if negative else 1


helpers = types.ModuleType("helpers")
helpers.negated = negated


@triton.jit
def with_everything(x, KIND: tl.constexpr = tl.float32):
    same = tl.reshape(x, (128, ONE)).sum(1).to(KIND)
    return helpers.negated(same) * sign(False) * tl.cdiv(ONE, 2)


@triton.jit
def doubled(x):
    return x + x


class Settings:
    factor = tl.constexpr(-1)


@triton.jit
def reads_a_class(x):
    return x * Settings.factor


@triton.jit
def negate_by_descriptor(out, x):
    out.store([0], -x.load([0]))


@triton.jit
def product(out, a, b, DEPTH: tl.constexpr):
    side, depth = tl.arange(0, 32), tl.arange(0, DEPTH)
    left, right = tl.load(a + side[:, None] * DEPTH + depth), tl.load(b + depth[:, None] * 32 + side)
    tl.store(out + side[:, None] * 32 + side, tl.dot(left, right))


def checked(body, count=99, **options):
    def kernel(x):
        out = torch.empty_like(x)
        unary[(1,)](out, x, x.numel(), body, **options)
        return out

    return check(kernel, "neg", f"T([{count}], f32)", device="cpu")


def line_of(text):
    return 1 + next(at for at, line in enumerate(Path(__file__).read_text().splitlines()) if text in line)


def forget():
    triton_builds._build.cache_clear()
    triton_builds._can_compile.cache_clear()


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """The processes that have been started, beside an empty cache."""
    started, run = [], subprocess.run
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(subprocess, "run", lambda *args, **kwargs: started.append(run(*args, **kwargs)) or started[-1])
    forget()
    yield started
    forget()


@pytest.mark.parametrize(
    ("body", "options", "cause"),
    [
        (calls_python, {}, "function plain"),
        (calls_a_lambda, {}, "<lambda>"),
        (reads_a_global, {}, f"{__file__}:{line_of('x * MINUS_ONE')}"),
        (changes_type_in_a_loop, {}, f"{__file__}:{line_of('The line at fault')}"),
        (negated, {"num_warps": 3}, "num_warps must be a power of 2"),
        (negated, {"num_wraps": 4}, "num_wraps"),
    ],
)
def test_what_only_the_interpreter_takes_is_an_error(body, options, cause):
    result = checked(body, **options)
    assert result.status == "error"
    assert result.reason.startswith("unary does not compile for sm_80: ") and cause in result.reason


def test_a_kernel_travels_with_all_that_it_uses(builds):
    result = checked(with_everything)
    assert result.passed, result.reason
    assert [done.stdout for done in builds] == [b"null"]


def test_a_kernel_travels_with_its_descriptors(builds):
    def kernel(x):
        out = torch.empty_like(x)
        negate_by_descriptor[(1,)](TensorDescriptor.from_tensor(out, [64]), TensorDescriptor.from_tensor(x, [64]))
        return out

    result = check(kernel, "neg", "T([64], f32)", device="cpu")
    assert result.passed, result.reason
    assert [done.stdout for done in builds] == [b"null"]


def test_each_specialisation_is_built_once_whichever_process_asks(builds):
    assert checked(negated, 99).passed and checked(negated, 77).passed
    forget()
    assert checked(negated, 55).passed
    assert len(builds) == 1
    assert checked(negated, 64).passed
    assert len(builds) == 2


def test_nothing_is_built_for_a_wrong_kernel_a_built_in_one_or_one_that_cannot_travel(builds):
    assert checked(doubled).status == "incorrect"
    assert checked(reads_a_class).passed
    assert check(TritonBackend().kernel(torch.ops.aten.neg.default), "neg", "T([99], f32)", device="cpu").passed
    assert not builds


def test_where_no_compiler_runs_the_interpreter_decides(builds, monkeypatch):
    def cannot_start(*args, **kwargs):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(subprocess, "run", cannot_start)
    assert checked(calls_python).passed


def test_an_assembler_that_fails_for_every_kernel_is_not_the_kernels_fault(builds, tmp_path, monkeypatch):
    (tmp_path / "ptxas").write_text('#!/bin/sh\necho "release 12.8"\n[ "$1" = --version ]\n')
    (tmp_path / "ptxas").chmod(0o755)
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(tmp_path / "ptxas"))
    assert checked(negated).passed
    assert [b"ptxas" in done.stdout for done in builds] == [True, True]


def test_a_cache_that_cannot_be_written_is_not_the_kernels_fault(builds, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", f"{__file__}/cache")
    assert checked(negated).passed


def test_a_newer_gpus_type_is_refused_only_for_an_older_gpu_that_was_named(monkeypatch):
    assert checked(names_float8).passed
    monkeypatch.setenv(TARGET_VARIABLE, "sm80")
    assert "fp8e4nv not supported" in checked(names_float8).reason


def test_a_tile_too_large_for_shared_memory_is_refused(monkeypatch):
    monkeypatch.setenv(TARGET_VARIABLE, "sm86")
    launch = triton_builds.Specialisation.of(
        product, (*[torch.empty(1, dtype=torch.half)] * 3, 1024), {"num_warps": 16}
    )
    assert "bytes of shared memory" in triton_builds.why_unbuildable(launch)


def test_a_gpu_type_gives_its_architecture():
    assert list(map(architecture_of, ["A100-80G", "A10G", "h100", "L40S", "other"])) == [80, 86, 90, 89, None]


THREE_WARPS = """
import torch, triton
import triton.language as tl

@triton.jit
def negate(out, x):
    tl.store(out + tl.arange(0, 8), -tl.load(x + tl.arange(0, 8)))

def neg_kernel_impl(x):
    out = torch.empty_like(x)
    negate[(1,)](out, x, num_warps=3)
    return out
"""


def test_a_sweep_compiles_for_the_gpu_that_it_simulates(tmp_path):
    (tmp_path / "kernels/neg").mkdir(parents=True)
    (tmp_path / "kernels/neg/neg_implementation_v1.py").write_text(THREE_WARPS)
    (tmp_path / "one.csv").write_text('op,args\nneg,"((T([8], f32),), {})"\n')
    pool = "cluster.gpus=1", "cluster.gpu_type=H100", "cluster.simulate=true"
    run(tmp_path, *pool, "suite=file", "suite.path=one.csv", "backend=directory", "backend.path=kernels")
    (row,) = rows(tmp_path)
    assert row["status"] == "error" and row["reason"].startswith("negate does not compile for sm_90")
    assert row["reason"].endswith(f"{tmp_path}/kernels/neg/neg_implementation_v1.py:6")
