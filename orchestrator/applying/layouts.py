"""The check lets a kernel choose its outputs' strides. A model does not: its next `view` may rest on eager's."""

from typing import Any

import torch
from torch import Tensor

from orchestrator.compat import OpOverload
from orchestrator.notation import span_of
from orchestrator.operators.call import flatten, mapped

Strides = tuple[int, ...] | None  # None is for an output that is no tensor, or is empty.


def eager_strides(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device) -> list[Strides]:
    """Runs eager on copies, with routing paused. A graph would keep that call, so in a capture they are inferred."""
    capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def copy(tensor: Tensor) -> Tensor:
        return _copy_of(tensor, "meta" if capturing else tensor.device)

    random = torch.Tag.nondeterministic_seeded in op.tags and not capturing
    kwargs = {name: value for name, value in kwargs.items() if not isinstance(value, torch.Generator)}
    with torch.random.fork_rng([device] if device.type == "cuda" else [], enabled=random):
        return list(map(_strides_of, flatten(op(*mapped(args, Tensor, copy), **mapped(kwargs, Tensor, copy)))))


def has_strides(result: Any, wanted: list[Strides]) -> bool:
    return all(_agree(output, strides) for output, strides in zip(flatten(result), wanted, strict=True))


def with_strides(result: Any, wanted: list[Strides]) -> Any:
    """The result, with a copy in the place of each output that lies otherwise than eager's."""
    remaining = iter(wanted)

    def restrided(output: Any) -> Any:
        if isinstance(output, list | tuple):
            return [restrided(item) for item in output] if isinstance(output, list) else tuple(map(restrided, output))
        strides = next(remaining)
        return output if _agree(output, strides) else output.new_empty_strided(output.shape, strides).copy_(output)

    return restrided(result)


def _strides_of(output: Any) -> Strides:
    return output.stride() if isinstance(output, Tensor) and output.numel() else None


def _agree(output: Any, strides: Strides) -> bool:
    """The stride of a dimension of size 1 addresses nothing."""
    if strides is None or not isinstance(output, Tensor):
        return True
    return all(
        size == 1 or got == wanted for size, got, wanted in zip(output.shape, output.stride(), strides, strict=True)
    )


def _copy_of(tensor: Tensor, device: torch.device | str) -> Tensor:
    """With the same strides, even where they leave gaps or overlap."""
    whole = tensor.as_strided((span_of(tensor.shape, tensor.stride()),), (1,))
    copied = torch.empty_like(whole, device="meta") if device == "meta" else whole.clone()
    return copied.as_strided(tensor.shape, tensor.stride())
