"""`mm`, `addmm`, `bmm` and `baddbmm`, each as a batch of products."""

import torch
from torch import Tensor

from orchestrator.backends.triton.common import cdiv, implements, require, require_floats
from orchestrator.backends.triton.matmul.epilogue import Epilogue, finish_parts
from orchestrator.backends.triton.matmul.factors import factor_of, padded
from orchestrator.backends.triton.matmul.kernel import multiply_tiles
from orchestrator.backends.triton.matmul.tiles import schedule_for


def _multiply_into(out: Tensor, left: Tensor, right: Tensor, epilogue: Epilogue) -> None:
    """[batches, m, n] from [batches, m, k] and [batches, k, n]."""
    a, b = factor_of(left), factor_of(right)
    schedule = schedule_for(a, b)
    a, b = padded(a) if schedule.pad_a else a, padded(b) if schedule.pad_b else b
    steps = max(cdiv(left.shape[2], schedule.tile.k), 1)
    splits = cdiv(steps, cdiv(steps, schedule.splits))  # None is left without a step.
    if splits == 1:
        multiply_tiles(out[None], a, b, epilogue, schedule.tile)
    else:
        parts = out.new_empty((splits, *out.shape), dtype=torch.float32)
        multiply_tiles(parts, a, b, Epilogue(), schedule.tile)
        finish_parts(out, parts, epilogue)


def _product(
    dims: int, left: Tensor, right: Tensor, bias: Tensor | None = None, beta: float = 0, alpha: float = 1
) -> Tensor:
    require_floats(left, right, bias)
    require(left.dim() == right.dim() == dims, f"factors that do not have {dims} dimensions")
    matching = left.shape[:-2] == right.shape[:-2] and left.shape[-1] == right.shape[-2]
    require(matching and left.dtype == right.dtype, "factors that do not match")
    out = left.new_empty((*left.shape[:-1], right.shape[-1]))
    if out.numel():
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
