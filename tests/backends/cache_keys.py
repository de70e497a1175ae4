"""Prints each Triton function's key in the compile cache, having asked for them in the order `1` or `-1`."""

import json
import sys

from triton.runtime.jit import JITFunction

import orchestrator.backends.triton as package

functions = {
    f"{value.fn.__module__}.{value.fn.__name__}": value
    for name, module in list(sys.modules.items())
    if name.startswith(package.__name__)
    for value in vars(module).values()
    if isinstance(value, JITFunction)
}
print(json.dumps({name: functions[name].cache_key for name in sorted(functions)[:: int(sys.argv[1])]}))
