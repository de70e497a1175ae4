"""`mm`, `addmm`, `bmm` and `baddbmm`, each as a batch of products."""

import torch
from torch import Tensor

from orchestrator.backends.triton.kernels.layout import copy
from orchestrator.backends.triton.kernels.matmul.epilogue import Epilogue, finish_parts
from orchestrator.backends.triton.kernels.matmul.factors import factor_of, padded
from orchestrator.backends.triton.kernels.matmul.kernel import multiply_tiles
from orchestrator.backends.triton.kernels.matmul.mapped import can_be_mapped, multiply_mapped
from orchestrator.backends.triton.kernels.matmul.tiles import product_of, schedule_for, worth_padding
from orchestrator.backends.triton.launch.plan import start_early
from orchestrator.backends.triton.lib.bits import require_fits
from orchestrator.backends.triton.lib.common import implements, require, require_floats


def _multiply_into(out: Tensor, left: Tensor, right: Tensor, epilogue: Epilogue) -> None:
    """[batches, m, n] from [batches, m, k] and [batches, k, n]."""
    factors = factor_of(left), factor_of(right)
    product = product_of(*factors)
    is_large = min(product.m, product.n, product.k) >= 256
    if is_large and epilogue.bias is None and (part := _without_repeated_lines(left, right)):
        lines = out.new_empty((len(out), part[0].shape[1], part[1].shape[2]))
        _multiply_into(lines, *part, epilogue)
        copy(out, lines)
        return
    a, b = (padded(factor) if worth_padding(factor, product) else factor for factor in factors)
    schedule = schedule_for(a, b, can_be_mapped(a, b, epilogue))
    multiply = multiply_mapped if schedule.mapped else multiply_tiles
    if schedule.splits == 1:
        multiply(out[None], a, b, epilogue, schedule.tile)
    else:
        parts = out.new_empty((schedule.splits, *out.shape), dtype=torch.float32)
        multiply(parts, a, b, Epilogue(), schedule.tile)
        finish_parts(out, parts, epilogue)


def _without_repeated_lines(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor] | None:
    """A broadcast factor, such as a sum's gradient, makes all the result's rows or columns the same.

    In full, every tile would read the same few cache lines, and wait for the others.
    """
    if left.stride(1) and right.stride(2):
        return None
    return left if left.stride(1) else left[:, :1], right if right.stride(2) else right[:, :, :1]


def _product(
    dims: int, left: Tensor, right: Tensor, bias: Tensor | None = None, beta: float = 0, alpha: float = 1
) -> Tensor:
    require_floats(left, right, bias)
    require(left.dim() == right.dim() == dims, f"factors that do not have {dims} dimensions")
    matching = left.shape[:-2] == right.shape[:-2] and left.shape[-1] == right.shape[-2]
    require(matching and left.dtype == right.dtype, "factors that do not match")
    for factor in (alpha, beta):
        require_fits(factor, torch.float32)
    out = left.new_empty((*left.shape[:-1], right.shape[-1]))
    if out.numel():
        start_early()
        batch, left, right = (tensor if dims == 3 else tensor[None] for tensor in (out, left, right))
        bias = bias.expand(batch.shape) if bias is not None and beta else None  # A beta of 0 ignores even NaN.
        _multiply_into(batch, left, right, Epilogue(float(alpha), float(beta), bias))
    return out


@implements("mm")
def mm(self: Tensor, mat2: Tensor) -> Tensor:
    return _product(2, self, mat2)


@implements("addmm")
def addmm(self: Tensor, mat1: Tensor, mat2: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return _product(2, mat1, mat2, self, beta, alpha)


@implements("bmm")
def bmm(self: Tensor, mat2: Tensor) -> Tensor:
    return _product(3, self, mat2)


@implements("baddbmm")
def baddbmm(self: Tensor, batch1: Tensor, batch2: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return _product(3, batch1, batch2, self, beta, alpha)
