"""`mm`, `addmm`, `bmm` and `baddbmm`, each as a batch of products."""

from dataclasses import replace

import torch
from torch import Tensor

from orchestrator.backends.triton.kernels.layout import copy
from orchestrator.backends.triton.kernels.matmul.epilogue import Epilogue, finish_parts
from orchestrator.backends.triton.kernels.matmul.factors import factor_of, padded
from orchestrator.backends.triton.kernels.matmul.kernel import multiply_tiles
from orchestrator.backends.triton.kernels.matmul.mapped import as_mapped, multiply_mapped
from orchestrator.backends.triton.kernels.matmul.tiles import product_of, schedule_for, worth_padding
from orchestrator.backends.triton.lib.bits import require_fits
from orchestrator.backends.triton.lib.common import implements, require, require_floats


def multiply_into(out: Tensor, left: Tensor, right: Tensor, epilogue: Epilogue, name: str = "product") -> None:
    """A contiguous [batches, m, n] from [batches, m, k] and [batches, k, n]. `name` is for `tune`."""
    bias = epilogue.bias
    if len(out) > 1 and not right.stride(0) and _rows_continue(left) and (bias is None or _rows_continue(bias)):
        out, left, right = out.flatten(0, 1)[None], left.flatten(0, 1)[None], right[:1]
        epilogue = replace(epilogue, bias=None if bias is None else bias.flatten(0, 1)[None])
    factors = factor_of(left), factor_of(right)
    product = product_of(*factors)
    is_large = min(product.m, product.n, product.k) >= 256
    if is_large and bias is None and (part := _without_repeated_lines(left, right)):
        lines = out.new_empty((len(out), part[0].shape[1], part[1].shape[2]))
        multiply_into(lines, *part, epilogue, name)
        copy(out, lines)
        return
    a, b = (padded(factor) if worth_padding(factor, product) else factor for factor in factors)
    mapped = as_mapped(a, b, epilogue)
    tile, splits, is_mapped = schedule_for(name, a, b, bool(mapped))
    parts = out[None] if splits == 1 else out.new_empty((splits, *out.shape), dtype=torch.float32)
    if mapped and is_mapped:
        multiply_mapped(parts, *mapped, epilogue if splits == 1 else Epilogue(), tile)
    else:
        multiply_tiles(parts, a, b, epilogue if splits == 1 else Epilogue(), tile)
    if splits > 1:
        finish_parts(out, parts, epilogue)


def _rows_continue(batch: Tensor) -> bool:
    """From one matrix into the next. With one right factor for all, they are then one product."""
    return batch.shape[1] == 1 or batch.stride(0) == batch.shape[1] * batch.stride(1)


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
        batch, left, right = (tensor if dims == 3 else tensor[None] for tensor in (out, left, right))
        bias = bias.expand(batch.shape) if bias is not None and beta else None  # A beta of 0 ignores even NaN.
        multiply_into(batch, left, right, Epilogue(float(alpha), float(beta), bias))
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
