"""Finds accesses past either end of a tensor, by calling the candidate on tensors that border unmapped pages."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from orchestrator.checking.first_call import ALLOCATORS
from orchestrator.checking.verdict import CandidateError, Incorrect, ProcessDamaged
from orchestrator.compat import OperatorObserver, OpOverload, base_name
from orchestrator.cuda_driver import DriverError
from orchestrator.errors import Unsupported
from orchestrator.inputs.operands import Operands, Slot
from orchestrator.inputs.pages import FencedMemory
from orchestrator.inputs.prepare import torch_value
from orchestrator.operators.families import family
from orchestrator.operators.operator import Kernel

_MAX_ALLOCATIONS = 32  # An autotuner allocates without end.


def require_in_bounds(
    memory: FencedMemory,
    operands: Operands,
    candidate: Kernel,
    running: Callable[[], contextlib.AbstractContextManager[None]],
) -> None:
    """Only where the candidate reaches is looked at. Its results on these values have been checked already."""
    # A tensor stays aligned as kernels may assume. cuDNN would build a second plan for less than 32 bytes.
    alignment = 32 if family(operands.prepared.call.operator.name) == "convolution" else 16
    for at_end in (True, False):
        placer = _Placer(memory, at_end, alignment)
        try:
            call = operands.call_with([placer.input(operands, slot) for slot in operands.slots])
        except DriverError:  # The card has no room for another copy, or cannot map memory this way.
            memory.release()
            return
        try:
            # It may refuse such memory, which cannot be resized. That is no fault, but a trespass before it still is.
            with contextlib.suppress(CandidateError, Unsupported), running(), placer:
                call.run(candidate)
        except ProcessDamaged as error:
            where = "past the end" if at_end else "before the start"
            raise ProcessDamaged(f"made an out-of-bounds access, {where} of a tensor, and so {error}") from None
        trespass = memory.trespass()
        memory.release()
        if trespass:
            raise Incorrect(f"the candidate made an out-of-bounds access, {trespass}")


class _Placer(OperatorObserver):
    """Puts the inputs beside a fence, and while it is entered, whatever the candidate allocates too."""

    def __init__(self, memory: FencedMemory, at_end: bool, alignment: int) -> None:
        super().__init__()
        self._memory, self._at_end, self._alignment = memory, at_end, alignment
        self._allocations = 0

    def input(self, operands: Operands, slot: Slot) -> Tensor:
        spec, source = slot.spec, operands.writable if slot.writable else operands.frozen
        storage = self._memory.place(f"input '{slot.name}'", slot.stop - slot.start, self._at_end, self._alignment)
        source.new_empty(0, dtype=torch.uint8).set_(storage).copy_(source.view(torch.uint8)[slot.start : slot.stop])
        return source.new_empty(0, dtype=torch_value(spec.dtype)).set_(storage, spec.offset, spec.shape, spec.strides)

    def handle(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        if op.namespace != "aten" or base_name(op) not in ALLOCATORS or self._allocations >= _MAX_ALLOCATIONS:
            return result
        if result.layout is torch.strided and result.numel() and result.device == self._memory.device:
            self._allocations += 1
            size = result.untyped_storage().nbytes()
            with contextlib.suppress(DriverError):
                storage = self._memory.place(f"a buffer of {size:,} bytes", size, self._at_end, self._alignment)
                result.set_(storage, 0, result.shape, result.stride())
        return result
