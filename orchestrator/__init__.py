"""Check and time GPU kernels against PyTorch, across a Ray cluster, into a Parquet lake.

The names in `__all__` are the whole public Python API. They load on first use, so reading a lake imports neither
torch nor Ray.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "Backend": "orchestrator.backends",
    "Counts": "orchestrator.operators.problems.integers",
    "Draw": "orchestrator.operators.draw",
    "Evaluator": "orchestrator.cli.evaluator",
    "Indices": "orchestrator.operators.problems.integers",
    "Lake": "orchestrator.analysis.lake",
    "Offsets": "orchestrator.operators.problems.integers",
    "Unsupported": "orchestrator.errors",
    "UserError": "orchestrator.errors",
    "apply": "orchestrator.dispatch",
    "benchmark": "orchestrator.api",
    "capture": "orchestrator.suites.capture",
    "check": "orchestrator.api",
    "problem": "orchestrator.operators.problems.decorated",
    "recipe": "orchestrator.operators.rules",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'orchestrator' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
