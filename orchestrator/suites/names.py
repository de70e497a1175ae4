"""Operator names: their spellings, and whether PyTorch has them. Reads PyTorch's own list without importing it."""

import importlib.util
import re
from functools import cache
from pathlib import Path

from orchestrator.errors import suggestion
from orchestrator.operators.migration import MIGRATIONS
from orchestrator.operators.permitted import refusal

_NAME = re.compile(r"\w{1,200}(\.\w{1,200}){0,2}", re.ASCII)


@cache
def qualified(name: str) -> str:
    """`torch.ops.aten.relu`, `aten::relu` and `relu` are all `aten.relu.default`."""
    plain = name.removeprefix("torch.ops.").replace("::", ".")
    if not _NAME.fullmatch(plain):
        raise ValueError(f"'{name[:80]}' is not an operator's name, such as aten.add.Tensor")
    parts = plain.split(".")
    if len(parts) == 1 or (len(parts) == 2 and f"aten.{plain}" in _aten()):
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
        return f"there is no operator {op}. Did you mean {twin}?" if meant and twin in _aten() else None
    if op in _aten() or not _aten():
        return None
    overloads = sorted(name for name in _aten() if name.startswith(f"aten.{packet}.") and not name.endswith("out"))
    hint = f" It needs one of these overloads: {', '.join(overloads)}." if overloads else suggestion(op, _aten())
    return f"PyTorch has no operator {op}.{hint or ' operators.exclude leaves it out.'}"


@cache
def _aten() -> frozenset[str]:
    """Empty if the list is not where PyTorch has always put it. Workers then report what they cannot find."""
    spec = importlib.util.find_spec("torchgen")
    listing = Path(spec.origin).parent / "packaged/ATen/native/native_functions.yaml" if spec and spec.origin else None
    if not (listing and listing.is_file()):
        return frozenset()
    text = listing.read_text(encoding="utf-8")
    found = re.findall(r"(?m)^- func: ([\w.]+)\(", text)
    found += re.findall(r"[\w.]+", " ".join(re.findall(r"(?m)^ +autogen: (.*)", text)))
    return frozenset({f"aten.{name}" if "." in name else f"aten.{name}.default" for name in found} | MIGRATIONS.keys())
