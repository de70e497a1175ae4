"""How much memory a call's results take, found without making them: on the meta device, which has only shapes."""

import contextlib
import math
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from orchestrator.engine.inputs.prepared_call import PreparedCall
from orchestrator.notation import TensorSpec
from orchestrator.operators.call import Call, flatten
from orchestrator.operators.families import family
from orchestrator.platform.torch_compat import OperatorObserver, OpOverload

_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")
_NEVER_LARGER = ("softmax", "norm", "reduction")  # These families make no output larger than an input.


@dataclass(frozen=True)
class Growth:
    output_elements: int = 0  # Of all the outputs that are new memory.
    working_elements: int = 0  # The most that a problem holds at once: weights, intermediates and outputs.


def growth_of(prepared: PreparedCall, fitting: float) -> Growth:
    """Estimates the memory that a call takes beyond its inputs.

    The meta device takes seconds to load, so it is spared a result that is sure to be under `fitting` elements.
    """
    call = prepared.call
    if call.operator.is_pending:  # Its arguments say nothing of its weights and intermediates.
        with _Ledger() as ledger:
            outputs = _output_elements(call)
        return Growth(outputs, ledger.peak)
    return Growth(_output_elements(call)) if _most_elements(prepared) > fitting else Growth()


def _output_elements(call: Call) -> int:
    """0 for a call that cannot run on the meta device, such as one whose shapes depend on its values."""
    with contextlib.suppress(Exception), torch.device("meta"):
        result = call.operator.run_on_meta(call)
        return sum(_elements(one) for one in flatten(result) if isinstance(one, Tensor))
    return 0


def returns_to_host(prepared: PreparedCall) -> bool:
    """Whether a call on a GPU's worker makes its results on the host: it names the CPU, or has no device to follow."""
    named = [device for _, device in prepared.call.leaves(torch.device)]
    if named:
        return any(device.type == "cpu" for device in named)
    return not any(prepared.call.leaves(TensorSpec))


def _most_elements(prepared: PreparedCall) -> float:
    call = prepared.call
    kind = family(call.operator.name)
    shapes = [[max(size, 1) for size in spec.shape] or [1] for _, spec in call.leaves(TensorSpec)]
    tensors = list(map(math.prod, shapes))
    if kind in ("pointwise", "activation") or torch.Tag.pointwise in getattr(call.op, "tags", ()):
        return math.prod(map(max, zip_longest(*map(reversed, shapes), fillvalue=1)))
    if kind in _NEVER_LARGER:
        return max(tensors, default=0)
    if call.operator.base_name in _PRODUCTS and len(shapes) > 1 and not call.kwargs:
        return math.prod(shapes[-2][:-1]) * shapes[-1][-1]
    # No other result is larger than the product of all the sizes and numbers in its call, or than a lone one's square.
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
