"""Operator names: their spellings, and whether PyTorch has them."""

import re
from functools import cache

from orchestrator.errors import suggestion
from orchestrator.operators.aten_list import aten_operators
from orchestrator.operators.permitted import refusal
from orchestrator.redaction import redact

_NAME = re.compile(r"\w{1,200}(\.\w{1,200}){0,2}", re.ASCII)


@cache
def qualified(name: str) -> str:
    """Gives the full name: `torch.ops.aten.relu`, `aten::relu` and `relu` are all `aten.relu.default`."""
    plain = name.removeprefix("torch.ops.").replace("::", ".")
    if not _NAME.fullmatch(plain):
        raise ValueError(f"'{redact(name)[:80]}' is not an operator's name, such as aten.add.Tensor")
    parts = plain.split(".")
    if len(parts) == 1 or (len(parts) == 2 and f"aten.{plain}" in aten_operators()):
        parts.insert(0, "aten")
    return ".".join([*parts, "default"][:3])


def problem(op: str) -> str | None:
    """Why a suite cannot name this operator. Whether a user's own exists shows only where the plugins are imported."""
    if why := refusal(op):
        return f"{op} is not allowed: {why}"
    namespace, packet, _ = op.split(".")
    if namespace != "aten":
        meant = namespace.lower() == "aten" or suggestion(namespace, ["aten"])
        twin = "aten" + op.removeprefix(namespace)
        return f"there is no operator {op}. Did you mean {twin}?" if meant and twin in aten_operators() else None
    if op in aten_operators() or not aten_operators():
        return None
    overloads = [name for name in aten_operators() if name.startswith(f"aten.{packet}.") and not name.endswith("out")]
    if overloads:
        return f"PyTorch has no operator {op}. It needs one of these overloads: {', '.join(sorted(overloads))}."
    return f"PyTorch has no operator {op}.{suggestion(op, aten_operators()) or ' operators.exclude leaves it out.'}"
