"""A solution that is passed its outputs. As in SOL-ExecBench they hold zeros, and zeroing them is not timed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from orchestrator.operators.call import Call
from orchestrator.operators.operator import Kernel
from orchestrator.platform import torch_compat

_ALIGNMENT = 512  # In bytes, as PyTorch's allocator has it on a GPU.


@dataclass(frozen=True)
class DestinationPassing:
    """It is called with the inputs alone."""

    kernel: Kernel  # It takes the inputs and then the outputs, and returns the outputs.
    forms: Sequence[tuple[Sequence[int], torch.dtype]]  # Each output's shape and dtype.
    device: torch.device

    def __call__(self, *args: Any) -> Any:
        outputs = [torch.empty(shape, dtype=dtype, device=self.device) for shape, dtype in self.forms]
        with torch_compat.without_modes():  # This is not the solution's own use of PyTorch.
            for output in outputs:
                output.view(-1).view(torch.uint8).zero_()
        return self.kernel(*args, *outputs)

    def preallocated(self, calls: Sequence[Call]) -> tuple[Kernel, Tensor | None]:
        """A kernel for these calls only, and the memory of all their outputs, to be zeroed before each burst."""
        place = next((at for at, one in enumerate(calls[0].args) if isinstance(one, Tensor) and one.numel()), None)
        if place is None:  # Calls are told apart by the address of an input.
            return self, None
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in self.forms]
        padded = [-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes]
        memory, outputs = torch.zeros(len(calls), sum(padded), dtype=torch.uint8, device=self.device), {}
        for call, row in zip(calls, memory, strict=True):
            parts = zip(row.split(padded), sizes, self.forms, strict=True)
            outputs[call.args[place].data_ptr()] = [
                part[:size].view(dtype).view(shape) for part, size, (shape, dtype) in parts
            ]
        return lambda *args: self.kernel(*args, *outputs[args[place].data_ptr()]), memory
