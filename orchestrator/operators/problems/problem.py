"""What every format of problem comes down to."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from orchestrator.operators.operator import Kernel
from orchestrator.operators.problems.integers import IntegerTypes
from orchestrator.operators.problems.naming import op_of

Axes = Mapping[str, Any]


class BrokenProblem(Exception):
    """The problem's own code or description is at fault. The message is the row's reason."""


@dataclass(frozen=True)
class Point:
    """One point of a problem's grid. It gives a case, and a second one if the problem has a backward pass."""

    axes: Axes
    digest: str  # Of all that defines the result and the inputs, beyond the axes.


@dataclass(frozen=True)
class Instance:
    """A problem at one point, on one device."""

    reference: Kernel
    parameters: Sequence[str]
    axes: Axes = field(default_factory=dict)
    # It gives tensors by the names of their parameters. Those that it leaves out are drawn.
    own_inputs: Callable[[], Mapping[str, Any]] | None = None
    # Whether `torch.rand` in `own_inputs` means any numbers at all, so that signed ones may be tried too.
    rand_means_anything: bool = False
    # A caller's own tensors, in the order of the arguments. They are the one set of values known to be valid.
    given: tuple[Tensor, ...] = ()
    integers: IntegerTypes = field(default_factory=dict)
    overwrites: Collection[str] = ()
    ranks: int = 0  # The size of the process group that its reference uses, if it uses one.
    replicated: Collection[str] = ()  # The arguments that are the same on all of those ranks.
    gradient_layout: str | None = None  # That of the incoming gradients, by its name. None is contiguous.
    is_brief: bool = False  # Whether to leave out the input sets that only try other magnitudes.
    keeps_floats: bool = False  # Whether every input set has the given floats, since they show no domain.
    writes_are_scratch: bool = False  # Whether what the reference leaves in its inputs is no part of its result.
    differentiated: Collection[str] | None = None  # The inputs that get a gradient. None is every float.
    tolerance: str | Mapping[str, float] | None = None
    bytes: int | None = None
    flops: int | None = None
    with_outputs: Callable[[Kernel], Kernel] | None = None  # It supplies them to a kernel that is passed its outputs.
    adopt: Callable[[Any], Kernel] = lambda kernel: kernel  # It turns what a backend gave into a function.


@dataclass(frozen=True)
class KernelFactory:
    """What a backend gives in place of a kernel that has to be made for each case."""

    make: Callable[[Instance], Kernel]


class Problem(ABC):
    name: str
    has_backward = False
    # What its functions import as they run. They are imported ahead, so that no solution can patch them unseen.
    libraries: tuple[ModuleType, ...] = ()

    @abstractmethod
    def points(self) -> list[Point]: ...

    @abstractmethod
    def arguments(self, point: Point) -> list[Any]:
        """With a `TensorSpec`, or a tensor of the meta device, for each tensor. It is called on that device."""

    @abstractmethod
    def instance(self, point: Point, device: torch.device) -> Instance: ...

    def free_axes(self, point: Point) -> Axes:
        """The axes that `suite=edge` may give other values, with those that they have at this point."""
        return {}

    def function(self) -> Kernel:
        raise BrokenProblem(f"{self.name} is a module with weights, and cannot be called as a function")


@dataclass(frozen=True)
class ProblemOp:
    """What `Backend.kernel` is given for a problem's cases. Forward and backward take the same kernel."""

    problem: Problem
    backward: bool
    is_shipped: bool  # A user's problem may have the name of one of ours, and other arguments.
    aliases: tuple[str, ...] = ()  # Other names that its solutions may have.

    @property
    def name(self) -> str:
        return self.problem.name

    def __str__(self) -> str:
        return op_of(self.name, self.backward)

    def __call__(self, *args: Any) -> Any:
        return self.problem.function()(*args)
