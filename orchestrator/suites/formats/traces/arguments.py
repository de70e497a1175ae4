"""Spells a traced call's arguments as a capture would, and says which of them the trace did not give."""

from dataclasses import dataclass, field, replace
from typing import Any

from orchestrator import notation
from orchestrator.notation import Symbol, TensorSpec
from orchestrator.suites.formats.traces.events import Event, GpuWork, MissingArgument
from orchestrator.suites.formats.traces.overloads import Overload, bare_type

# A trace has these as the numbers of PyTorch's C++ enums.
_DTYPES = dict(enumerate(("u8", "i8", "i16", "i32", "i64", "f16", "f32", "f64", "c32", "c64", "c128", "b8")))
_DTYPES |= {15: "bf16", 23: "f8e5m2", 24: "f8e4m3fn", 25: "f8e5m2fnuz", 26: "f8e4m3fnuz", 27: "u16", 28: "u32"}
_DTYPES |= {29: "u64", 44: "f8e8m0fnu", 45: "f4e2m1fnx2"}
_ENUMS = {
    "ScalarTypeType": _DTYPES,
    "LayoutType": {0: "strided"},
    "MemoryFormatType": dict(enumerate(("contiguous_format", "preserve_format", "channels_last", "channels_last_3d"))),
}
# These take a Python number as a tensor with no dimensions, and no trace has a tensor's values.
_TAKE_WRAPPED_NUMBERS = {"add", "sub", "mul", "div", "floor_divide"}
_STAND_INS = {"f64": 1.5, "i64": 3, "b8": True, "c128": 1.5 + 1.5j}
_STRINGS = {
    GpuWork.GELU_TANH: "tanh",
    GpuWork.GELU_EXACT: "none",
    GpuWork.DIV_FLOOR: "floor",
    GpuWork.DIV_TRUNC: "trunc",
}
_ET_HAS_IT = "An execution trace has"
_LEFT_OUT = {
    MissingArgument.LONG_LIST: f"a profiler trace omits lists of more than 30 items. {_ET_HAS_IT} them",
    MissingArgument.ODD_TENSOR: "a sparse, nested or quantized tensor cannot be written as a row",
    MissingArgument.UNREADABLE: "the trace lacks the value of an argument",
}


