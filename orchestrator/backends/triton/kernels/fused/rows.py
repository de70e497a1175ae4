"""What the fused kernels share. Each sees a tensor as a row for each token, with any strides."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from orchestrator.backends.triton.lib.common import require, require_floats


@triton.jit
def address(tensor: tl.tensor, strides: tl.tuple, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Triton notices a stride of 1 and multiples of 16, and then moves 16 bytes at a time."""
    return tensor + row.to(tl.int64) * strides[0] + column.to(tl.int64) * strides[1]


@triton.jit
def row_and_columns(program: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """A program's share, where each row is cut into blocks."""
    blocks = (length - 1) // BLOCK + 1
    return (program // blocks).to(tl.int64), (program % blocks).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


def require_one_float_type(first: Tensor, *others: Tensor) -> None:
    require_floats(first)
    require(all(other.dtype == first.dtype for other in others), "tensors of several dtypes")
    require(all(other.device == first.device for other in others), "tensors on several devices")


def needs_gradient(*tensors: Tensor) -> bool:
    """If not, the autograd function is left out, as it takes longer than the launch."""
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
