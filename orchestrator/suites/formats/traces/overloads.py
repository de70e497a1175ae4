"""Which operator an event is, and whether a capture would record it. Kineto's events do not name their overload."""

import enum
from functools import cache
from typing import Any, NamedTuple

import torch

from orchestrator.notation import TensorSpec
from orchestrator.operators.aten_list import aten_operators
from orchestrator.platform.torch_compat import OpOverload, schema_of
from orchestrator.suites.formats.traces.events import Event, MissingArgument
from orchestrator.suites.recorder import does_no_work, is_composite

_NO_FIT = 100
_NUMBER_KINDS = {  # For each type in a schema, the Python types that fit it, best first.
    "BoolType": (bool,),
    "FloatType": (float,),
    "NumberType": (None, bool, int, float, complex),
    **dict.fromkeys(("IntType", "SymIntType", "ScalarTypeType", "LayoutType", "MemoryFormatType"), (int,)),
}


class Role(enum.Enum):
    SCOPE = enum.auto()  # no operator: an annotation, a node of autograd or a compiled region
    UNKNOWN = enum.auto()  # an operator whose schema is not known here
    COMPOSITE = enum.auto()
    NO_WORK = enum.auto()
    KERNEL = enum.auto()


class Overload(NamedTuple):
    role: Role
    name: str  # as a row has it
    schema: Any = None


def overload_of(event: Event) -> Overload:
    namespace, _, rest = (event.schema.partition("(")[0] or event.name).partition("::")
    packet, _, overload = rest.partition(".")
    if not (namespace.isidentifier() and packet.isidentifier()):
        return Overload(Role.SCOPE, event.name)
    known = _overloads(namespace, packet)
    if event.schema and namespace != "aten":
        name = f"{namespace}.{packet}.{overload or 'default'}"
        if name not in map(str, known):
            return _from_schema(name, event.schema)
    if overload or event.schema:
        known = [op for op in known if schema_of(op).overload_name == overload]
    costs = {op: _cost(schema_of(op), event.inputs or ()) for op in known}
    best = [op for op, cost in costs.items() if cost < _NO_FIT and cost == min(costs.values())]
    if len(best) > 1:
        # `max(x, y)` looks like `max(x, out=y)`. A composite that looks like a kernel goes on to call that kernel.
        best = [op for op in best if not any(argument.is_out for argument in schema_of(op).arguments)] or best
        best = [op for op in best if _role(op) is Role.KERNEL] or best
    roles = {_role(op) for op in best or known}
    if len(best) == 1:
        return Overload(roles.pop(), str(best[0]), schema_of(best[0]))
    is_harmless = len(roles) == 1 and Role.KERNEL not in roles
    return Overload(roles.pop() if is_harmless else Role.UNKNOWN, f"{namespace}.{packet}")


def bare_type(argument_type: Any) -> Any:
    """Strips the optional from a type: `int` for `int?`."""
    return argument_type.getElementType() if argument_type.kind() == "OptionalType" else argument_type


def _from_schema(name: str, schema: str) -> Overload:
    """Describes a custom operator, which is not registered here, by the schema in an execution trace."""
    try:
        return Overload(Role.KERNEL, name, torch.parse_schema(schema))
    except (RuntimeError, IndexError):
        return Overload(Role.UNKNOWN, name)


@cache
def _overloads(namespace: str, packet: str) -> list[OpOverload]:
    """Lists an operator's overloads, without those that only TorchScript has, such as `aten.add.int`."""
    found: Any = getattr(getattr(torch.ops, namespace, None), packet, None)
    ops = [getattr(found, name) for name in found.overloads()] if hasattr(found, "overloads") else []
    return [op for op in ops if namespace != "aten" or str(op) in aten_operators()]


@cache
def _role(op: OpOverload) -> Role:
    if op.namespace not in ("profiler", "prim") and is_composite(op):
        return Role.COMPOSITE
    return Role.NO_WORK if does_no_work(op) else Role.KERNEL


def _cost(schema: torch.FunctionSchema, inputs: tuple[Any, ...]) -> int:
    """How badly the inputs fit the schema: 0 if exactly."""
    if len(schema.arguments) != len(inputs) or "Dimname" in str(schema):  # Traces give named dimensions as blanks.
        return _NO_FIT
    return sum(_misfit(value, argument.real_type) for value, argument in zip(inputs, schema.arguments, strict=True))


def _misfit(value: Any, wanted: Any) -> int:
    is_optional, kind = wanted.kind() == "OptionalType", bare_type(wanted).kind()
    if value is MissingArgument.BLANK:
        if is_optional or kind in ("StringType", "DeviceObjType"):
            return 0
        return _NO_FIT if kind in _NUMBER_KINDS else 2  # It may be an undefined tensor, or a list of indices.
    if value is None:
        return 0 if is_optional else _NO_FIT
    if value is MissingArgument.UNREADABLE:
        return 2 if kind == "TensorType" else 0
    if isinstance(value, TensorSpec) or value in (MissingArgument.UNDEFINED_TENSOR, MissingArgument.ODD_TENSOR):
        return 0 if kind == "TensorType" else _NO_FIT
    if isinstance(value, tuple) or value is MissingArgument.LONG_LIST:
        if kind != "ListType":
            return _NO_FIT
        return _misfit(value[0], bare_type(wanted).getElementType()) if isinstance(value, tuple) and value else 0
    if isinstance(value, str):
        return 0 if kind in ("StringType", "DeviceObjType") else _NO_FIT
    fitting = _NUMBER_KINDS.get(kind, ())
    return min(fitting.index(type(value)), 1) if type(value) in fitting else _NO_FIT
