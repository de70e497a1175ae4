"""Makes an index out of range raise an exception on a GPU, where it would be an assert that ends the process."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from orchestrator.notation import mapped
from orchestrator.operators.call import flatten
from orchestrator.platform import torch_compat
from orchestrator.platform.torch_compat import OperatorObserver, OpOverload

_ASSERTING = ("_assert_async", "multinomial", "binary_cross_entropy")  # These assert on values that are no indices.


class IndexCheck(OperatorObserver):
    """Each operator that takes indices on a device is first called on the host, with copies of its arguments."""

    def handle(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = [one for one in flatten([args, *kwargs.values()]) if isinstance(one, Tensor)]
        if any(one.is_cuda for one in tensors) and may_assert(op, tensors):
            copies = mapped((args, kwargs), Tensor, lambda tensor: tensor.detach().to("cpu", copy=True))
            host_args, host_kwargs = mapped(copies, torch.device, lambda _: torch.device("cpu"))
            with contextlib.suppress(NotImplementedError):  # It has no kernel for the host.
                op(*host_args, **host_kwargs)
        return op(*args, **kwargs)


def may_assert(op: OpOverload, tensors: list[Tensor]) -> bool:
    takes_indices = any(one.dtype in (torch.int32, torch.int64) for one in tensors)
    is_harmless = op.is_view or torch.Tag.pointwise in op.tags
    return (takes_indices and not is_harmless) or torch_compat.base_name(op) in _ASSERTING
