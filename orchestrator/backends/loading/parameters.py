"""A kernel folder's parameters: `+backend.block=256` goes to each kernel that has an argument called `block`."""

import ast
import functools
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from orchestrator.backends.loading.folder_layout import Implementation
from orchestrator.platform.source_files import files_in, syntax_tree

_SETTINGS = ("_target_", "name", "path", "variant", "tuned")


def parameters_in(backend: Mapping[str, Any]) -> dict[str, Any]:
    """Those in the config of a kernel folder."""
    return {key: backend[key] for key in sorted(backend) if key not in _SETTINGS}


def taken_by(kernel: Any, parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Only those that it names. A kernel with `**kwargs` most often hands them on to an operator."""
    try:
        declared = inspect.signature(kernel).parameters.values() if parameters else ()
    except (TypeError, ValueError):  # A compiled function has no signature.
        return {}
    names = {one.name for one in declared if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)}
    return {name: value for name, value in parameters.items() if name in names}


def bound(kernel: Any, parameters: Mapping[str, Any]) -> Any:
    """The kernel with the parameters that it takes. A class, such as `ModelNew`, takes them as it is built."""
    if not (taken := taken_by(kernel, parameters)):
        return kernel
    if isinstance(kernel, type):
        return type(kernel.__name__, (kernel,), {"__init__": functools.partialmethod(kernel.__init__, **taken)})  # type: ignore[misc]
    # The kernel's attributes stay behind, since one such as `for_layout` would call it without the parameters.
    return functools.update_wrapper(functools.partial(kernel, **taken), kernel, updated=())


def declared_names(root: Path, implementation: Implementation) -> set[str]:
    """What a kernel may take, by its text. If its function is made elsewhere, that is any argument in the folder."""
    if implementation.file.suffix != ".py":
        return set()
    functions = implementation.functions
    entries = [node for node in syntax_tree(implementation.file).body if getattr(node, "name", None) in functions]
    if entries and isinstance(entry := entries[-1], ast.FunctionDef) and not entry.decorator_list:
        return _arguments_in(entry.args)
    if entries and isinstance(entries[-1], ast.ClassDef):
        for method in entries[-1].body:
            if isinstance(method, ast.FunctionDef) and method.name == "__init__":
                return _arguments_in(method.args)
    return {name for file in files_in(root) if file.suffix == ".py" for name in _arguments_in(syntax_tree(file))}


def _arguments_in(tree: ast.AST) -> set[str]:
    lists = [node for node in ast.walk(tree) if isinstance(node, ast.arguments)]
    return {argument.arg for found in lists for argument in (*found.args, *found.kwonlyargs)}
