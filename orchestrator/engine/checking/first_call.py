"""Watches a candidate's first call: poisons what it allocates, and notes which PyTorch operators it calls."""

from typing import Any

import torch
from torch import Tensor

from orchestrator.engine.checking.verdict import Incorrect
from orchestrator.engine.inputs.operands import GUARD_BYTES, POISON
from orchestrator.operators.families import ALLOCATORS
from orchestrator.operators.operator import Operator
from orchestrator.platform.torch_compat import OperatorObserver, OpOverload, base_name, wait_for_gpu
from orchestrator.records import Flag

_NO_WORK = {"_unsafe_view", "set_", "resize_", "record_stream", "_local_scalar_dense"}
_MAX_GUARDED = 16  # they are kept alive until the call ends, and an autotuner allocates without end


class FirstCallMonitor(OperatorObserver):
    def __init__(self, output_sizes: frozenset[int]) -> None:
        super().__init__()
        self._called: set[str] = set()  # the aten operators that did work, without overload or in-place underscore
        self._output_sizes = output_sizes
        self._guarded: list[tuple[Tensor, int]] = []

    def handle(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        if op.namespace == "aten" and base_name(op) in ALLOCATORS:
            return self._poisoned(result)
        if not (op.is_view or base_name(op) in _NO_WORK or torch.Tag.inplace_view in op.tags):
            self._called.add(f"{op.namespace}.{base_name(op).removesuffix('_')}")
        return result

    def _poisoned(self, tensor: Tensor) -> Tensor:
        if tensor.layout is not torch.strided or tensor.is_meta or not tensor.numel():
            return tensor
        storage = tensor.untyped_storage()
        size = storage.nbytes()
        guarded = tensor.numel() in self._output_sizes and len(self._guarded) < _MAX_GUARDED
        if guarded:
            storage.resize_(0)  # so that growing it copies nothing
            storage.resize_(size + GUARD_BYTES)
        raw = tensor.new_empty(0, dtype=torch.uint8).set_(storage).fill_(POISON)
        if raw.is_cuda:
            wait_for_gpu()  # The poison must not overwrite what a kernel on another stream has already written.
        if guarded:
            self._guarded.append((raw, size))
        return tensor

    def flags(self, operator: Operator, interpreted: bool) -> list[Flag]:
        """Says how far the candidate leaned on PyTorch."""
        called = self._called - ({"aten.copy"} if interpreted else set())  # The interpreter copies each argument back.
        if operator.name.rpartition(".")[0].removesuffix("_") in called:
            return [Flag.CALLS_REFERENCE]
        return [Flag.USES_TORCH] if any(name.startswith("aten.") for name in called) else []

    def require_guards_intact(self) -> None:
        guarded, self._guarded = self._guarded, []
        for raw, size in guarded:
            if raw.untyped_storage().nbytes() == size + GUARD_BYTES and raw[size:].min() != POISON:
                raise Incorrect(f"the candidate wrote out of bounds, past the end of a buffer of {size:,} bytes")
