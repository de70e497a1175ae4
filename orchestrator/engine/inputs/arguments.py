"""From the reference and the arguments that a Python caller gives, to a prepared call."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from orchestrator import notation
from orchestrator.engine.inputs.operands import Operands
from orchestrator.engine.inputs.prepare import prepare
from orchestrator.engine.inputs.prepared_call import PreparedCall, prepare_call, with_torch_values
from orchestrator.engine.inputs.problems import observed_call
from orchestrator.engine.inputs.rounds import first_round
from orchestrator.errors import UserError, describe
from orchestrator.notation import Symbol, TensorSpec, mapped
from orchestrator.operators import specs
from orchestrator.operators.aten import find_operator
from orchestrator.operators.call import Call
from orchestrator.operators.families import family
from orchestrator.operators.function import FunctionOperator
from orchestrator.operators.migration import current_name
from orchestrator.operators.operator import Kernel, NoSuchOperator
from orchestrator.operators.problems.integers import IntegerTypes
from orchestrator.operators.problems.problem import Instance
from orchestrator.operators.specs import torch_value
from orchestrator.platform import torch_compat
from orchestrator.platform.torch_compat import OpOverload, OpOverloadPacket
from orchestrator.records import Case
from orchestrator.suites import names

Reference = OpOverload | OpOverloadPacket | str | Kernel


@dataclass(frozen=True)
class Arguments:
    """A caller's arguments, with a `TensorSpec` in the place of each tensor."""

    positional: list[Any]
    keywords: dict[str, Any]
    given: tuple[Tensor, ...]  # The tensors themselves, in the same order. The notation has none.
    device: torch.device
    backward: bool | Collection[str] = False  # These two are as a problem's settings.
    overwrites: Collection[str] = ()
    gradient_layout: str | None = None
    is_brief: bool = False
    keeps_floats: bool = False
    turn: int | None = None
    has_run: bool = False  # Whether the reference has already taken tensors of these sizes, so that it has room.
    integers: IntegerTypes = field(default_factory=dict)

    @classmethod
    def of(cls, args: Sequence[Any] | str, kwargs: Mapping[str, Any] | None, device: Any) -> "Arguments":
        if isinstance(args, str):
            positional, keywords = _parsed(args)
        elif isinstance(args, tuple | list):
            positional, keywords = list(args), {}
        else:
            kind = type(args).__name__
            raise UserError(f"args is a {kind}. Give a tuple, such as (x,), or a string in the notation.")
        given: list[Tensor] = []

        def spec_of(tensor: Tensor) -> TensorSpec:
            given.append(tensor.detach())
            return specs.spec_of(tensor)

        try:
            positional, keywords = mapped((positional, keywords | dict(kwargs or {})), Tensor, spec_of)
        except ValueError as error:
            why = str(error).replace("written as a row", "drawn")
            raise UserError(f"An argument cannot be checked: {why}.") from None
        if given and isinstance(args, str):
            raise UserError("With args in the notation, write the tensors of kwargs there too.")
        return cls(positional, keywords, tuple(given), _device_of(given, device))

    def prepare(
        self, reference: Reference, seed: int, require_room: Callable[[PreparedCall], None]
    ) -> tuple[PreparedCall, str]:
        """The call, and the id that its values are drawn from: for an operator, the id that a sweep gives the case."""
        if (name := self.operator_name(reference)) and not self._has_problem_settings:
            case = self._case(name)
            return prepare(case, self.device), case.id
        operator = FunctionOperator.of(self.function_of(reference), len(self.positional), list(self.keywords))
        call = with_torch_values(Call(operator, self.positional, self.keywords), self.device)
        instance = self._instance(operator)
        unobserved = prepare_call(call, self.device)
        if not self.has_run:
            require_room(unobserved)
        if only := self._as_one_operator(operator, unobserved, seed):
            return prepare_call(replace(call, operator=only), self.device), only.name
        if self.backward:
            call = Call(operator, [*call.args, *call.kwargs.values()], {})
        return prepare_call(observed_call(instance, call, bool(self.backward), self.device), self.device), operator.name

    @property
    def _has_problem_settings(self) -> bool:
        return bool(self.backward or self.overwrites or self.integers)

    def function_of(self, reference: Reference) -> Kernel:
        if name := self.operator_name(reference):
            return find_operator(current_name(name)).reference
        if not callable(reference):
            raise UserError(f"reference is a {type(reference).__name__}. Give an operator, its name or a function.")
        return reference

    def _as_one_operator(self, function: FunctionOperator, call: PreparedCall, seed: int) -> FunctionOperator | None:
        if self._has_problem_settings:
            return None
        operands = Operands.allocate(call, self.device)
        operands.fill(first_round(seed, function.name, self.given))
        return function.as_one_operator(operands.bind())

    def _instance(self, function: FunctionOperator) -> Instance:
        parameters = list(function.parameters)
        differentiated = None if isinstance(self.backward, bool) else _names("backward", self.backward, parameters)
        adopt = partial(_by_position, list(self.keywords) if self.backward else [])
        return Instance(
            adopt(function.reference),
            parameters,
            given=self.given,
            integers=self.integers,
            overwrites=_names("overwrites", self.overwrites, parameters),
            differentiated=differentiated,
            gradient_layout=self.gradient_layout,
            is_brief=self.is_brief,
            keeps_floats=self.keeps_floats,
            adopt=adopt,
        )

    def _case(self, op: str) -> Case:
        try:
            arguments = specs.described_call(self.positional, self.keywords)
        except ValueError as error:
            raise UserError(f"{error}. To pass it all the same, give the reference as a function.") from None
        return Case(notation.case_id(op, arguments), op, notation.spell(arguments), family(op))

    def operator_name(self, reference: Reference) -> str | None:
        """An operator's full name. A name without an overload means the one that the arguments fit."""
        if not isinstance(reference, str | OpOverload | OpOverloadPacket):
            return None
        try:
            name = names.qualified(str(reference))
        except ValueError as error:
            raise UserError(f"{error}.") from None
        if name.endswith(".default") and not str(reference).endswith(".default"):
            name = f"{name.removesuffix('default')}{self._overload_of(name)}"
        try:
            find_operator(current_name(name))
        except NoSuchOperator as error:
            raise UserError(names.problem(name) or f"{error}.") from None
        return name

    def _overload_of(self, name: str) -> str:
        namespace, packet, _ = name.split(".")
        if not hasattr(getattr(torch.ops, namespace), packet):
            return "default"
        values = mapped((self.positional, self.keywords), TensorSpec, specs.on_meta)
        positional, keywords = mapped(values, Symbol, lambda symbol: torch_value(symbol.name))
        try:
            return torch_compat.overload_for(f"{namespace}::{packet}", positional, keywords)
        except RuntimeError as error:
            raise UserError(f"The arguments fit no overload of {namespace}.{packet}. {describe(error)}") from None


