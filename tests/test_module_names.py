"""Modules and folders that the source names in strings exist, so that moving one cannot switch a check off silently."""

from importlib.util import find_spec
from pathlib import Path

import pytest

from orchestrator.actors import flight_recorder, fork_server
from orchestrator.backends.loading import loaded_files
from orchestrator.engine import pipeline
from orchestrator.engine.checking import tracebacks


@pytest.mark.parametrize("name", [*loaded_files._LOADERS, fork_server.ENGINE])
def test_a_named_module_exists(name):
    """A prefix that ends in a dot stands for the modules of a package."""
    spec = find_spec(name.removesuffix("."))
    assert spec and spec.origin  # A folder that a move left behind, with only its __pycache__, has no origin.
    assert name.endswith(".") == (spec.submodule_search_locations is not None)


def test_tracebacks_tell_the_built_in_kernels_from_the_engine():
    kernels = str(Path(find_spec("orchestrator.backends.triton").origin).parent / "kernels" / "softmax.py")
    assert [tracebacks.is_plumbing(file) for file in (kernels, pipeline.__file__)] == [False, True]
    frames = [f'  File "{file}", line 1' for file in (kernels, pipeline.__file__)]
    assert [bool(flight_recorder._ENGINES_FRAMES.search(frame)) for frame in frames] == [False, True]
