"""Prints each Triton function's key in the compile cache, twice: asked for in one order, and in the other."""

import json
import multiprocessing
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


def keys(step):
    return {name: functions[name].cache_key for name in sorted(functions)[::step]}


with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as fresh_processes:
    print(json.dumps(fresh_processes.map(keys, [1, -1], chunksize=1)))
