"""Hashes of a reference's code. Comments, docstrings, layout and unrelated code in the same file do not move them."""

import ast
import functools
import hashlib
import inspect
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import torch

_PLAIN = (bool, int, float, complex, str, bytes, type(None), torch.dtype)
_DEFINITIONS = (ast.Module, ast.ClassDef, ast.FunctionDef)


def digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def essence_of_source(source: str) -> str:
    return ast.unparse(_parsed(source))


def essence_of(value: Any, seen: set[int] | None = None) -> Any:
    """A constant, or a function with all of the user's code and constants that it names. None for anything else."""
    seen = set() if seen is None else seen
    if isinstance(value, _PLAIN):
        return repr(value)
    if isinstance(value, list | tuple):
        return [essence_of(item, seen) for item in value]
    if isinstance(value, dict):
        return essence_of(list(value.items()), seen)
    if isinstance(value, functools.partial):
        return essence_of([value.func, value.args, value.keywords], seen)
    if not (callable(value) or isinstance(value, ModuleType)):
        return None
    value = inspect.unwrap(value) if callable(value) else value
    if not (file := _users_file(value)) or id(value) in seen:
        return getattr(value, "__name__", None)
    seen.add(id(value))
    if isinstance(value, FunctionType):
        return list(_essence_of_function(value, _parsed(file.read_text()), seen))
    return essence_of_source(file.read_text() if isinstance(value, ModuleType) else inspect.getsource(value).strip())


def _essence_of_function(function: FunctionType, module: ast.Module, seen: set[int]) -> Iterator[Any]:
    yield essence_of([function.__defaults__, function.__kwdefaults__], seen)
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    scope = function.__globals__ | {name: cell.cell_contents for name, cell in cells}
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef | ast.Lambda) and _first_line(node) == function.__code__.co_firstlineno:
            parameters = [one.arg for one in ast.walk(node.args) if isinstance(one, ast.arg)]
            body = node.body if isinstance(node.body, list) else [node.body]
            yield parameters, [ast.unparse(statement) for statement in body]
            for name in sorted((_names(body) - {*parameters, *function.__code__.co_varnames}) & scope.keys()):
                # A tensor or any other object is known by the statements that make it.
                yield name, essence_of(scope[name], seen) or _statements_binding(name, module)


def _first_line(node: ast.FunctionDef | ast.Lambda) -> int:
    return min(one.lineno for one in [node, *getattr(node, "decorator_list", [])])


def _names(nodes: list[Any]) -> set[str]:
    return {one.id for node in nodes for one in ast.walk(node) if isinstance(one, ast.Name)}


def _statements_binding(name: str, module: ast.Module) -> list[str]:
    assignments = [node for node in module.body if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign)]
    targets = [(node, node.targets if isinstance(node, ast.Assign) else [node.target]) for node in assignments]
    return [ast.unparse(node) for node, bound in targets if name in _names(bound)]


def _users_file(value: Any) -> Path | None:
    """Where a function, class or module is defined, unless that is in a library."""
    try:
        file = Path(inspect.getfile(value))
    except (TypeError, OSError):
        return None
    installed = {"site-packages", "dist-packages"} & set(file.parts) or file.is_relative_to(
        sysconfig.get_path("stdlib")
    )
    # The problems that we ship are installed too, and are loaded as a user's are.
    is_problem_file = getattr(value, "__module__", "").startswith("_problems_")
    return file if (is_problem_file or not installed) and file.suffix == ".py" and file.is_file() else None


def _parsed(source: str) -> ast.Module:
    tree = ast.parse(source.removeprefix("\ufeff"))
    for node in ast.walk(tree):
        if isinstance(node, _DEFINITIONS) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    return tree
