"""Every built-in rule. Importing a module defines its rules."""

from orchestrator.operators.recipes import (  # noqa: F401
    attention,
    indexing,
    layout,
    losses,
    norm,
    pointwise,
    pooling,
    products,
    reduction,
    selection,
    sequence,
    softmax,
    statistics,
)
from orchestrator.operators.rules import lookup

__all__ = ["lookup"]
