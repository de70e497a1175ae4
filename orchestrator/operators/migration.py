"""Operators that the traces name and PyTorch has since removed or renamed."""

import math
from collections.abc import Callable
from typing import Any


def _unchanged(*args: Any) -> list[Any]:
    return list(args)


def _upsample_backward(grad: Any, output_size: Any, input_size: list[int], *rest: Any) -> list[Any]:
    """The list of scales became one argument for each, and the output size became required."""
    *align_corners, scales = rest
    if output_size is None:
        output_size = [math.floor(size * scale) for size, scale in zip(input_size[2:], scales, strict=True)]
    return [grad, output_size, input_size, *align_corners, *(scales or [None, None])]


# Recorded name: today's name, and how its arguments change.
MIGRATIONS: dict[str, tuple[str, Callable[..., list[Any]]]] = {
    "aten.sum.SymInt": ("aten.sum.dim_IntList", _unchanged),
    "aten.im2col_backward.default": ("aten.col2im.default", _unchanged),
    "aten.col2im_backward.default": ("aten.im2col.default", _unchanged),
    "aten.upsample_nearest2d_backward.vec": ("aten.upsample_nearest2d_backward.default", _upsample_backward),
    "aten.upsample_bilinear2d_backward.vec": ("aten.upsample_bilinear2d_backward.default", _upsample_backward),
}


def current_name(op: str) -> str:
    return MIGRATIONS[op][0] if op in MIGRATIONS else op


def current_arguments(op: str, args: list[Any]) -> list[Any]:
    return MIGRATIONS[op][1](*args) if op in MIGRATIONS else args
