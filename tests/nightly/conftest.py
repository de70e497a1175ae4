import pytest

from tests.analysis.lakes import Synthetic
from tests.nightly.scripted import Scripted


@pytest.fixture
def lake(tmp_path):
    return Synthetic(tmp_path / "lake")


@pytest.fixture
def scripted(tmp_path, in_process, monkeypatch):
    return Scripted(tmp_path, in_process, monkeypatch)
