"""Real arguments, described in the terms of the notation."""

from collections.abc import Callable
from typing import Any

import torch

from orchestrator import notation
from orchestrator.notation import Symbol, TensorSpec


def spec_of(tensor: torch.Tensor) -> TensorSpec:
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise ValueError("a sparse or nested tensor cannot be written as a row")
    shape, stride = tuple(tensor.shape), tensor.stride()
    # Of where a tensor starts, only its distance from a 16-byte boundary can matter to a kernel.
    offset = int(tensor.storage_offset()) % max(16 // tensor.element_size(), 1)
    plain = stride == notation.contiguous_strides(shape)
    return TensorSpec(shape, described(tensor.dtype).name, None if plain else stride, offset)


def on_meta(spec: TensorSpec) -> torch.Tensor:
    """A tensor with no values, which takes no memory."""
    dtype = torch_value(spec.dtype)
    return torch.empty_strided(spec.shape, spec.strides, dtype=dtype, device="meta")


def described(value: Any, describe_tensor: Callable[[torch.Tensor], TensorSpec] = spec_of) -> Any:
    """Puts an argument into the notation's terms. Raises ValueError for what the notation cannot say."""
    if isinstance(value, torch.Tensor):
        return describe_tensor(value)
    if isinstance(value, list | tuple):
        return [described(item, describe_tensor) for item in value]
    if isinstance(value, torch.dtype) and (name := notation.short_dtype(str(value))):
        return Symbol(name)
    if isinstance(value, torch.layout | torch.memory_format):
        return Symbol(str(value).removeprefix("torch."))
    if isinstance(value, torch.device):  # "cuda" stands for whichever device the sweep runs on.
        return "cpu" if value.type == "cpu" and torch.cuda.is_initialized() else "cuda"
    if isinstance(value, torch.Generator):
        return None
    if value is None or type(value) in (bool, int, float, complex, str, TensorSpec, Symbol):
        return value
    raise ValueError(f"{value!r} cannot be written as a row")


def described_call(
    args: Any, kwargs: dict[str, Any], describe_tensor: Callable[[torch.Tensor], TensorSpec] = spec_of
) -> notation.Arguments:
    return described(args, describe_tensor), {name: described(one, describe_tensor) for name, one in kwargs.items()}


def torch_value(name: str) -> Any:
    """The dtype, layout or memory format that the notation gives this name."""
    return getattr(torch, notation.DTYPES[name][0] if name in notation.DTYPES else name)
