"""The values of a problem's inputs in each round: its own where it makes them, and drawn ones for the rest."""

from typing import Any

import torch
from torch import Tensor

from orchestrator.engine.inputs.integer_types import fill_typed
from orchestrator.errors import suggestion
from orchestrator.operators.call import flatten
from orchestrator.operators.draw import GENERAL_ROUNDS, Draw, Round
from orchestrator.operators.problems.problem import BrokenProblem, Instance

_FAINT_GAIN = 2.0**-20  # A variance of 1e-12, which is the smallest epsilon in common use.
_FAINT_F16_GAIN = 2.0**-11  # Near the end of its normal numbers.


def fill(instance: Instance, draw: Draw) -> None:
    if instance.own_inputs and draw.unfilled():
        _fill_own(instance, draw)
    for tensor, values in zip(draw.unfilled(), instance.given, strict=False):
        if not (tensor.is_floating_point() or tensor.is_complex()):  # It may hold indices, lengths or a mask.
            draw.assign(tensor, values)
    fill_typed(instance.integers, draw)
    upstream = {id(tensor) for name, tensor in draw.call.leaves(Tensor) if name.startswith("gradient of ")}
    for tensor in draw.unfilled():
        if tensor.dtype in (torch.int8, torch.uint8):  # These hold quantised or packed values, and seldom indices.
            draw.integers(tensor, -128, 256)
        elif not (tensor.is_floating_point() or tensor.is_complex()):
            continue
        elif draw.round is Round.SHIFTED:
            draw.normal(tensor, std=0.5, mean=1.0)
        elif id(tensor) in upstream and draw.round not in GENERAL_ROUNDS:
            draw.normal(tensor)
        elif draw.round is Round.FAINT:
            draw.normal(tensor, _gain(draw, tensor.dtype))


def _gain(draw: Draw, dtype: torch.dtype) -> float:
    if draw.round is not Round.FAINT:
        return draw.gain
    return _FAINT_F16_GAIN if dtype is torch.float16 else _FAINT_GAIN


def _fill_own(instance: Instance, draw: Draw) -> None:
    assert instance.own_inputs
    device = draw.unfilled()[0].device
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng([device] if on_gpu else []), device, _FollowingTheRound(draw, instance):
        seed = draw.random.getrandbits(48)
        for generator in (torch.default_generator, *([torch.cuda.default_generators[device.index]] if on_gpu else [])):
            generator.manual_seed(seed)
        made = instance.own_inputs()
    for name, value in made.items():
        if name not in draw.call:
            hint = suggestion(name, draw.call.operator.parameters)
            raise BrokenProblem(f"its inputs give '{name}', which is not one of its arguments.{hint}")
        for tensor, values in zip(flatten(draw[name]), flatten(value), strict=True):
            if isinstance(tensor, Tensor):
                draw.assign(tensor, _fitting(name, values, tensor))


def _fitting(name: str, values: Any, tensor: Tensor) -> Tensor:
    if not isinstance(values, Tensor) or values.shape != tensor.shape:
        given = f"of shape {list(values.shape)}" if isinstance(values, Tensor) else f"as a {type(values).__name__}"
        raise BrokenProblem(f"its inputs give '{name}' {given}, and the case has shape {list(tensor.shape)}")
    return values.detach()


class _FollowingTheRound(torch.overrides.TorchFunctionMode):
    """Scales the noise that a problem's own code starts from. What that code builds on it, such as a mask, still holds.

    `torch.randn` can give any number, so any multiple of it is valid too.
    """

    def __init__(self, draw: Draw, instance: Instance) -> None:
        super().__init__()
        self._draw, self._signs_rand = draw, instance.rand_means_anything

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        is_rand = self._signs_rand and function in (torch.rand, torch.rand_like)
        if (is_rand or function in (torch.randn, torch.randn_like)) and (gain := _gain(self._draw, result.dtype)) != 1:
            result.detach().normal_(0, gain)
        return result
