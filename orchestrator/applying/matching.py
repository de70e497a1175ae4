"""Whether a live call is the very case that a row names."""

from typing import Any

import torch

from orchestrator import notation
from orchestrator.analysis.routing import Offer
from orchestrator.notation import Arguments
from orchestrator.operators import specs
from orchestrator.operators.migration import current_arguments
from orchestrator.operators.operator import Operator


def spelled_by_name(operator: Operator, arguments: Arguments) -> str:
    """The same text, whether an argument was given by position or by name, and whether a default was left out."""
    positional, keywords = arguments
    named = dict(zip(operator.parameters, positional, strict=False)) | keywords
    defaults = {name: parameter.default for name, parameter in operator.parameters.items()}
    return notation.spell(([], {name: value for name, value in named.items() if repr(value) != repr(defaults[name])}))


def arguments_of_row(offer: Offer) -> Arguments:
    positional, keywords = notation.parse(offer.args)
    return current_arguments(offer.op, positional), keywords


def arguments_of_call(args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device) -> Arguments | None:
    """None for a call that no row can describe, or that is not wholly on a device of the same model as this one."""
    devices = set()

    def spec_of(tensor: torch.Tensor) -> notation.TensorSpec:
        devices.add(tensor.device)
        if tensor.untyped_storage().data_ptr() % 16:  # A row's offset counts from an aligned address.
            raise ValueError
        return specs.spec_of(tensor)

    try:
        found = specs.described(args, spec_of), {key: specs.described(one, spec_of) for key, one in kwargs.items()}
    except ValueError:
        return None
    return found if len(devices) == 1 and _model_of(devices.pop()) == _model_of(device) else None


def _model_of(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
