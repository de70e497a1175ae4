"""Compares the cases from a profiler trace with those from a capture."""

from orchestrator import notation

_ARITHMETIC = {f"aten.{name}{suffix}.Tensor" for name in ("add", "sub", "mul", "div") for suffix in ("", "_")}


def without_number(case):
    """The case, with the type of the Python number in a call such as `x * 0.5` in place of its value."""
    args, keywords = notation.parse(case.args)
    if case.op in _ARITHMETIC and isinstance(args[1], int | float):
        args[1] = type(args[1]).__name__
    return notation.case_id(case.op, (args, keywords))
