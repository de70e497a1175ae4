"""The dense convolutions that an H100 does as products through tensor maps. Each function says whether it did."""

import torch
from torch import Tensor

from orchestrator.backends.triton.kernels.convolution.contraction import Matrices
from orchestrator.backends.triton.kernels.layout import copy
from orchestrator.backends.triton.kernels.matmul.epilogue import Epilogue, finish_parts
from orchestrator.backends.triton.kernels.matmul.factors import FULL_ALIGNMENT, factor_of
from orchestrator.backends.triton.kernels.matmul.mapped import (
    MappedFactor,
    as_mapped,
    has_tensor_maps,
    multiply_mapped,
)
from orchestrator.backends.triton.kernels.matmul.operators import multiply_into
from orchestrator.backends.triton.kernels.matmul.tiles import mapped_schedule
from orchestrator.backends.triton.kernels.reduction import sum_into
from orchestrator.backends.triton.lib.addressing import MAX_NARROW, collapse
from orchestrator.backends.triton.lib.common import cdiv
from orchestrator.backends.triton.lib.product_tiles import Product

_LEAST_PLANE = 48  # A tile stays within one image unless the channels come last, so smaller planes waste most of it.
_LEAST_CHANNELS = 64  # Fewer would leave much of a box outside its tensor.
_STEP, _MOST_PADDING = 64, 1.2  # The pixels that most tiles sum in a step, and how many times the work those may make.


def pointwise(name: str, out: Tensor, image: Tensor, filters: Tensor, bias: Tensor | None) -> bool:
    """A product for each image. `filters` is [output, input], and `name` is for `tune`."""
    if min(filters.shape) < _LEAST_CHANNELS or len(collapse(image.shape[2:], [image.stride()[2:]])[0]) > 1:
        return False
    outputs, inputs, weights = out.flatten(2), image.flatten(2), filters.expand(len(image), -1, -1)
    biases = None if bias is None else bias[:, None].expand(outputs.shape)
    if outputs.mT.is_contiguous():
        outputs, left, right, biases = outputs.mT, inputs.mT, weights.mT, None if biases is None else biases.mT
    else:
        left, right = weights, inputs
    epilogue = Epilogue(1.0, 1.0, biases)
    fills_tiles = inputs.shape[2] >= _LEAST_PLANE or (left.is_contiguous() and left is not weights)
    if suits := fills_tiles and bool(as_mapped(factor_of(left), factor_of(right), epilogue)):
        multiply_into(outputs, left, right, epilogue, name)
    return suits


def weight_gradient(out: Tensor, grads: Matrices, patches: Matrices) -> bool:
    """A product for each row of taps, of [output, pixel] and [pixel, tap and input]."""
    sizes, steps = collapse(patches.shape[1:4], [grads.strides[1:4], patches.strides[1:4]])
    (outputs, inputs, rows, taps), depth = out.shape, patches.shape[6]
    is_wide = min(outputs, taps * depth) >= _LEAST_CHANNELS and taps * depth % FULL_ALIGNMENT == 0
    if not (has_tensor_maps(out) and patches.shape[0] == 1 and patches.rows and is_wide):
        return False
    a = _factor(grads, (rows, outputs, *sizes[::-1]), (0, grads.strides[6], *steps[0][::-1]))
    b = _factor(patches, (rows, taps * depth, *sizes[::-1]), (*patches.strides[4::2], *steps[1][::-1]))
    if not (a and b and (taps == 1 or patches.strides[5] == depth * patches.strides[6])):
        return False
    if a.lines_last and b.lines_last:  # A step can then take its pixels along any dimension, even the batch.
        paddings = {dim: _padding(size, _STEP) for dim, size in enumerate(a.tensor.shape) if dim >= 2}
        dim = min(reversed(paddings), key=paddings.__getitem__)
        a, b = (one._replace(tensor=one.tensor.movedim(dim, -1)) for one in (a, b))
    length = a.tensor.shape[-1]
    if (padding := _padding(length, _STEP)) > _MOST_PADDING:
        return False
    product = Product(rows, outputs, taps * depth, round(patches.rows * padding), out.device)
    tile, splits, _ = mapped_schedule("weight_gradient", product, lambda one: _padding(length, one.k) <= 1.05 * padding)
    target, shape = out.permute(2, 0, 3, 1), (splits, rows, outputs, taps * depth)
    is_direct = target.is_contiguous() and depth == inputs
    if is_direct and splits == 1:
        multiply_mapped(target.view(shape), a, b, Epilogue(), tile)
        return True
    parts = out.new_empty(shape, dtype=torch.float32 if splits > 1 else out.dtype)
    multiply_mapped(parts, a, b, Epilogue(), tile)
    by_tap = parts.unflatten(3, (taps, depth))[..., :inputs]
    if is_direct:
        finish_parts(out, parts, Epilogue())
    elif splits > 1:
        sum_into(target, by_tap, {0}, 1.0)
    else:
        copy(target, by_tap[0])
    return True


def _padding(length: int, step: int) -> float:
    """How many times the work it is to cover a length in whole steps."""
    return cdiv(length, step) * step / length


def _factor(matrices: Matrices, shape: tuple[int, ...], strides: tuple[int, ...]) -> MappedFactor | None:
    """None unless its lines or its last terms lie together, and all else is aligned and not broadcast."""
    unit = 1 if strides[1] == 1 else len(shape) - 1
    others = {dim: step for dim, step in enumerate(strides) if dim != unit and shape[dim] > 1}
    is_aligned = all(step % FULL_ALIGNMENT == 0 and (step or not dim) for dim, step in others.items())
    if strides[unit] != 1 or not is_aligned or matrices.start.data_ptr() % 16 or matrices.rows > MAX_NARROW:
        return None
    return MappedFactor(matrices.start.as_strided(shape, strides), unit == 1)
