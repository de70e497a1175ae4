"""The memory behind one side's inputs.

All tensors lie in two byte buffers, one that the operator may write and one that it may not, with a guard band around
each tensor. Copying a side is then two copies, and one comparison covers values, gaps and bands.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from orchestrator.engine.inputs.prepared_call import PreparedCall
from orchestrator.engine.inputs.rounds import InputRound
from orchestrator.notation import TensorSpec
from orchestrator.operators.call import Call
from orchestrator.operators.draw import Origin, Round
from orchestrator.operators.specs import torch_value

GUARD_BYTES = 512  # also the alignment of PyTorch's allocator, so a tensor is aligned as a fresh one would be
POISON = 0xFF  # NaN as a float, -1 as an integer, and not a valid bool


@dataclass(frozen=True)
class OperandSlot:
    name: str
    spec: TensorSpec
    writable: bool
    start: int  # in bytes
    stop: int


class Operands:
    def __init__(self, prepared: PreparedCall, slots: list[OperandSlot], frozen: Tensor, writable: Tensor) -> None:
        self.prepared, self.slots, self.frozen, self.writable = prepared, slots, frozen, writable
        self.origins: list[Origin | None] = []  # Of each slot's last values. None stands for values that were given.
        self.round = Round.ORDINARY  # The kind of the last values.
        self.guessed_integers = False  # Whether they include integers that no recipe chose.
        self._was_given = False  # Whether any round had a caller's own values.
        self._tensors: list[Tensor] | None = None
        # Values are drawn through tensors of their own, so that no version counter tells a cache of the change.
        self._filling: Call | None = None

    @classmethod
    def allocate(cls, prepared: PreparedCall, device: torch.device, poisoned: bool = True) -> "Operands":
        """Unless it is `poisoned`, the memory is left as it is found, and the GPU does no work."""
        slots, ends = [], {False: 0, True: 0}
        for name, spec in prepared.call.leaves(TensorSpec):
            writable = name in prepared.written
            start = ends[writable] or GUARD_BYTES
            stop = start + max(spec.offset + spec.span, 1) * spec.itemsize
            slots.append(OperandSlot(name, spec, writable, start, stop))
            ends[writable] = -(-stop // GUARD_BYTES) * GUARD_BYTES + GUARD_BYTES
        # 64-bit words, because comparing them takes an eighth of the time and scratch space of comparing bytes.
        buffers = [torch.empty(ends[kind] // 8, dtype=torch.int64, device=device) for kind in (False, True)]
        return cls(prepared, slots, *(buffer.fill_(-1) if poisoned else buffer for buffer in buffers))

    @property
    def tentative(self) -> bool:
        """Whether the values are a guess at what the operator can take, so that its result may mean nothing."""
        return self.round in self.prepared.rule.tentative

    def clone(self) -> "Operands":
        return self._with_buffers(self.frozen.clone(), self.writable.clone())

    def with_writable(self, writable: Tensor) -> "Operands":
        """Operands that share the read-only inputs of these."""
        return self._with_buffers(self.frozen, writable)

    def _with_buffers(self, frozen: Tensor, writable: Tensor) -> "Operands":
        other = Operands(self.prepared, self.slots, frozen, writable)
        other.round, other.origins = self.round, self.origins
        return other

    def copy_from(self, other: "Operands") -> None:
        for mine, theirs in ((self.frozen, other.frozen), (self.writable, other.writable)):
            if mine.numel():
                mine.copy_(theirs)

    def bind(self) -> Call:
        """The call, with its tensors. They are made once, unless it is the operator's job to reshape them."""
        if self._tensors is None or self.prepared.reshapes_inputs:
            self._tensors = list(map(self.tensor, self.slots))
        return self.call_with(self._tensors)

    def call_with(self, tensors: list[Tensor]) -> Call:
        remaining = iter(tensors)
        return self.prepared.call.map(TensorSpec, lambda _: next(remaining))

    def bytes_of(self, slot: OperandSlot) -> Tensor:
        """Views the memory behind one input, gaps included."""
        return (self.writable if slot.writable else self.frozen).view(torch.uint8)[slot.start : slot.stop]

    def tensor(self, slot: OperandSlot) -> Tensor:
        # A storage of its own keeps the tensor's storage offset as recorded, and its neighbours out of reach.
        buffer, spec = self.writable if slot.writable else self.frozen, slot.spec
        storage = buffer.untyped_storage()[slot.start : slot.stop]
        return buffer.new_empty(0, dtype=torch_value(spec.dtype)).set_(storage, spec.offset, spec.shape, spec.strides)

    def locate(self, tensor: Tensor, likely: OperandSlot | None = None) -> tuple[OperandSlot, int] | None:
        """The input that a tensor shares memory with, and how many elements into it the tensor starts."""
        address = tensor.untyped_storage().data_ptr()
        for slot in chain([likely], self.slots) if likely else self.slots:
            start = (self.writable if slot.writable else self.frozen).data_ptr() + slot.start
            if start <= address < start + slot.stop - slot.start:
                return slot, (address - start) // tensor.element_size() + int(tensor.storage_offset())
        return None

    def fill(self, round: InputRound) -> None:
        """Draws new values. They depend on the round alone."""
        rule = self.prepared.rule
        self._filling = self._filling or self.call_with(list(map(self.tensor, self.slots)))
        draw = round.draw(self.prepared, self._filling)
        self.round, self.origins = round.kind, draw.origins()
        if round.given:
            self._was_given = True
            for tensor, values in zip(draw.unfilled(), round.given, strict=False):
                if tensor.shape == values.shape:  # A rule may have adapted a scratch buffer to another size.
                    draw.assign(tensor, values)
            for tensor in draw.unfilled() if rule.fused else ():  # The gradients of its outputs.
                draw.default(tensor)
            return
        given = [slot for slot in self.slots if slot.spec.data is not None]
        if len(given) < len(self.slots):
            if rule.fill:
                rule.fill(draw)
            for tensor in draw.unfilled():
                draw.default(tensor)
            self.origins = draw.origins()
            self.guessed_integers = rule.general and draw.guessed_integers and not self._was_given
        for slot in given:
            if slot.spec.data:
                values = torch.frombuffer(bytearray(slot.spec.data), dtype=torch.uint8)
                self.bytes_of(slot)[-len(values) :] = values


def poison_free_memory(sizes: Sequence[int], device: torch.device) -> None:
    """The allocator hands out what was freed last, and that may still hold a right answer."""
    blocks = [torch.full((size,), POISON, dtype=torch.uint8, device=device) for size in sizes]
    del blocks
