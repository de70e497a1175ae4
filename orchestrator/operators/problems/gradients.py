"""A kernel's forward and backward passes as one function, whose results are its outputs and then its gradients."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from orchestrator.errors import Unsupported
from orchestrator.operators.call import flatten, mapped
from orchestrator.operators.operator import Kernel


@dataclass(frozen=True)
class Differentiation:
    inputs: Sequence[int]  # The places of the arguments that get a gradient.
    writable: Collection[int]  # Those among them that a kernel may change in place.
    outputs: Sequence[int] = ()  # The places of the outputs that are given one, after the arguments.

    def forward(self, kernel: Kernel, args: Sequence[Any]) -> tuple[list[Any], list[Tensor]]:
        """The outputs, and the tensors to take gradients of. Autograd must be on."""
        arguments, leaves = list(args), list[Tensor]()
        for at in self.inputs:
            arguments[at] = mapped(args[at], Tensor, _leaf)
            leaves += [one for one in flatten(arguments[at]) if isinstance(one, Tensor) and one.requires_grad]
            if at in self.writable:
                arguments[at] = mapped(arguments[at], Tensor, _NoLongerALeaf.apply)
        return flatten(kernel(*arguments)), leaves

    def around(self, kernel: Kernel) -> Kernel:
        def both_passes(*args: Any) -> tuple[Any, ...]:
            count = len(args) - len(self.outputs)
            # On the caller's thread, the backward pass is seen by debuggers, and waits for no other thread to wake.
            with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
                outputs, leaves = self.forward(kernel, args[:count])
                pairs = zip(self.outputs, args[count:], strict=True)
                given = [(outputs[at], grad) for at, grad in pairs if at < len(outputs) and is_tracked(outputs[at])]
                if not given:
                    raise Unsupported("the kernel has no backward pass: its outputs come from no autograd function")
                roots, upstream = zip(*given, strict=True)
                gradients = torch.autograd.grad(roots, leaves, upstream, allow_unused=True)
            return *(one.detach() if isinstance(one, Tensor) else one for one in outputs), *gradients

        return both_passes


def is_tracked(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def can_have_gradient(tensor: Tensor) -> bool:
    return (tensor.is_floating_point() or tensor.is_complex()) and tensor.itemsize > 1


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(can_have_gradient(tensor))


class _NoLongerALeaf(torch.autograd.Function):
    """Autograd forbids changing a leaf in place, and a copy would be timed. In a model, such an input is no leaf."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return gradients[0]
