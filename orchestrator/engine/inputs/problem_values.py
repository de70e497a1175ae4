"""The values of a problem's inputs in each round: its own where it makes them, and drawn ones for the rest."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from orchestrator.engine.inputs.floats.domains import Domain
from orchestrator.engine.inputs.floats.drawing import FloatInputs, gain_of
from orchestrator.engine.inputs.floats.special_values import plant_zeros
from orchestrator.engine.inputs.integers.stated import fill_typed
from orchestrator.errors import suggestion
from orchestrator.operators.call import flatten
from orchestrator.operators.draw import GENERAL_ROUNDS, Draw, Round
from orchestrator.operators.problems.gradients import can_have_gradient
from orchestrator.operators.problems.problem import BrokenProblem, Instance
from orchestrator.platform.torch_compat import version_of

_UNIFORM, _NORMAL = (torch.rand, torch.rand_like), (torch.randn, torch.randn_like)
_OF_ORDINARY_SIZE = (Round.ORDINARY, Round.MASKED, Round.IRRELEVANT)


def fill(instance: Instance, floats: FloatInputs, draw: Draw) -> None:
    """Each rank draws values of its own, and then takes rank 0's for the arguments that are replicated."""
    if instance.ranks:
        draw.random.seed(seed := draw.random.getrandbits(48) + dist.get_rank())
        draw.generator.manual_seed(seed)
    _fill(instance, floats, draw)
    for name, tensor in draw.call.leaves(Tensor) if instance.replicated else ():
        if name in instance.replicated:
            dist.broadcast(tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()), 0)


def _fill(instance: Instance, floats: FloatInputs, draw: Draw) -> None:
    zeros = draw.round is Round.SIGNED and floats.takes_zeros
    if instance.own_inputs and draw.unfilled():
        _fill_own(instance, floats, draw, zeros)
    for tensor, values in zip(draw.unfilled(), instance.given, strict=False):
        # Others may hold indices, lengths or a mask.
        if instance.keeps_floats or not (tensor.is_floating_point() or tensor.is_complex()):
            draw.assign(tensor, values)
    fill_typed(instance.integers, draw)
    for tensor in draw.unfilled():
        if tensor.dtype in (torch.int8, torch.uint8):  # These hold quantised or packed values, and seldom indices.
            draw.integers(tensor, -128, 256)
    drawn = [tensor for tensor in draw.unfilled() if tensor.is_floating_point() or tensor.is_complex()]
    _fill_floats(floats, draw, drawn, zeros)
    for tensor in draw.unfilled():
        draw.default(tensor)
    if zeros and not floats.is_well_defined(draw):
        if instance.own_inputs:
            _fill_own(instance, floats, draw, zeros=False)
        _fill_floats(floats, draw, drawn, zeros=False)
    floats.plant(draw)


def _fill_floats(floats: FloatInputs, draw: Draw, tensors: list[Tensor], zeros: bool) -> None:
    wanted = set(map(id, tensors))
    for at, (name, tensor) in enumerate(draw.call.leaves(Tensor)):
        if id(tensor) not in wanted:
            continue
        if name.startswith("gradient of ") and draw.round not in (*GENERAL_ROUNDS, Round.SHIFTED):
            draw.normal(tensor)
        else:
            floats.draw(draw, tensor, at, zeros)


def _fill_own(instance: Instance, floats: FloatInputs, draw: Draw, zeros: bool) -> None:
    assert instance.own_inputs
    device = next(draw.call.leaves(Tensor))[1].device
    on_gpu = device.type == "cuda"
    noise = _FollowingTheRound(draw, instance, floats, zeros)
    with torch.random.fork_rng([device] if on_gpu else []), device, noise:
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
                if not floats.is_observed:
                    noise.note_source(tensor)


def _fitting(name: str, values: Any, tensor: Tensor) -> Tensor:
    if not isinstance(values, Tensor) or values.shape != tensor.shape:
        given = f"of shape {list(values.shape)}" if isinstance(values, Tensor) else f"as a {type(values).__name__}"
        raise BrokenProblem(f"its inputs give '{name}' {given}, and the case has shape {list(tensor.shape)}")
    return values.detach()


class _FollowingTheRound(torch.overrides.TorchFunctionMode):
    """Varies the noise that a problem's own code starts from. What that code builds on it, such as a mask, still holds.

    Noise that is an input as it is gets drawn like any other input. Of the rest, only that of `torch.randn` changes,
    since it can give any number.
    """

    def __init__(self, draw: Draw, instance: Instance, floats: FloatInputs, zeros: bool) -> None:
        super().__init__()
        self._draw, self._floats, self._zeros, self._signs_rand = draw, floats, zeros, instance.rand_means_anything
        self._tensors = [tensor for _, tensor in draw.call.leaves(Tensor)]
        self._count = 0
        self._made: list[tuple[Tensor, int, bool]] = []  # Each noise, its version, and whether it may be any number.

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function in _UNIFORM or function in _NORMAL:
            noise, is_signed = result.detach(), function in _NORMAL or self._signs_rand
            if not self._floats.is_observed:
                self._made.append((noise, version_of(noise), is_signed))
            elif self._draw.round not in _OF_ORDINARY_SIZE:
                self._vary(noise, self._floats.sources.get(self._count), is_signed)
            self._count += 1
        return result

    def note_source(self, tensor: Tensor) -> None:
        """Notes what is known of an input that has just been made."""
        at = next(at for at, one in enumerate(self._tensors) if one is tensor)
        self._floats.made.add(at)
        for number, (noise, version, is_signed) in enumerate(self._made if can_have_gradient(tensor) else ()):
            if version_of(noise) == version and noise.is_floating_point() and torch.equal(noise.to(tensor), tensor):
                self._floats.sources[number] = at
                self._floats.domains[at] = Domain() if is_signed else Domain(sign=1, is_bounded=True)

    def _vary(self, noise: Tensor, at: int | None, is_signed: bool) -> None:
        draw = self._draw
        if at is not None and self._tensors[at].shape == noise.shape:
            self._floats.draw(draw, self._tensors[at], at, self._zeros)
            noise.copy_(self._tensors[at])
        elif is_signed and draw.round in (Round.SHIFTED, Round.SIGNED):
            noise.normal_(1.0 if draw.round is Round.SHIFTED else -1.0, 0.5)
            if self._zeros:
                plant_zeros(noise)
        elif is_signed and (gain := gain_of(draw, noise.dtype)) != 1:
            noise.normal_(0, gain)
