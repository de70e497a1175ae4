import os
import shutil
from pathlib import Path

import pytest

# Triton reads this once, as it is imported. nvidia-smi tells of a GPU without the cost of importing torch.
if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.pop("RAY_ADDRESS", None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session")
def corpus():
    path = os.environ.get("ORCHESTRATOR_CORPUS")
    if not path or not Path(path).is_file():
        pytest.skip("ORCHESTRATOR_CORPUS does not name the full corpus")
    return str(Path(path).resolve())


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def triton_device():
    """Triton either compiles or interprets, for the whole process."""
    return "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"


@pytest.fixture
def in_process(tmp_path, monkeypatch, capsys):
    """Runs a command that must not need Ray, and returns its exit code, stdout and stderr."""
    from orchestrator.actors import cluster
    from orchestrator.cli import main

    def run(*argv):
        code = main([str(word) for word in argv])
        return code, *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cluster, "connect", lambda config: pytest.fail("Ray was started"))
    return run
