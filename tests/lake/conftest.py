import pytest

from orchestrator.lake import lease


@pytest.fixture(autouse=True)
def no_wait_for_rivals(monkeypatch):
    monkeypatch.setattr(lease, "_SETTLE_S", 0)
