"""Hashes of a reference's code. Comments, docstrings, layout and unrelated code in the same file do not move them.

Constants and plain functions are spelled by value. Anything else is known by a slice of the source, which is hashed
too if it holds more than the spelling does. Case ids are frozen, and so is the spelling.
"""

import ast
import functools
import hashlib
import inspect
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import torch

from orchestrator.operators.problems.slicing import STANDARD_PACKAGES, Slice, UserCode
from orchestrator.operators.problems.statements import SourceFile, Statement, first_line, names_in
from orchestrator.platform.source_files import is_library
from orchestrator.platform.torch_compat import OpOverload, OpOverloadPacket

_PLAIN = (bool, int, float, complex, str, bytes, type(None), torch.dtype)
_CACHED_FUNCTION = type(functools.cache(abs))
_ASKS_THE_MACHINE = re.compile(r"\b(cuda|accelerator)\.\w+\(|cpu_count\(|get_default_device\(")


def digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def essence_of_file(code: UserCode) -> list[Any]:
    """The whole of a file's code, and then what it uses from the user's other files."""
    used = Slice(code)
    used.add_unnamed_dependencies(code.main, [statement.node for statement in code.main.statements])
    used.add_side_effects()
    return [ast.unparse(code.main.tree), *used.text(without=set(code.main.statements))]


def essence_of(values: list[Any], code: UserCode, declaration: list[Statement]) -> list[Any]:
    """Values with all of the user's code and constants that they use. `declaration` is where they were given."""
    speller = _Speller(code)
    spelling, is_complete = speller.spell_whole(values)
    if not is_complete:
        speller.rest.add_statements(declaration)
    speller.rest.add_side_effects()
    return [spelling, *speller.rest.text(without=speller.spelled)]


class _Speller:
    def __init__(self, code: UserCode) -> None:
        self.rest = Slice(code)  # what makes the values that cannot be spelled in full
        self.spelled: set[Statement] = set()
        self._code = code
        self._seen: dict[int, Any] = {}
        self._open_containers: list[int] = []
        self._is_complete = True

    def spell_whole(self, value: Any) -> tuple[Any, bool]:
        """The spelling, and whether it says all about the value. The globals that functions name are seen to apart."""
        outer, self._is_complete = self._is_complete, True
        spelling = self._spell(value)
        is_complete, self._is_complete = self._is_complete, outer
        return spelling, is_complete

    def _incomplete(self, spelling: Any = None) -> Any:
        self._is_complete = False
        return spelling

    def _spell(self, value: Any) -> Any:
        if isinstance(value, (*_PLAIN, list, tuple, dict)) and _adds_behaviour(type(value)):
            self._incomplete()
        if isinstance(value, _PLAIN):
            return repr(value)
        if isinstance(value, list | tuple | dict):
            return self._spell_items(value)
        if isinstance(value, functools.partial):
            return self._spell([value.func, value.args, value.keywords])
        return self._spell_code(value) if callable(value) or isinstance(value, ModuleType) else self._incomplete()

    def _spell_items(self, container: list[Any] | tuple[Any, ...] | dict[Any, Any]) -> Any:
        if self._open_containers.count(id(container)) > len(self._seen):
            return self._incomplete()  # It holds itself, and not by way of a function.
        self._open_containers.append(id(container))
        items = [self._spell(item) for item in (container.items() if isinstance(container, dict) else container)]
        self._open_containers.pop()
        return items

    def _spell_code(self, outer: Any) -> Any:
        value = inspect.unwrap(outer) if callable(outer) else outer
        if value is not outer and not (isinstance(outer, _CACHED_FUNCTION) and outer.__wrapped__ is value):
            self._incomplete()
        name = getattr(value, "__name__", None)
        if not (path := _users_file(value)):
            return name if _is_known_by_name(value) else self._incomplete(name)
        if id(value) in self._seen:
            namesakes = [other for other in self._seen.values() if other.__name__ == name]
            return name if isinstance(value, FunctionType) and len(namesakes) == 1 else self._incomplete(name)
        self._seen[id(value)] = value
        file = self._code.file(path)
        if isinstance(value, FunctionType):
            return list(self._spell_function(value, file))
        if isinstance(value, ModuleType):
            self.spelled.update(file.statements)
            self.rest.add_statements(file.statements)
            return self._incomplete(ast.unparse(file.tree))
        classes = [node for node in ast.walk(file.tree) if isinstance(node, ast.ClassDef) and node.name == name]
        self.spelled.update(one for one in file.statements if one.original in classes[:1])
        return self._incomplete(ast.unparse(classes[0]) if classes else name)

    def _spell_function(self, function: FunctionType, file: SourceFile) -> Iterator[Any]:
        if vars(function):
            self._incomplete()
        yield self._spell([function.__defaults__, function.__kwdefaults__])
        code = function.__code__
        enclosed = dict(_closure_of(function))
        for node in ast.walk(file.tree):
            if isinstance(node, ast.FunctionDef | ast.Lambda) and first_line(node) == code.co_firstlineno:
                parameters = [one.arg for one in ast.walk(node.args) if isinstance(one, ast.arg)]
                body: list[Any] = node.body if isinstance(node.body, list) else [node.body]
                yield parameters, [ast.unparse(statement) for statement in body]
                self.rest.add_unnamed_dependencies(file, body)
                for name in sorted(names_in(body) - {*parameters, *code.co_varnames, "__file__", "__name__"}):
                    if name in enclosed:
                        yield name, self._spell(enclosed[name]) or self._assignments(name, file)
                    elif name in function.__globals__:
                        yield name, self._spell_global(name, function.__globals__[name], file)

    def _spell_global(self, name: str, value: Any, file: SourceFile) -> Any:
        if isinstance(value, (*_PLAIN, list, tuple, dict)) and self._depends_on_machine(name, value, file):
            spelling, is_complete = None, False
        else:
            spelling, is_complete = self.spell_whole(value)
        if isinstance(value, str) and any(repr(value) in one.text for one in file.binding(name)):
            self.rest.add_data_file(file, value)
        if not is_complete:
            self.rest.add_variable(file, name)
        elif len(binding := file.binding(name)) == 1 and binding[0].binds == {name}:
            self.spelled.update(binding)
        return spelling or self._assignments(name, file)

    def _depends_on_machine(self, name: str, value: Any, file: SourceFile) -> bool:
        """Whether a worker may have another value: a path from `__file__`, or a device chosen by `is_available`."""
        made_by = Slice(self._code)
        made_by.add_variable(file, name)
        source = "\n".join(one.text for one in made_by.statements if not one.is_definition)
        is_own_path = isinstance(value, str) and Path(value).is_absolute() and "__file__" in source
        return is_own_path or bool(_ASKS_THE_MACHINE.search(source))

    def _assignments(self, name: str, file: SourceFile) -> list[str]:
        found = [one for one in file.statements if name in names_in(_targets(one.original))]
        self.spelled.update(found)
        return [ast.unparse(one.original) for one in found]


