"""What both kinds of trace come down to: a tree of events, in arrays, since a large trace has millions."""

import enum
from array import array
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from orchestrator.notation import TensorSpec
from orchestrator.suites.formats.limits import MAX_DISTINCT_EVENTS, MAX_TRACE_EVENTS, Budget, TooLarge

# What a malformed event raises as it is taken apart.
MALFORMED = (AttributeError, LookupError, TypeError, ValueError, ArithmeticError)

_DTYPES = {  # by their names in C++
    "bool": "b8",
    "unsigned char": "u8",
    "signed char": "i8",
    "short int": "i16",
    "short": "i16",
    "int": "i32",
    "long int": "i64",
    "long": "i64",
    "long long": "i64",
    "__int64": "i64",
    "short unsigned int": "u16",
    "unsigned int": "u32",
    "long unsigned int": "u64",
    "c10::Half": "f16",
    "c10::BFloat16": "bf16",
    "float": "f32",
    "double": "f64",
    "c10::complex<c10::Half>": "c32",
    "c10::complex<float>": "c64",
    "c10::complex<double>": "c128",
    "c10::Float8_e4m3fn": "f8e4m3fn",
    "c10::Float8_e4m3fnuz": "f8e4m3fnuz",
    "c10::Float8_e5m2": "f8e5m2",
    "c10::Float8_e5m2fnuz": "f8e5m2fnuz",
    "c10::Float8_e8m0fnu": "f8e8m0fnu",
    "c10::Float4_e2m1fn_x2": "f4e2m1fnx2",
}


class MissingArgument(enum.Enum):
    """Stands for an argument that the trace does not give."""

    BLANK = enum.auto()  # Kineto writes the same for None, a string, a device, a generator and a list of indices.
    UNDEFINED_TENSOR = enum.auto()
    LONG_LIST = enum.auto()
    ODD_TENSOR = enum.auto()  # sparse, nested or quantized
    UNREADABLE = enum.auto()


class GpuWork(enum.IntFlag):
    """What an event, or one below it, ran on a GPU. Some kernels' names tell an argument that the trace lacks."""

    KERNEL = enum.auto()
    UPLOAD = enum.auto()
    DOWNLOAD = enum.auto()
    NO_DATA = enum.auto()  # Its tensors are on the meta device.
    ALL_INPUTS_ON_GPU = enum.auto()  # so none of them is a Python number
    GELU_TANH = enum.auto()
    GELU_EXACT = enum.auto()
    DIV_FLOOR = enum.auto()
    DIV_TRUNC = enum.auto()
    CAT_1_BYTE = enum.auto()
    CAT_2_BYTES = enum.auto()
    CAT_4_BYTES = enum.auto()
    CAT_8_BYTES = enum.auto()


class Event(NamedTuple):
    """`inputs` are in the schema's order, with tuples for lists. A tensor's dtype is empty where the trace has none."""

    name: str
    inputs: tuple[Any, ...] | None = None
    schema: str = ""
    has_strides: bool = True


@dataclass
class CallTree:
    """A node is an index into the arrays. Nodes are in the order of their starts, so parents come first."""

    events: list[Event] = field(default_factory=list)  # the distinct ones
    event_of: Any = field(default_factory=lambda: array("i"))
    parent_of: Any = field(default_factory=lambda: array("i"))  # -1 for none
    work_of: Any = field(default_factory=lambda: array("i"))  # The node's own `GpuWork`, without its children's.
    gpu_ns_of: Any = None  # of the node's own kernels, if the trace has kernels
    gpu_ns_by_kernel: Counter[str] = field(default_factory=Counter)
    rounds_floats: bool = False
    _numbers: dict[str, int] = field(default_factory=dict)
    _budget: Budget = field(default_factory=Budget)

    def require_room(self, events: int) -> None:
        if events > MAX_TRACE_EVENTS:
            limit = f"{MAX_TRACE_EVENTS:,} operator calls and kernels"
            raise TooLarge(f"it is past the limit of {limit}; profile fewer steps")

    def number_of(self, key: str, make_event: Callable[[], Event]) -> int:
        """Finds the index in `events` of the event with this key. A new one is made and added."""
        if key not in self._numbers:
            self._budget.spend(size=4 * len(key))  # about what it takes once it is parsed
            if len(self.events) == MAX_DISTINCT_EVENTS:
                raise TooLarge(f"it is past the limit of {MAX_DISTINCT_EVENTS:,} distinct events; profile fewer steps")
            self.events.append(make_event())
            self._numbers[key] = len(self.events) - 1
        return self._numbers[key]


def tensor(shape: list[int], cpp_type: str, strides: list[int] | None, offset: int = 0) -> TensorSpec | MissingArgument:
    """Describes a traced tensor. `strides` is None in a trace from before PyTorch recorded them."""
    if not all(type(number) is int for number in (*shape, *(strides or ()), offset)):
        return MissingArgument.ODD_TENSOR
    if (cpp_type and cpp_type not in _DTYPES) or (strides is not None and len(strides) != len(shape)):
        return MissingArgument.ODD_TENSOR
    return TensorSpec(tuple(shape), _DTYPES.get(cpp_type, ""), None if strides is None else tuple(strides), offset)
