"""Calls the candidate again on the same values, to see whether it repeats, and whether it minds its stream."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from orchestrator.engine.checking import error_bound, structure
from orchestrator.engine.checking.reference import ReferenceFacts
from orchestrator.engine.inputs.operands import Operands, poison_free_memory
from orchestrator.operators.call import Call
from orchestrator.operators.operator import Kernel
from orchestrator.platform import torch_compat

Running = Callable[[], contextlib.AbstractContextManager[None]]

_CYCLES_PER_US = 2000  # No GPU's clock is much faster, and a slower one only waits longer.
_MAX_HOLD_US = 50_000


@dataclass(frozen=True)
class Answer:
    """What one call returned and wrote, as its caller first saw it."""

    call: Call  # Its tensors are as the kernel left them.
    result: Any
    outputs: list[Tensor]
    written: Tensor
    host_us: float

    def is_identical_to(self, other: "Answer") -> bool:
        ours, theirs = [*self.outputs, self.written], [*other.outputs, other.written]
        return len(ours) == len(theirs) and all(map(_are_identical, ours, theirs))


def plain_answer(operands: Operands, kernel: Kernel, running: Running, facts: ReferenceFacts) -> Answer:
    """The inputs are left as they were."""
    before, call = operands.writable.clone(), operands.bind()
    with running():
        started = time.perf_counter()
        result = call.run(kernel)
        host_us = (time.perf_counter() - started) * 1e6
    answer = Answer(call, result, _created(operands, result, facts), operands.writable.clone(), host_us)
    operands.writable.copy_(before)
    return answer


def answer_on_stream(
    operands: Operands,
    kernel: Kernel,
    running: Running,
    stream: torch.cuda.Stream,
    facts: ReferenceFacts,
    host_us: float,
) -> Answer:
    """The inputs arrive on the stream only after the call has been launched, and its outputs are read there at once.

    Work on any other stream that does not wait for this one sees zeros. Work that this one does not wait for is late.
    """
    values, call = operands.clone(), operands.bind()
    for buffer in (operands.frozen, operands.writable):
        buffer.zero_()
    torch_compat.wait_for_gpu()
    with running(), torch.cuda.stream(stream):
        poison_free_memory(facts.created_bytes, operands.frozen.device)
        torch_compat.spin(int(min(1.5 * host_us + 150, _MAX_HOLD_US) * _CYCLES_PER_US))
        operands.copy_from(values)
        result = call.run(kernel)
        outputs = _created(operands, result, facts)
        seen, written = [output.clone() for output in outputs], operands.writable.clone()
    for output, early in zip(outputs, seen, strict=True):
        if not _are_identical(output, early):
            with torch.inference_mode(output.is_inference()), torch.no_grad():
                output.copy_(early)
    operands.writable.copy_(values.writable)
    return Answer(call, result, outputs, written, host_us)


def _created(operands: Operands, result: Any, facts: ReferenceFacts) -> list[Tensor]:
    ignored = structure.ignored_outputs(operands, operands.bind())
    found = structure.repeated_outputs(result, facts.output_kinds, ignored)
    dense = [one for one in found.values() if isinstance(one, Tensor) and one.layout is torch.strided]
    return [one for one in dense if not operands.locate(one)]


def _are_identical(one: Tensor, other: Tensor) -> bool:
    is_alike = (one.shape, one.dtype) == (other.shape, other.dtype)
    return is_alike and error_bound.identical(error_bound.real(one), error_bound.real(other))
