"""Small cases that between them reach every path of the built-in kernels, in a module for each kind of operator."""

import importlib
import pkgutil

CASES = [
    case
    for module in pkgutil.iter_modules(__path__)
    for case in importlib.import_module(f"{__name__}.{module.name}").CASES
]
