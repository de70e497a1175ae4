"""Runs a widened reference as a sound kernel for half-precision inputs would, to learn how far such a kernel errs.

That kernel keeps its sums in f32. It rounds what it gives to tensor cores, and what it saves for the backward pass.
"""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from orchestrator.engine.checking.emulation import FACTORS
from orchestrator.engine.inputs.dataflow import StorageTable, name_of
from orchestrator.operators.aten import aten_operator
from orchestrator.operators.call import Call, flatten, mapped
from orchestrator.operators.narrow import is_narrow
from orchestrator.platform.torch_compat import OperatorObserver, OpOverload, base_name, in_backward_pass, without_modes

ROUNDING = {"round", "floor", "ceil", "trunc"}
# A value is multiplied by one of these before it is rounded, and divided afterwards, so that each run errs anew.
# A row's error may come from one rounding, and twelve runs make it unlikely that this is small in them all.
SCALES = (1.37, 0.73, 1.19, 0.61, 1.07, 0.83, 1.29, 0.67, 1.13, 0.91, 1.41, 0.79)
_QUOTIENT_ERROR = 4 * 2.0**-23  # Of a quotient taken in f32 by way of a reciprocal.


class LowPrecision(OperatorObserver):
    """Use one for all the runs on a set of inputs: from the first it learns whether the reference scales a product.

    If so, a kernel may fold that scale into a factor before rounding it. If not, factors that are exact stay so.
    """

    def __init__(self, dtype: torch.dtype | None, output_sizes: Collection[int]) -> None:
        """With no `dtype` nothing is rounded, and only quantisation is emulated."""
        super().__init__()
        self._dtype, self._output_sizes = dtype, output_sizes
        self.has_effect = self.scales_a_product = False
        self.stored_sizes: Collection[int] = ()  # The result of a product with so many elements is rounded too.

    def run(self, scale: float, gain: float, compute: Callable[[Call], Any], call: Call) -> Any:
        """`scale` is one of `SCALES`, and every rounding error is multiplied by `gain`."""
        self._scale, self._gain = scale, gain
        self._inputs, self._products = StorageTable(False), StorageTable(False)  # A sum of products is one too.
        for _, tensor in call.leaves(Tensor):
            self._inputs[tensor] = True
        self._has_product, self._folds_scale = False, self.scales_a_product
        with sdpa_kernel(SDPBackend.MATH), self._saving_rounded_outputs(), self:
            return compute(call)

    def handle(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        name = name_of(op)
        if _quantises(name, args, kwargs):
            self.has_effect = True
            return self._quantised(op, args, kwargs)
        if self._dtype is None or op.is_view:
            return op(*args, **kwargs)
        if factors := FACTORS.get(name):
            call = Call(aten_operator(op), list(args), dict(kwargs))
            for factor in factors:
                call[factor] = self._factor(call[factor])
            self._has_product = self.has_effect = True
            return self._noted_as_product(mapped(call.run(op), Tensor, self._stored))
        result = op(*args, **kwargs)
        tensors = [one for one in args if isinstance(one, Tensor) and one.layout is torch.strided]
        takes_product = any(self._products[one] for one in tensors)
        self.scales_a_product |= takes_product and name in ("mul", "div", "_safe_softmax")
        if _is_outer_product(name, tensors, result):  # A chunked kernel makes one matrix product of many of these.
            self._has_product = self.has_effect = True
            return self._noted_as_product(op(*map(self._factor, tensors)))
        if name == "_softmax_backward_data" or (self._has_product and in_backward_pass()):
            self.has_effect = True
            return self._in_backward_pass(name, args, result)
        return self._noted_as_product(result) if takes_product and name in ("add", "clone", "_to_copy") else result

    def _quantised(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """Values at the very edge of a step go to one side of it in some runs, and to the other in the rest."""
        factor = 1 + _QUOTIENT_ERROR if self._scale > 1 else 1 - _QUOTIENT_ERROR
        moved = args[0].mul_(factor) if base_name(op).endswith("_") else args[0] * factor
        return op(moved, *args[1:], **kwargs)

    def _in_backward_pass(self, name: str, args: Any, result: Any) -> Any:
        """As in attention, a row's sum may come from rounded values, and not from the terms that it cancels."""
        if name == "sum":
            return self._rounded(result)
        if name == "_softmax_backward_data":
            gradient, probabilities, dim = args[:3]
            total = (terms := gradient * probabilities).sum(dim, keepdim=True)
            error = total - self._rounded(total)
            if self._has_product:
                return result + probabilities * error
            # Liger's softmax stays in half precision here, where `tl.sum` rounds at each level of its tree.
            error += (terms - self._rounded(terms)).sum(dim, keepdim=True) * math.log2(2 * terms.size(dim)) ** 0.5
            return self._rounded(result + probabilities * error)
        return result

    def _factor(self, tensor: Tensor) -> Tensor:
        if self._folds_scale or not tensor.is_floating_point():
            return self._rounded(tensor)
        if self._inputs[tensor]:
            return tensor
        return tensor.where(tensor.to(self._dtype) == tensor, self._rounded(tensor))

    def _stored(self, product: Tensor) -> Tensor:
        return self._rounded(product) if product.numel() in self.stored_sizes else product

    def _rounded(self, tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point() or tensor.itemsize <= 2:
            return tensor
        rounded = (tensor * self._scale).to(self._dtype).to(tensor.dtype).div_(self._scale)
        return rounded if self._gain == 1 else tensor.lerp(rounded, self._gain)

    def _noted_as_product(self, result: Any) -> Any:
        for one in flatten(result):
            self._products[one] = True
        return result

    @contextlib.contextmanager
    def _saving_rounded_outputs(self) -> Iterator[None]:
        def save(tensor: Tensor) -> Tensor:
            if self._dtype is None or tensor.numel() not in self._output_sizes:
                return tensor.detach()
            self.has_effect, exact = True, tensor.detach()
            with without_modes():  # The wider run would undo the casts.
                return exact.where(exact.to(self._dtype) == exact, self._rounded(exact))

        with torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
            yield


class HalfProducts(OperatorObserver):
    """Finds the sizes of the products whose results the reference itself keeps in half precision."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes = set[int]()

    def run(self, compute: Callable[[Call], Any], call: Call) -> Any:
        with self:
            return compute(call)

    def handle(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        if name_of(op) in FACTORS:
            self.sizes |= {one.numel() for one in flatten(result) if isinstance(one, Tensor) and one.itemsize == 2}
        return result


def _quantises(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    rounds = name in ROUNDING or (name == "_to_copy" and is_narrow(kwargs.get("dtype") or args[0].dtype))
    return rounds and args[0].is_floating_point() and args[0].itemsize > 2


def _is_outer_product(name: str, factors: list[Tensor], result: Any) -> bool:
    return name == "mul" and len(factors) == 2 and all(1 < one.numel() < result.numel() for one in factors)
