"""Whether a live call is the call that a sweep checked. This is the only definition, and it lists what is safe.

A sweep calls a kernel with ordinary dense tensors on one device, in memory of their own, with no PyTorch mode or
transform active. A call that differs from that in any way stays eager, as does one whose arguments match no case.

fast_path.cpp decides nothing. It caches the router's decisions, under a key that must hold every fact read here.
"""

from collections.abc import Iterable
from dataclasses import replace
from enum import StrEnum
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from orchestrator import notation
from orchestrator.analysis.forecast.routing import Offer
from orchestrator.notation import Arguments, TensorSpec
from orchestrator.operators import specs
from orchestrator.operators.aten import AtenOperator
from orchestrator.operators.call import Call, flatten
from orchestrator.operators.draw import span
from orchestrator.operators.migration import current_arguments
from orchestrator.platform import torch_compat

_SCALAR_TYPES = frozenset({type(None), bool, int, float, complex, str, torch.dtype, torch.layout, torch.memory_format})
_ALIGNMENT = 16  # Bytes. A row records a tensor's distance from a multiple of this.


class Miss(StrEnum):
    """Why a call stayed eager. Each follows a number of calls."""

    NOT_MEASURED = "not in the runs"
    NO_GAIN = "not passed, or not faster"
    UNUSUAL_ARGUMENT = "with a conjugate or negated view, a tensor subclass, or another argument that no row describes"
    OTHER_DEVICE = "on another device"
    OVERLAP = "that write to memory which another argument shares"
    TRANSFORM = "under a PyTorch mode or transform"
    NEEDS_AUTOGRAD = "that autograd must follow through the operator's parts"
    DEFAULT_DTYPE = "with a default dtype other than float32"
    NOT_DETERMINISTIC = "that had to be deterministic"
    OTHER_LAYOUT = "with another layout than eager's"
    DECLINED = "that the kernel declined"
    RAISED = "on whose first call the kernel raised"
    BUSY = "while another thread was inside a kernel"
    NOT_CAPTURABLE = "that a graph cannot capture"
    NOT_WARMED_UP = "first seen inside a graph capture"
    TOO_MANY = "past the limit on layouts"


class Settings(NamedTuple):
    """The settings that a decision depends on. A program may change them between any two calls."""

    deterministic: bool
    cudnn: bool  # This and the rest can change the layout of eager's result.
    autocast: torch.dtype | None
    inference: bool

    @classmethod
    def now(cls, device: torch.device) -> "Settings":
        cudnn = torch.backends.cudnn
        deterministic = torch.are_deterministic_algorithms_enabled() or cudnn.deterministic
        autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
        return cls(deterministic, cudnn.enabled, autocast, torch.is_inference_mode_enabled())


class Eligibility:
    """For the calls of one operator."""

    def __init__(self, operator: AtenOperator, device: torch.device, offers: Iterable[Offer]) -> None:
        self._operator, self._device = operator, device
        self._ordinary_keys = ordinary_dispatch_keys()
        op, key = operator.overload, device.type.upper()
        self._is_composite = torch_compat.is_composite(op, key)
        # Autograd then follows the operators that eager's kernel calls.
        self.has_no_derivative = self._is_composite or not torch_compat.has_kernel(op, "Autograd", f"Autograd{key}")
        in_schema = [name for name, parameter in operator.parameters.items() if parameter.written]
        self.uncounted_writes = [] if torch_compat.has_kernel(op, "ADInplaceOrView") else in_schema
        rule = operator.rule()
        written = {*in_schema, *rule.scratch}
        for offer in offers if rule.mutates else ():
            written.update(rule.mutates(Call(operator, *arguments_of_row(offer))))  # type: ignore[misc]
        self.written = sorted(written)

    def why_not(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Miss | None:
        """Why the call must stay eager, whatever its shapes are. With None it may go to the kernel of its case."""
        values = flatten([*args, *kwargs.values()])
        tensors = [value for value in values if isinstance(value, Tensor)]
        others = [value for value in values if not isinstance(value, Tensor) and type(value) not in _SCALAR_TYPES]
        ordinary = all(torch_compat.dispatch_keys(tensor) in self._ordinary_keys for tensor in tensors)
        if not (tensors and ordinary and all(isinstance(value, torch.device) for value in others)):
            return Miss.UNUSUAL_ARGUMENT
        if not self._all_on_the_device([*(tensor.device for tensor in tensors), *others]):
            return Miss.OTHER_DEVICE
        if torch_compat.is_under_transform():
            return Miss.TRANSFORM
        if torch.get_default_dtype() is not torch.float32:
            return Miss.DEFAULT_DTYPE
        if (self._is_composite and self.written) or (self.has_no_derivative and any(map(_is_differentiated, tensors))):
            return Miss.NEEDS_AUTOGRAD
        if self.written and self._writes_shared_memory(args, kwargs, tensors):
            return Miss.OVERLAP
        return None

    def _all_on_the_device(self, devices: list[torch.device]) -> bool:
        """Whether all are our device. It must be the current GPU too, since kernels launch there."""
        ours = self._device
        if ours.type == "cuda" and torch_compat.current_gpu() != ours.index:
            return False
        return all(device.type == ours.type and device.index in (None, ours.index) for device in devices)

    def _writes_shared_memory(self, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor]) -> bool:
        call, extents = Call(self._operator, list(args), kwargs), list(map(_extent, tensors))
        for written in flatten([call[name] for name in self.written]):
            if isinstance(written, Tensor):
                start, end = _extent(written)
                overlapping = sum(max(start, other_start) < min(end, other_end) for other_start, other_end in extents)
                if overlapping > 1:  # It overlaps itself.
                    return True
        return False

    def case_key(self, arguments: Arguments) -> str:
        """The same text, whether an argument was given by position or by name, and whether a default was left out."""
        positional, keywords = arguments
        parameters = self._operator.parameters
        named = dict(zip(parameters, positional, strict=False)) | keywords
        given = {name: value for name, value in named.items() if repr(value) != repr(parameters[name].default)}
        return notation.spell(([], given))


def arguments_of_row(offer: Offer) -> Arguments:
    positional, keywords = notation.parse(offer.args)
    return current_arguments(offer.op, positional), keywords


def arguments_of_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
    """Puts an eligible call into the notation. It is None if that has no words for it, as for a rare dtype."""
    try:
        return specs.described_call(args, kwargs, _spec_of)
    except ValueError:
        return None


@cache
def ordinary_dispatch_keys() -> frozenset[int]:
    """The key sets of ordinary tensors. Conjugate, negated, sparse, nested and subclassed ones all have others."""
    return frozenset(
        torch_compat.dispatch_keys_of_new_tensor(device_type, inference)
        for device_type in ("CPU", "CUDA")
        for inference in (False, True)
    )


def _spec_of(tensor: Tensor) -> TensorSpec:
    """Describes a tensor with its offset from an aligned address, since its storage may start anywhere."""
    offset, rest = divmod(tensor.data_ptr() % _ALIGNMENT, tensor.itemsize)
    if rest:
        raise ValueError("its elements are not aligned")
    return replace(specs.spec_of(tensor), offset=offset)


def _extent(tensor: Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    return start, start + span(tensor) * tensor.itemsize


def _is_differentiated(tensor: Tensor) -> bool:
    return (tensor.requires_grad and torch.is_grad_enabled()) or unpack_dual(tensor).tangent is not None
