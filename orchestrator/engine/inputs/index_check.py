"""Makes an index out of range raise an exception on a GPU, where it would be an assert that ends the process."""

import contextlib
import re
from typing import Any

import torch
from torch import Tensor

from orchestrator.notation import mapped
from orchestrator.operators.call import flatten
from orchestrator.platform.torch_compat import OperatorObserver, OpOverload

_INDEXING = re.compile(r"aten\..*(index|embedding|gather|scatter|take|put|nll_loss|margin_loss|unpool|interleave)")
_ASSERTING = re.compile(r"aten\.(_assert_async|multinomial|binary_cross_entropy)\.")  # On values that are no indices.


class IndexCheck(OperatorObserver):
    """Each operator that could assert on a device is first called on the host."""

    def handle(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        if any(isinstance(one, Tensor) and one.is_cuda for one in flatten(args)):
            try_on_host(op, args, kwargs)
        return op(*args, **kwargs)


def try_on_host(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> None:
    """Raises what the host's kernel does. The arguments are left as they are."""
    needs_floats = _ASSERTING.match(str(op))

    def stand_in(tensor: Tensor) -> Tensor:
        if needs_floats or not tensor.is_floating_point():
            return tensor.detach().to("cpu", copy=True)
        # A table may be large, and its values do not matter. The host indexes few types of one byte.
        return torch.empty(tensor.shape, dtype=tensor.dtype if tensor.itemsize > 1 else torch.half, device="cpu")

    if needs_floats or _INDEXING.match(str(op)):
        host_args, host_kwargs = mapped((args, kwargs), Tensor, stand_in)
        with contextlib.suppress(NotImplementedError):  # It has no kernel for the host.
            op(*host_args, **host_kwargs)
