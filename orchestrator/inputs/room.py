"""How much memory a call's results take, found without making them: on the meta device, which has only shapes."""

import contextlib
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from orchestrator.compat import OperatorObserver, OpOverload
from orchestrator.inputs.prepare import PreparedCall
from orchestrator.notation import TensorSpec
from orchestrator.operators import specs
from orchestrator.operators.call import flatten

_ALWAYS_FITS = 2**24  # In elements. The meta device takes seconds to load, so it is spared such cases.


@dataclass(frozen=True)
class Growth:
    output_elements: int = 0  # Of all the outputs that are new memory.
    working_elements: int = 0  # The most that a chain holds at once: weights, intermediates and outputs.


def growth_of(prepared: PreparedCall) -> Growth:
    """An operator whose shapes depend on its values tells as much as it had made until then."""
    if not prepared.sketch and _most_elements(prepared) <= _ALWAYS_FITS:
        return Growth()
    outputs, ledger = 0, _Ledger()
    with contextlib.suppress(Exception), torch.device("meta"):
        if prepared.sketch:
            with ledger:
                result = prepared.sketch()
        else:
            call = prepared.call.map(TensorSpec, specs.on_meta)
            if "device" in call:
                call["device"] = torch.device("meta")
            result = call.run(call.op)
        outputs = sum(_elements(one) for one in flatten(result) if isinstance(one, Tensor))
    return Growth(outputs, ledger.peak)


def _most_elements(prepared: PreparedCall) -> float:
    """No result is larger than the product of all the sizes and numbers in its call, or than that one's square."""
    call = prepared.call
    tensors = [max(spec.numel, 1) for _, spec in call.leaves(TensorSpec)]
    numbers = [abs(number) for kind in (int, float) for _, number in call.leaves(kind) if 0 < abs(number) < math.inf]
    factors = [*tensors, *(max(number, 1 / number) for number in numbers)]
    return math.prod(map(float, [*factors, *factors] if len(factors) == 1 else factors))


def _elements(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.itemsize if tensor.layout is torch.strided else 0


class _Ledger(OperatorObserver):
    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._alive: dict[StorageWeakRef, int] = {}

    def handle(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        if not op.is_view:
            self._alive = {storage: size for storage, size in self._alive.items() if not storage.expired()}
            for tensor in flatten(result):
                if isinstance(tensor, Tensor) and tensor.layout is torch.strided:
                    self._alive[StorageWeakRef(tensor.untyped_storage())] = _elements(tensor)
            self.peak = max(self.peak, sum(self._alive.values()))
        return result
