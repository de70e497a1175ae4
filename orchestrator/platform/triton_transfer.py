"""Describes an interpreted launch, so that a process without the interpreter can compile it.

The interpreter replaces Triton's language and its library of functions, and does not put all of it back. So a kernel
travels as its source and the globals that it names. No module of the user's is imported on the other side.
"""

import ast
import copy
import importlib
import inspect
import io
import itertools
import linecache
import pickle
import sys
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from types import FunctionType, ModuleType
from typing import Any

from orchestrator.platform import triton_compat

_SHARED_PACKAGES = {"triton", *sys.stdlib_module_names} - {"__main__"}  # Both sides import these by name.
_MAX_MODULE_DEPTH = 4  # As in `package.ops.common.helper`.
_files = itertools.count()


@dataclass(frozen=True)
class TensorStandIn:
    """All that Triton asks of a tensor when it compiles."""

    dtype: str
    misalignment: int

    def data_ptr(self) -> int:
        return self.misalignment


@dataclass(frozen=True)
class Specialisation:
    """A launch without its tensors, and without the values that Triton does not compile in."""

    kernel: Any
    args: tuple[Any, ...]
    options: dict[str, Any]

    @classmethod
    def of(cls, kernel: Any, args: tuple[Any, ...], options: dict[str, Any]) -> "Specialisation":
        names = triton_compat.parameter_names(kernel)

        def reduced(name: str, value: Any) -> Any:
            return value if name not in names or triton_compat.is_constant(kernel, name) else _representative(value)

        named = {name: reduced(name, value) for name, value in options.items()}
        return cls(kernel, tuple(map(reduced, names, args)), named)

    def packed(self) -> tuple[bytes, dict[str, tuple[str, int]]]:
        """Its pickle, and the file and first line of each source in that. It raises for what cannot travel."""
        written = io.BytesIO()
        pickler = _SourcePickler(written)
        pickler.dump(self)
        return written.getvalue(), pickler.places


def _representative(value: Any) -> Any:
    """One of the values that Triton gives the same build."""
    if hasattr(value, "data_ptr"):
        return TensorStandIn(str(value.dtype), 0 if value.data_ptr() % 16 == 0 else 1)
    if triton_compat.is_descriptor(value):
        value = copy.copy(value)
        value.base, value.block_shape = _representative(value.base), list(value.block_shape)
        value.shape = value.strides = [0] * len(value.shape)
    elif isinstance(value, tuple):
        items = map(_representative, value)
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    elif type(value) is int and value != 1:
        start = 0 if -(2**31) <= value < 2**31 else 2**32 if value < 2**63 else 2**63  # i32, i64 or u64.
        return start + (16 if value % 16 == 0 else 2)
    return 0.5 if type(value) is float else value


class _SourcePickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.fast = True  # With no memo, equal launches give equal bytes.
        self.places: dict[str, tuple[str, int]] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType) and _is_shared(value.__name__):
            return importlib.import_module, (value.__name__,)
        if isinstance(value, _UsedPart):
            return _module, (value.name, value.members)
        function, decorator, options = triton_compat.decoration_of(value) or (value, None, {})
        home = str(getattr(function, "__module__", "builtins"))
        if home == __name__:
            return NotImplemented
        if isinstance(function, FunctionType):
            if home.partition(".")[0] == "triton":
                return _imported, (home, function.__qualname__)
            # The built-in kernels' helpers have other code in the interpreter than on a GPU.
            if not (_is_shared(home) or home.startswith("orchestrator.")):
                return _function, (*self._source_and_scope(function), decorator, options)
        if not _is_shared(home):
            raise pickle.PicklingError(f"it would need the module {home}")
        return NotImplemented

    def _source_and_scope(self, function: FunctionType) -> tuple[str, dict[str, Any]]:
        if triton_compat.is_builtin(function):
            raise pickle.PicklingError(f"{function.__name__} extends the language")
        code = function.__code__
        lines, first = inspect.getsourcelines(code)
        text = textwrap.dedent("".join(lines))
        kind = ast.Lambda if code.co_name == "<lambda>" else ast.FunctionDef
        (node,) = (one for one in ast.walk(ast.parse(text)) if isinstance(one, kind))
        source = ast.unparse(node) if kind is ast.Lambda else "".join(text.splitlines(True)[node.lineno - 1 :])
        self.places[source] = code.co_filename, first + node.lineno - 1
        nodes = list(ast.walk(ast.parse(source)))
        names = {one.id for one in nodes if isinstance(one, ast.Name)} - {*code.co_varnames, *code.co_cellvars}
        attributes = sorted({one.attr for one in nodes if isinstance(one, ast.Attribute)})
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        visible = function.__globals__ | {name: cell.cell_contents for name, cell in cells}
        return source, {name: _used_part(visible[name], attributes) for name in sorted(names & visible.keys())}


@dataclass(frozen=True)
class _UsedPart:
    """Stands for a module, with the members that a function may reach."""

    name: str
    members: dict[str, Any]


def _used_part(value: Any, attributes: list[str], depth: int = _MAX_MODULE_DEPTH) -> Any:
    if not isinstance(value, ModuleType) or _is_shared(value.__name__):
        return value
    used = [name for name in attributes if depth and hasattr(value, name)]
    return _UsedPart(value.__name__, {name: _used_part(getattr(value, name), attributes, depth - 1) for name in used})


def _is_shared(module: str) -> bool:
    return module.partition(".")[0] in _SHARED_PACKAGES


# What the pickle calls on the other side.


def _imported(module: str, name: str) -> Any:
    return reduce(getattr, name.split("."), importlib.import_module(module))


def _module(name: str, members: dict[str, Any]) -> ModuleType:
    module = ModuleType(name)
    vars(module).update(members)
    return module


def _function(source: str, scope: dict[str, Any], decorator: str | None, options: dict[str, Any]) -> Callable[..., Any]:
    module = f"kernel{next(_files)}"  # Triton tells functions of one name apart by their modules.
    file = f"<{module}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file  # Triton reads it from there.
    scope["__name__"] = module
    defined: dict[str, Any] = {}
    exec(compile(source if source.startswith("def") else f"_ = {source}", file, "exec"), scope, defined)
    (function,) = defined.values()
    return _imported("triton", decorator)(function, **options) if decorator else function
