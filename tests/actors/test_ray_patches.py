"""Each patch and private setting of Ray still takes effect. Setting a name that Ray no longer reads raises nothing.

These read Ray's files and start no Ray, since one that is not patched would reach for the network.
"""

import ast
import functools
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from harness.helpers import ROOT

RAY = Path(find_spec("ray").origin).parent
OURS = "\n".join(file.read_text() for file in (ROOT / "orchestrator" / "actors").glob("*.py"))

STARTERS = ["start_api_server", "start_monitor", "start_log_monitor"]  # Methods of `Node` that are made to do nothing.
# For each other name that we set, the file of Ray that reads it, and how.
PATCHES = {
    "ENABLE_RAY_CLUSTER": ("_private/services.py", "ray_constants.ENABLE_RAY_CLUSTER"),
    "listen_error_messages": ("_private/worker.py", "target=listen_error_messages"),
}
VARIABLES = {
    "RAY_ADDRESS": ("_private/ray_constants.py", '"RAY_ADDRESS"'),
    "RAY_AUTH_MODE": ("_raylet.so", "AUTH_MODE"),
    "RAY_AUTH_TOKEN": ("_raylet.so", "RAY_AUTH_TOKEN"),
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": ("_private/ray_constants.py", '"RAY_ENABLE_UV_RUN_RUNTIME_ENV"'),
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": ("_private/ray_constants.py", '"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"'),
    "RAY_IGNORE_UNHANDLED_ERRORS": ("_private/worker.py", '"RAY_IGNORE_UNHANDLED_ERRORS"'),
    "RAY_USAGE_STATS_ENABLED": ("_common/usage/usage_constants.py", '"RAY_USAGE_STATS_ENABLED"'),
    "RAY_max_direct_call_object_size": ("_raylet.so", "max_direct_call_object_size"),
    "RAY_worker_niceness": ("_raylet.so", "worker_niceness"),
    "SPT_NOENV": ("_raylet.so", "SPT_NOENV"),
}
# What we call, pass or look for in Ray's output, where a change would show only on a cluster or after a crash.
RELIED_ON = {
    "available_resources_per_node": ("_private/state.py", "def available_resources_per_node("),
    "_node_ip_address": ("_private/worker.py", '"_node_ip_address"'),
    "_temp_dir": ("_private/worker.py", '"_temp_dir"'),
    "the raylet's address of its head": ("_private/services.py", "--gcs-address="),
    "the notice of a fatal signal": ("_raylet.so", "*** %s received at time="),
}
READERS = PATCHES | VARIABLES | RELIED_ON


@functools.cache
def functions_of_node():
    tree = ast.parse((RAY / "_private/node.py").read_text())
    return [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]


def calls_of(name, owner):
    """Each call of `owner.name` in Ray's node.py, with the name of the function that makes it."""
    return [
        (function.name, call)
        for function in functions_of_node()
        for call in ast.walk(function)
        if isinstance(call, ast.Call) and ast.unparse(call.func).endswith(f"{owner}.{name}")
    ]


def test_every_patch_and_variable_is_listed_here():
    patched = re.findall(r"\b(?:Node|constants|ray(?:\.\w+)*)\.(\w+) = ", OURS)
    assert set(patched) == {*STARTERS, *PATCHES}
    assert set(re.findall(r"\b(?:RAY|SPT)_\w+", OURS)) == set(VARIABLES)


@pytest.mark.parametrize("name", STARTERS)
def test_ray_starts_the_process_only_through_the_method_that_we_replace(name):
    assert {caller for caller, _ in calls_of(name, "services")} == {name}
    calls = [call for _, call in calls_of(name, "self")]
    assert calls and not any(call.args for call in calls)
    assert name == "start_api_server" or not any(call.keywords for call in calls)  # Only its stand-in takes any.


@pytest.mark.parametrize("name", READERS)
def test_ray_still_reads(name):
    file, text = READERS[name]
    is_there = text.encode() in (RAY / file).read_bytes()
    assert is_there, f"Ray's {file} no longer has {text}"
