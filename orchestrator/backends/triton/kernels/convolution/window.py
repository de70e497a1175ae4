"""Where a convolution's taps fall, and the layout of its results."""

from dataclasses import dataclass

import torch
from torch import Tensor

from orchestrator.backends.triton.lib.allocating import suggested_format


@dataclass(frozen=True)
class ConvWindow:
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


Windows = tuple[ConvWindow, ConvWindow]  # Down and across.


def memory_format_of(image: Tensor, weight: Tensor) -> torch.memory_format:
    """As in eager, results have their channels last if either operand has."""
    last = torch.channels_last in map(suggested_format, (image, weight))
    return torch.channels_last if last else torch.contiguous_format
