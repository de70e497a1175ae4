from pathlib import Path
from types import SimpleNamespace

import pytest

from orchestrator.suites import opinfo


@pytest.mark.parametrize("source", ["opinfo_samples.py", "capture.py", "recorder.py", "families.py"])
def test_the_samples_are_collected_again_once_the_code_that_makes_them_changes(source, tmp_path, monkeypatch):
    collections = []

    def collect(command, **options):
        collections.append(command)
        Path(command[-1]).touch()
        return SimpleNamespace(returncode=0)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(opinfo.subprocess, "run", collect)
    first = opinfo.fetch()
    assert (opinfo.fetch(), len(collections)) == (first, 1)

    read = Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read(path) + (b"\n" if path.name == source else b""))
    assert opinfo.fetch() != first
    assert len(collections) == 2