@dataclass
class Speller:
    """For one call. `spelled` raises ValueError, with the cause, if no row can stand for it."""

    overload: Overload
    event: Event
    work: GpuWork
    list_dtypes: tuple[str, ...]  # for each input, the dtype to give a list of tensors that has none
    rounds_floats: bool
    caller: str  # the name of the overload or scope above it
    assumed: set[str] = field(default_factory=set)

    def spelled(self) -> str:
        """Spells the arguments as Python gets them: keyword-only ones by name, and no defaults at the end."""
        arguments = self.overload.schema.arguments
        if len(arguments) != len(self.event.inputs or ()):
            raise ValueError(_LEFT_OUT[MissingArgument.UNREADABLE])
        given = [(argument, self._filled(at, argument)) for at, argument in enumerate(arguments)]
        positional = [(argument, value) for argument, value in given if not argument.kwarg_only]
        while positional and _is_default(*positional[-1]):
            positional.pop()
        keywords = [(one, value) for one, value in given if one.kwarg_only and not _is_default(one, value)]
        if not self.event.has_strides:
            self.assumed.add("the trace has no strides, so tensors are taken to be contiguous")
        args = [self._in_notation(value, argument.real_type) for argument, value in positional]
        kwargs = {argument.name: self._in_notation(value, argument.real_type) for argument, value in keywords}
        return notation.spell(notation.parse(notation.spell((args, kwargs))))  # Parsing applies the limits.

    def _filled(self, at: int, argument: Any) -> Any:
        """The input, with what the trace lacks filled in."""
        assert self.event.inputs
        value = self.event.inputs[at]
        if value is MissingArgument.BLANK:
            return self._for_blank(argument)
        if isinstance(value, tuple) and self.list_dtypes and self.list_dtypes[at]:
            self.assumed.add("a profiler trace has no dtype for a list of tensors, so it is that of nearby calls")
            return notation.mapped(value, TensorSpec, lambda spec: replace(spec, dtype=self.list_dtypes[at]))
        if self._is_wrapped_number(value, argument):
            self.assumed.add("no trace has the number in a call such as x * 0.5, so 1.5, 3 or True stands in for it")
            return _STAND_INS[value.dtype]
        floats = [one for one in (value if isinstance(value, tuple) else [value]) if type(one) is float]
        if self.rounds_floats and any(_may_be_rounded(one, argument) for one in floats):
            self.assumed.add("an execution trace rounds floats to six decimals, which makes 0 of 1e-8")
        return value

    def _is_wrapped_number(self, value: Any, argument: Any) -> bool:
        namespace, packet, _ = self.overload.name.split(".")
        takes_one = namespace == "aten" and packet.rstrip("_") in _TAKE_WRAPPED_NUMBERS and argument.name == "other"
        looks_like_one = isinstance(value, TensorSpec) and not value.shape and value.dtype in _STAND_INS
        return takes_one and looks_like_one and GpuWork.ALL_INPUTS_ON_GPU not in self.work

    def _for_blank(self, argument: Any) -> Any:
        kind = bare_type(argument.real_type).kind()
        if kind == "StringType":
            return self._string(argument)
        if kind == "DeviceObjType":
            return self._device()
        if kind == "ListType" and argument.real_type.kind() != "OptionalType":
            raise ValueError(f"a profiler trace omits lists of indices. {_ET_HAS_IT} them")
        # Autograd saves an absent tensor as an undefined one, which is spelled out, unlike a default.
        is_saved = kind == "TensorType" and "_backward." in self.overload.name
        is_none = argument.real_type.kind() == "OptionalType" and not is_saved
        return None if is_none else MissingArgument.UNDEFINED_TENSOR

    def _string(self, argument: Any) -> Any:
        told = [text for work, text in _STRINGS.items() if work in self.work]
        if len(told) == 1 and argument.name in ("approximate", "rounding_mode"):
            return told[0]
        if not argument.has_default_value():
            raise ValueError(f"a profiler trace omits strings, such as {argument.name}. {_ET_HAS_IT} them")
        default = argument.default_value
        self.assumed.add(f"a profiler trace omits strings, so {argument.name} is taken to be {default!r}")
        return default

    def _device(self) -> str | None:
        """PyTorch names the device when it makes a tensor from nothing, and wherever it names the layout."""
        if self.work == GpuWork.DOWNLOAD:
            return "cpu"
        inputs = dict(zip((one.name for one in self.overload.schema.arguments), self.event.inputs or (), strict=True))
        takes_tensor = any(isinstance(value, TensorSpec) for value in inputs.values())
        is_named = type(inputs.get("layout")) is int or not takes_tensor or self.caller == "aten.to.device"
        return "cuda" if is_named else None

    def _in_notation(self, value: Any, wanted: Any) -> Any:
        wanted = bare_type(wanted)
        if value is None or value is MissingArgument.UNDEFINED_TENSOR:
            return None
        if isinstance(value, MissingArgument):
            raise ValueError(_LEFT_OUT[value])
        if isinstance(value, tuple):
            return [self._in_notation(item, wanted.getElementType()) for item in value]
        if isinstance(value, TensorSpec):
            if not value.dtype:
                raise ValueError(f"a profiler trace has no dtype for a list of tensors. {_ET_HAS_IT} it")
            return replace(value, stride=None) if value.stride == notation.contiguous_strides(value.shape) else value
        if wanted.kind() == "DeviceObjType":  # "cuda" stands for whichever device the sweep runs on.
            return "cpu" if value == "cpu" and self.work else "cuda"
        if wanted.kind() in _ENUMS:
            if value not in _ENUMS[wanted.kind()]:
                raise ValueError(_LEFT_OUT[MissingArgument.ODD_TENSOR])
            return Symbol(_ENUMS[wanted.kind()][value])
        return value


def _is_default(argument: Any, value: Any) -> bool:
    """Whether a value is the argument's default. As in PyTorch, 1.0 is not a default of 1."""
    plain = list(value) if isinstance(value, tuple) else value
    return argument.has_default_value() and repr(plain) == repr(argument.default_value)


def _may_be_rounded(number: float, argument: Any) -> bool:
    if number == 0:
        return "dropout" not in argument.name and not _is_default(argument, number)
    return abs(number) < 1e9 and round(number, 5) != number
