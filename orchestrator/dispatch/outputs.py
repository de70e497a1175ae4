"""The check lets a kernel choose its outputs' strides. A model does not: its next `view` may rest on eager's."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from orchestrator.notation import mapped
from orchestrator.operators.call import Call
from orchestrator.operators.draw import span
from orchestrator.operators.operator import Kernel
from orchestrator.platform import torch_compat


def eager_result(eager: Kernel, call: Call, written: Collection[str]) -> Any:
    """Runs eager with copies of the arguments that it writes, so that the kernel can still take the call."""
    on_copies = Call(call.operator, list(call.args), dict(call.kwargs))
    for name in written:
        if call[name] is not None:
            on_copies[name] = mapped(call[name], Tensor, _copy_of)
    return on_copies.run(eager)


def same_layout(got: Any, wanted: Any, call: Call) -> bool:
    """Whether a kernel's result can stand in for eager's, given that its values are right."""
    if isinstance(got, list | tuple) and isinstance(wanted, list | tuple):
        return len(got) == len(wanted) and all(same_layout(*pair, call) for pair in zip(got, wanted, strict=True))
    if not (isinstance(got, Tensor) and isinstance(wanted, Tensor)):
        # The check lets a kernel leave out an output that is masked or unspecified.
        return got is None or wanted is None or got == wanted
    if _is_written_argument(got, call):
        return True
    if not (got.numel() and wanted.numel() and got.layout is wanted.layout is torch.strided):
        return True
    return _layout(got) == _layout(wanted)


def with_eager_layout(got: Any, wanted: Any, call: Call) -> Any:
    """Eager's outputs, except for those that are the call's own arguments, which the kernel has written."""
    if isinstance(wanted, list | tuple):
        return type(wanted)(with_eager_layout(*pair, call) for pair in zip(got, wanted, strict=True))
    return got if _is_written_argument(got, call) else wanted


def _layout(tensor: Tensor) -> tuple[object, ...]:
    """The keys show a lazy conjugate and an inference tensor. The stride of a dimension of size 1 addresses nothing."""
    strides = [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    return tensor.dtype, strides, tensor.storage_offset(), torch_compat.dispatch_keys(tensor)


def _is_written_argument(output: Any, call: Call) -> bool:
    return any(output is tensor and call.operator.parameters[name].written for name, tensor in call.leaves(Tensor))


def _copy_of(tensor: Tensor) -> Tensor:
    """Copies a tensor with the same strides, even where they leave gaps or overlap."""
    return tensor.as_strided((span(tensor),), (1,)).clone().as_strided(tensor.shape, tensor.stride())
