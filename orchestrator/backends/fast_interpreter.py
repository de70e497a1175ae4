"""Spares Triton's interpreter two kinds of work that change no result, and that take most of its time."""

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
