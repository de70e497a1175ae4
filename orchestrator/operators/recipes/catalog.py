"""Every built-in rule. Importing a module of this folder defines its rules."""

import importlib
import pkgutil

from orchestrator.operators import recipes
from orchestrator.operators.rules import lookup

__all__ = ["lookup"]

for _module in pkgutil.iter_modules(recipes.__path__, f"{recipes.__name__}."):
    importlib.import_module(_module.name)