def _targets(node: ast.stmt) -> list[ast.expr]:
    if isinstance(node, ast.Assign):
        return node.targets
    return [node.target] if isinstance(node, ast.AnnAssign | ast.AugAssign) else []


def _closure_of(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # The variable was never set.
            continue


def _package_of(value: Any) -> str:
    module = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return str(module or "builtins").partition(".")[0]


def _adds_behaviour(kind: type) -> bool:
    """Whether a subclass of a number or a container, such as an enum or a named tuple, is more than its contents."""
    return kind is defaultdict or hasattr(kind, "_fields") or _package_of(kind) not in {*STANDARD_PACKAGES, "numpy"}


def _is_known_by_name(value: Any) -> bool:
    """Whether it is a library's module, or a function or class of PyTorch or Python with no state of its own."""
    if isinstance(value, ModuleType):
        return bool(getattr(value, "__file__", None)) or _package_of(value) in STANDARD_PACKAGES
    is_bound = not isinstance(getattr(value, "__self__", None), ModuleType | None)
    is_local = "<locals>" in getattr(value, "__qualname__", "")
    is_aten = isinstance(value, OpOverload | OpOverloadPacket) and str(value).startswith("aten.")
    is_routine = inspect.isroutine(value) or inspect.isclass(value)
    return is_aten or (is_routine and _package_of(value) in STANDARD_PACKAGES and not is_bound and not is_local)


def _users_file(value: Any) -> Path | None:
    """Where a function, class or module is defined, unless that is in a library."""
    try:
        file = Path(inspect.getfile(value))
    except (TypeError, OSError):
        return None
    # The problems that we ship are installed too, and are loaded as a user's are.
    is_problem_file = _package_of(value).startswith("_problems_")
    is_foreign = is_library(file) or _package_of(value) in ("torch", "triton", "orchestrator")
    return file if (is_problem_file or not is_foreign) and file.suffix == ".py" and file.is_file() else None
