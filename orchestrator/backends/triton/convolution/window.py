"""Where a convolution's taps fall, and the layout of its results."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Window:
    """Along one axis, output `o` takes tap `t` from input `o * stride + t * dilation - padding`."""

    taps: int
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def outputs(self, inputs: int) -> int:
        return (inputs + 2 * self.padding - self.reach) // self.stride + 1

    def inputs(self, outputs: int) -> int:
        """The fewest that give so many outputs."""
        return (outputs - 1) * self.stride + self.reach - 2 * self.padding


Windows = tuple[Window, Window]  # Down and across.


def memory_format_of(image: Tensor, weight: Tensor) -> torch.memory_format:
    """As in eager, results have their channels last if either operand has."""
    return torch.channels_last if _channels_last(image) or _channels_last(weight) else torch.contiguous_format


def _channels_last(tensor: Tensor) -> bool:
    """Strides must grow from channels to columns, rows and batch. One channel of one pixel counts as contiguous."""
    if tensor.dim() != 4 or not tensor.numel() or not tensor.stride(1):
        return False
    ends = [tensor.stride(dim) * tensor.shape[dim] for dim in (1, 3, 2)]
    return ends[2] != tensor.stride(1) and all(
        end <= tensor.stride(dim) for end, dim in zip(ends, (3, 2, 0), strict=True)
    )
