"""Spares Triton's interpreter work that changes no result, and that takes most of its time."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from orchestrator.backends.after_import import after_import


def speed_up_interpreter() -> None:
    """Takes effect if and when the interpreter is imported."""
    after_import("triton.runtime.interpreter", _speed_up)


def _speed_up(interpreter: Any) -> None:
    # It works out whether each integer operation overflows, and looks at the answer only in debug mode.
    builder = interpreter.interpreter_builder
    if not builder.options.debug:
        builder.options = replace(builder.options, sanitize_overflow=False)
    if hasattr(interpreter, "_LangPatchScope"):
        interpreter._patch_lang = _once_a_launch(interpreter._patch_lang)
        interpreter._patch_builtin = functools.partial(_patch_builtins, interpreter)
        interpreter._get_np_dtype = _once_a_type(interpreter._get_np_dtype)


def _once_a_type(numpy_type: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """For most operations, Triton builds its whole table of NumPy's types to look one up."""
    known: dict[str, Any] = {}

    def look_up(dtype: Any) -> Any:
        if (name := dtype.scalar.name) not in known:
            known[name] = numpy_type(dtype)
        return known[name]

    return look_up


def _patch_builtins(interpreter: Any, owner: Any, *how: Any) -> None:
    """As Triton's own does, but without listing and sorting all that a module or a class holds for each launch."""
    for name in _function_names(owner, len(vars(owner))):
        if interpreter.tl.core.is_builtin(member := getattr(owner, name)):
            interpreter._patch_attr(owner, name, member, *how)


@functools.cache
def _function_names(owner: Any, _size: int) -> list[str]:
    """The size is part of the key, so that a function which a library adds later is found."""
    return [name for name, _ in inspect.getmembers(owner, callable)]


def _once_a_launch(patch_language: Callable[..., Any]) -> Callable[..., Any]:
    """A launch swaps the language's functions for interpreted ones, and Triton does so anew for each call inside it."""
    patched: set[int] = set()  # the modules whose view of the language has been patched since the last launch ended

    def patch(function: Any) -> Any:
        is_new = id(function.__globals__) not in patched
        scope = patch_language(function) if is_new else None
        patched.add(id(function.__globals__))

        def restore() -> None:
            patched.clear()
            if scope:
                scope.restore()

        return SimpleNamespace(restore=restore)

    return patch
