"""Calls the candidate again on the same values, to see whether it repeats, and whether it minds its stream."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from orchestrator import compat
from orchestrator.checking import structure, tolerance
from orchestrator.checking.reference import ReferenceFacts
from orchestrator.inputs.operands import Operands, poison_free_memory
from orchestrator.operators.operator import Kernel

Running = Callable[[], contextlib.AbstractContextManager[None]]

_CYCLES_PER_US = 2000  # No GPU's clock is much faster, and a slower one only waits longer.
_MAX_HOLD_US = 50_000


@dataclass(frozen=True)
class Answer:
    """What one call returned and wrote, as its caller first saw it."""

    result: Any
    outputs: list[Tensor]
    written: Tensor
    host_us: float

    def is_identical_to(self, other: "Answer") -> bool:
        pairs = zip([*self.outputs, self.written], [*other.outputs, other.written], strict=False)
        return all(a.shape == b.shape and tolerance.identical(*map(tolerance.real, (a, b))) for a, b in pairs)


def plain_answer(operands: Operands, kernel: Kernel, running: Running = contextlib.nullcontext) -> Answer:
    """The inputs are left as they were."""
    before, call = operands.writable.clone(), operands.bind()
    with running():
        started = time.perf_counter()
        result = call.run(kernel)
        host_us = (time.perf_counter() - started) * 1e6
    answer = Answer(result, _created(operands, result), operands.writable.clone(), host_us)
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
    compat.wait_for_gpu()
    with running(), torch.cuda.stream(stream):
        poison_free_memory(facts.created_bytes, operands.frozen.device)
        compat.spin(int(min(1.5 * host_us + 150, _MAX_HOLD_US) * _CYCLES_PER_US))
        operands.copy_from(values)
        result = call.run(kernel)
        outputs = _created(operands, result)
        seen, written = [output.clone() for output in outputs], operands.writable.clone()
    for output, early in zip(outputs, seen, strict=True):
        if not tolerance.identical(*map(tolerance.real, (output, early))):
            output.copy_(early)
    operands.writable.copy_(values.writable)
    return Answer(result, outputs, written, host_us)


def _created(operands: Operands, result: Any) -> list[Tensor]:
    found = structure.outputs(result, structure.ignored_outputs(operands, operands.bind())).values()
    return [
        one for one in found if isinstance(one, Tensor) and one.layout is torch.strided and not operands.locate(one)
    ]