def _names(setting: str, names: Collection[str], parameters: list[str]) -> list[str]:
    listed = [names] if isinstance(names, str) else list(names)
    for name in listed:
        if name not in parameters:
            raise UserError(f"{setting} names '{name}', and the reference's arguments are {', '.join(parameters)}.")
    return listed


def _by_position(keywords: list[str], kernel: Kernel) -> Kernel:
    """Gives a function that takes the values of these keywords as its last positional arguments."""

    def positional(*args: Any) -> Any:
        return kernel(*args[: -len(keywords)], **dict(zip(keywords, args[-len(keywords) :], strict=True)))

    return positional if keywords else kernel


def _parsed(text: str) -> notation.Arguments:
    """A row's `((...), {...})`, or only the positional arguments: `T([8, 99], f16), 1`."""
    whole = text.lstrip().startswith("(") and text.rstrip(" \n)").endswith("}")
    try:
        return notation.parse(text if whole else f"(({text.strip().rstrip(',')},), {{}})")
    except notation.NotationError as error:
        raise UserError(f"Cannot read args: {error}. An example is 'T([8, 99], f16), 1'.") from None


def _device_of(given: list[Tensor], asked: Any) -> torch.device:
    devices = {tensor.device for tensor in given}
    if asked is None and len(devices) > 1:
        found = " and ".join(sorted(map(str, devices)))
        raise UserError(f"The arguments are on {found}. Move them to one device, or pass device=.")
    try:
        device = torch.device(asked or next(iter(devices), "cuda" if torch.cuda.is_available() else "cpu"))
    except (RuntimeError, TypeError) as error:
        raise UserError(f"device={asked!r} is not a device: {error}") from None
    if device.type not in ("cpu", "cuda") or any(tensor.is_meta for tensor in given):
        raise UserError("Kernels are checked on cpu or cuda, and tensors must have values.")
    if device.type == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UserError("device is cuda, and PyTorch finds no GPU.")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
