import logging

import pytest

from orchestrator import dispatch
from tests.dispatch.runs import Runs


@pytest.fixture(params=["cpp", "python"])
def path(request, monkeypatch):
    """With the fast path, or as on a machine that has no C++ compiler."""
    if request.param == "python":
        monkeypatch.setattr(dispatch, "fast_path_library", lambda device_type: None)
    return request.param


@pytest.fixture
def runs(tmp_path, device, path):
    if path == "cpp":
        assert dispatch.fast_path_library(device)
    return Runs(tmp_path, device)


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("orchestrator"), "propagate", True)
    return caplog
