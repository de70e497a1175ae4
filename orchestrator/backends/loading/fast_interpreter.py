"""Spares Triton's interpreter work that changes no result, and that takes most of its time."""

from orchestrator.backends.loading.after_import import after_import
from orchestrator.platform import triton_compat


def speed_up_interpreter() -> None:
    """Patches the interpreter, if and when it is imported."""
    after_import(triton_compat.INTERPRETER, triton_compat.remove_interpreter_overhead)
