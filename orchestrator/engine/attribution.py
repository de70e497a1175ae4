"""Whether a candidate's own kernels make its result, and how much of its time on the device they take.

Every PyTorch operator that it calls is observed. Memory that changes between two of them was written by its own kernel,
and so is whatever is computed from that. A kernel that is never launched, or whose result is dropped, leaves no trace.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from orchestrator.engine.checking.checker import CaseChecker
from orchestrator.engine.checking.structure import is_readable
from orchestrator.engine.checking.verdict import BLAME_REFERENCE, ReferenceFailed, Verdict
from orchestrator.engine.inputs.operands import POISON, Operands
from orchestrator.engine.inputs.rounds import InputRound
from orchestrator.engine.timing.cupti import Activity, Cupti
from orchestrator.errors import TimerFailed
from orchestrator.operators.call import Call
from orchestrator.operators.draw import Round
from orchestrator.operators.families import ALLOCATORS
from orchestrator.operators.operator import Kernel
from orchestrator.platform import torch_compat
from orchestrator.records import Flag

_NO_WORK = {"_unsafe_view", "set_", "record_stream", "_local_scalar_dense"}
_MOVES = {"copy_", "clone", "_to_copy"}
_OVERWRITES = {"copy_", "fill_", "zero_"}


def attributed(verdict: Verdict, checker: CaseChecker, operands: Operands, candidate: Kernel, shares: bool) -> Verdict:
    """The verdict with `custom_kernel`, and with `shares` on a GPU, with `custom_share`. It changes `operands`."""
    assert checker.facts
    if checker.facts.is_view or not checker.facts.output_elements:
        return verdict

    def traced(kernel: Kernel, running: Any, launched: Callable[[], list[Activity]] = list) -> "_Authorship":
        call, before = operands.bind(), operands.writable.clone()
        trace = _Authorship(call, launched)
        with running, trace:
            result = call.run(kernel)
        trace.conclude([result, *(tensor for name, tensor in call.leaves(Tensor) if name in operands.prepared.written)])
        operands.writable.copy_(before)
        return trace

    reference, share = traced(operands.prepared.call.op, BLAME_REFERENCE), None
    with _launches(shares := shares and operands.frozen.is_cuda) as launched:
        trace = traced(candidate, checker.candidate_running(), launched)
        if not trace.made_result:  # On positive values a ReLU changes nothing, and looks like a copy.
            with contextlib.suppress(ReferenceFailed):
                with BLAME_REFERENCE:
                    operands.fill(InputRound(Round.LARGE, 1, 0))
                traced(operands.prepared.call.op, BLAME_REFERENCE)  # They have to be values that it takes.
                trace = traced(candidate, checker.candidate_running(), launched)
        if trace.made_result and shares:
            launched()
            with checker.candidate_running():  # Unobserved, as it is when it is timed.
                operands.bind().run(candidate)
            if spans := [(one.name in trace.own_kernels, one.end_ns - one.start_ns) for one in launched()]:
                share = sum(ns for is_own, ns in spans if is_own) / max(sum(ns for _, ns in spans), 1)
    repeats_reference = bool(reference.work) and not reference.work - trace.work
    is_custom = trace.made_result and not repeats_reference and share != 0
    verdict = verdict.with_flag(Flag.CALLS_REFERENCE) if repeats_reference else verdict
    return replace(verdict, custom_kernel=is_custom, custom_share=share if is_custom else 0.0)


@contextlib.contextmanager
def _launches(wanted: bool) -> Iterator[Callable[[], list[Activity]]]:
    """Gives a function that lists what the GPU has run since it was last called: nothing, where CUPTI cannot tell."""
    cupti = None
    with contextlib.suppress(TimerFailed, OSError):
        if wanted:
            _cupti().start()
            cupti = _cupti()

    def launched() -> list[Activity]:
        with contextlib.suppress(TimerFailed):
            if cupti:
                torch_compat.wait_for_gpu()
                return cupti.take()
        return []

    try:
        yield launched
    finally:
        if cupti:
            with contextlib.suppress(TimerFailed):
                cupti.stop()


_cupti = cache(Cupti)  # CUPTI keeps its callbacks.


class _Authorship(torch_compat.OperatorObserver):
    def __init__(self, call: Call, launched: Callable[[], list[Activity]]) -> None:
        super().__init__()
        self.work: Counter[tuple[str, int]] = Counter()  # PyTorch's operators, each with the size of its result.
        self.own_kernels: set[int] = set()  # The names of those that ran outside PyTorch's operators.
        self.made_result = False
        self._launched = launched
        self._contents: dict[StorageWeakRef, int | None] = {}  # As PyTorch left them. None is the candidate's work.
        self._computed: set[int] = set()  # The checksums of PyTorch's own results.
        self._note([tensor for _, tensor in call.leaves(Tensor)], is_own=False)
        launched()

    def handle(self, op: torch_compat.OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        name = torch_compat.base_name(op)
        if op.namespace != "aten":  # A custom operator may only wrap PyTorch's.
            with self:
                return torch_compat.call_device_kernel(op, args, kwargs, _tensors([args, kwargs]))
        if op.is_view or name in _NO_WORK or _is_capturing():
            return op(*args, **kwargs)
        self._note_launches()
        is_factory = name.endswith("_like") or name.startswith("new_") or not _tensors(args)
        read = [] if is_factory else _tensors([args, {**kwargs, "out": None}])
        if name in _OVERWRITES and args[0].nbytes == args[0].untyped_storage().nbytes():
            read = read[1:]
        own = [self._is_own(tensor) for tensor in read]
        result = op(*args, **kwargs)
        made = _tensors(result)
        for tensor in made if name in ALLOCATORS else ():  # It may hold the right answer already.
            _bytes_of(tensor).fill_(POISON)
        self._note([tensor for tensor, is_own in zip(read, own, strict=True) if not is_own], is_own=False)
        self._note(made, any(own))
        if made and not is_factory and name != "copy_":  # Triton's interpreter copies each argument back.
            self.work[name.removesuffix("_"), made[0].numel()] += 1
            if name not in _MOVES:
                self._computed.update(filter(None, (self._contents[_key(tensor)] for tensor in made)))
        self._launched()
        return result

    def conclude(self, results: list[Any]) -> None:
        self._note_launches()
        self.made_result = any(map(self._is_own, _tensors(results)))

    def _note_launches(self) -> None:
        self.own_kernels.update(one.name for one in self._launched() if one.name)

    def _note(self, tensors: list[Tensor], is_own: bool) -> None:
        self._contents |= {_key(tensor): None if is_own else _checksum(tensor) for tensor in tensors}

    def _is_own(self, tensor: Tensor) -> bool:
        """Memory that PyTorch was not seen to make, such as a weight or a result of `torch.compile`, is not."""
        if _key(tensor) not in self._contents:
            return False
        if (left := self._contents[_key(tensor)]) is None:
            return True
        return (now := _checksum(tensor)) != left and now not in self._computed  # A mere copy is no work.


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, dict | list | tuple):
        return [one for item in (value.values() if isinstance(value, dict) else value) for one in _tensors(item)]
    is_dense = isinstance(value, Tensor) and value.layout is torch.strided and not value.is_meta and value.numel()
    return [value] if is_dense and (isinstance(value, torch.nn.Parameter) or is_readable(value)) else []


def _key(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _bytes_of(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _checksum(tensor: Tensor) -> int:
    """Of all of its storage."""
    raw = _bytes_of(tensor)
    whole = len(raw) // 8 * 8
    words = raw[:whole].view(torch.int64)
    return hash((int(words.sum()), int(words[::3].sum()), *raw[whole:].tolist()))
