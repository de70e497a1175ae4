"""The names of PyTorch's operators, read from its own list without importing it."""

import importlib.util
import re
from functools import cache
from pathlib import Path

from orchestrator.operators.migration import MIGRATIONS


@cache
def aten_operators() -> frozenset[str]:
    """Empty if the list is not where PyTorch has always put it. Workers then report what they cannot find."""
    spec = importlib.util.find_spec("torchgen")
    listing = Path(spec.origin).parent / "packaged/ATen/native/native_functions.yaml" if spec and spec.origin else None
    if not (listing and listing.is_file()):
        return frozenset()
    text = listing.read_text(encoding="utf-8")
    found = re.findall(r"(?m)^- func: ([\w.]+)\(", text)
    found += re.findall(r"[\w.]+", " ".join(re.findall(r"(?m)^ +autogen: (.*)", text)))
    return frozenset({f"aten.{name}" if "." in name else f"aten.{name}.default" for name in found} | MIGRATIONS.keys())
