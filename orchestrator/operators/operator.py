"""The `Operator` protocol: what a case computes, be it an aten operator, a function or a problem."""

import threading
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, Protocol

import torch

from orchestrator.platform import torch_compat
from orchestrator.platform.torch_compat import OpOverload

if TYPE_CHECKING:  # A rule's recipes take calls, and a call holds its operator.
    from orchestrator.operators.call import Call
    from orchestrator.operators.rules import Rule

Kernel = Callable[..., Any]
# Held while `apply` has kernels in eager's place. PyTorch has one table of them for the whole process.
EAGER_REPLACED = threading.Lock()


class NoSuchOperator(LookupError):
    pass


@dataclass(frozen=True)
class Parameter:
    position: int
    default: Any = None
    written: bool = False


@dataclass(frozen=True)
class Cost:
    """What one call moves and computes."""

    bytes: int
    flops: int | None
    avoidable_bytes: int = 0  # Those that a kernel might skip, and that give no floor on its time.
    flops_are_least: bool = True  # False where a kernel could do with fewer.
    bus_bytes: float = 0.0  # What its collectives send over each rank's link, as nccl-tests counts that.

    @property
    def least_bytes(self) -> int:
        return max(self.bytes - self.avoidable_bytes, 0)

    @property
    def least_flops(self) -> int | None:
        return self.flops if self.flops_are_least else None


@cache
def parameters_of(overload: OpOverload) -> Mapping[str, Parameter]:
    """The parameters in an overload's schema, by name."""
    return {
        found.name: Parameter(position, found.default_value, bool(found.alias_info and found.alias_info.is_write))
        for position, found in enumerate(torch_compat.schema_of(overload).arguments)
    }


class Operator(Protocol):
    """The reference of a case, and all that the engine has to know of it. `PlainOperator` has the usual answers."""

    @property
    def name(self) -> str:
        """Such as `aten.add_.Tensor`."""

    @property
    def base_name(self) -> str:
        """Such as `add_`."""

    @property
    def reference(self) -> Kernel: ...

    @property
    def parameters(self) -> Mapping[str, Parameter]: ...

    @property
    def may_be_random(self) -> bool: ...

    @property
    def reshapes_in_place(self) -> bool:
        """Whether it changes the shape or strides of an input, and moves no data."""

    @property
    def is_pending(self) -> bool:
        """Whether its reference must run before the rest is known. Until `complete`, it can only `run_on_meta`."""

    @property
    def reference_source(self) -> str | None:
        """A Python expression for the reference that needs only PyTorch, if there is one."""

    def rule(self) -> "Rule": ...

    def complete(self, call: "Call") -> "Call":
        """Gives the call of `TensorSpec`s with an operator that is not pending. It may allocate and run the call."""

    def adopt(self, kernel: Any) -> Kernel:
        """Turns what a backend gave into a function of the call's arguments. It may run the candidate's own code."""

    def run_on_meta(self, call: "Call") -> Any:
        """Runs a call of `TensorSpec`s on the meta device, for the shapes of its results."""

    def run_wide(self, call: "Call", dtype: torch.dtype) -> Any:
        """Runs the reference in `dtype`, on a call whose arguments have been widened to it."""

    def cost(
        self, call: "Call", outputs: list[torch.Tensor], created: list[torch.Tensor], written: Collection[str]
    ) -> Cost:
        """Counts a finished call's bytes and FLOPs. `created` are the outputs that alias no input."""
