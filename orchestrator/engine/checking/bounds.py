"""Finds accesses past either end of a tensor, by calling the candidate on tensors that border unmapped pages."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from orchestrator.engine.checking.verdict import CandidateError, Incorrect, ProcessDamaged
from orchestrator.engine.inputs.operands import Operands, OperandSlot
from orchestrator.engine.inputs.pages import FencedMemory
from orchestrator.errors import Unsupported
from orchestrator.operators.families import ALLOCATORS, family
from orchestrator.operators.operator import Kernel
from orchestrator.operators.specs import torch_value
from orchestrator.platform import triton_compat
from orchestrator.platform.cuda_driver import DriverError
from orchestrator.platform.gpu_lease import LEASE
from orchestrator.platform.torch_compat import OperatorObserver, OpOverload, base_name

_MAX_ALLOCATIONS = 32  # An autotuner allocates without end.
_CANNOT_MAP = (DriverError, OSError)  # There is no room for another copy, or the system cannot map memory this way.


def require_in_bounds(
    memory: FencedMemory,
    operands: Operands,
    candidate: Kernel,
    running: Callable[[], contextlib.AbstractContextManager[None]],
) -> bool:
    """Raises if the candidate reaches out of bounds. It returns False if that could not be checked in full."""
    complete = memory.shows_trespass
    # A tensor stays aligned as kernels may assume. cuDNN would build a second plan for less than 32 bytes.
    alignment = 32 if family(operands.prepared.call.operator.name) == "convolution" else 16
    for at_end in (True, False):
        LEASE.keep_deferring()
        placer = _Placer(memory, at_end, alignment)
        try:
            call = operands.call_with([placer.input(operands, slot) for slot in operands.slots])
        except _CANNOT_MAP:
            memory.release()
            return False
        try:
            with triton_compat.watching_accesses(placer.see_access), running(), placer:
                call.run(candidate)
        except (CandidateError, Unsupported):
            # It may refuse such memory, which cannot be resized. That is no fault, but a trespass before it still is.
            complete = False
        except ProcessDamaged as error:
            where = "past the end" if at_end else "before the start"
            raise ProcessDamaged(f"made an out-of-bounds access, {where} of a tensor, and so {error}") from None
        trespass = memory.trespass() or placer.trespass
        memory.release()
        if trespass:
            raise Incorrect(f"the candidate made an out-of-bounds access, {trespass}")
        complete = complete and placer.fenced_all
    return complete


class _Placer(OperatorObserver):
    """Puts the inputs beside a fence, and while it is entered, whatever the candidate allocates too."""

    def __init__(self, memory: FencedMemory, at_end: bool, alignment: int) -> None:
        super().__init__()
        self._memory, self._at_end, self._alignment = memory, at_end, alignment
        self._allocations = 0
        # The bytes that alignment leaves between a tensor and its fence. Only Triton's interpreter shows their use.
        self._padding: list[tuple[str, int, int]] = []
        self.trespass: str | None = None
        self.fenced_all = True

    def _place(self, name: str, size: int) -> UntypedStorage:
        storage = self._memory.place(name, size, self._at_end, self._alignment)
        end = storage.data_ptr() + storage.nbytes()
        if end % self._alignment:
            self._padding.append((name, end, end + -end % self._alignment))
        return storage

    def see_access(self, addresses: Any, active: Any) -> None:
        """Notes an interpreted load or store that reaches into the padding."""
        for name, start, stop in self._padding:
            if ((addresses >= start) & (addresses < stop) & active).any():
                self.trespass = f"past the end of {name}"

    def input(self, operands: Operands, slot: OperandSlot) -> Tensor:
        spec, source = slot.spec, operands.bytes_of(slot)
        storage = self._place(f"input '{slot.name}'", slot.stop - slot.start)
        source.new_empty(0).set_(storage).copy_(source)
        return source.new_empty(0, dtype=torch_value(spec.dtype)).set_(storage, spec.offset, spec.shape, spec.strides)

    def handle(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        if op.namespace != "aten" or base_name(op) not in ALLOCATORS:
            return result
        if result.layout is torch.strided and result.numel() and result.device == self._memory.device:
            self._allocations += 1
            size = result.untyped_storage().nbytes()
            if self._allocations > _MAX_ALLOCATIONS:
                self.fenced_all = False
                return result
            try:
                result.set_(self._place(f"a buffer of {size:,} bytes", size), 0, result.shape, result.stride())
            except _CANNOT_MAP:
                self.fenced_all = False
        return result
