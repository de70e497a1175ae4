import atexit
import ctypes
import fcntl
import gc
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from harness import warm
from orchestrator.backends.loading.after_import import after_import

# Triton reads this once, as it is imported. nvidia-smi tells of a GPU without the cost of importing torch.
if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"
os.environ.setdefault("OMP_NUM_THREADS", "1")
# With a cold cache, Inductor would build a probe for each of the CPU's vector extensions, and precompile their headers.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
os.environ.setdefault("TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS", "0")
os.environ.setdefault("ORCHESTRATOR_SHARE_GPUS", "true")  # This process may hold a CUDA context while its sweeps run.
os.environ.pop("RAY_ADDRESS", None)
# Sweeps record there which code the user has named. The processes of pytest-xdist inherit the first one's folder.
if "PYTEST_XDIST_WORKER" not in os.environ:
    os.environ["XDG_STATE_HOME"] = tempfile.mkdtemp(prefix="orchestrator-state-")
    atexit.register(shutil.rmtree, os.environ["XDG_STATE_HOME"], ignore_errors=True)


# The files whose tests take tens of seconds. They go first, so that the short tests fill in at the end.
_SLOW = [f"test_{name}" for name in ("stopping", "resume", "faults", "sweep", "cluster", "html", "s3", "packaging")]
_SLOW += ["test_manual", "test_engine", "test_reported_bugs", "test_ranks", "test_ending", "test_engine_processes"]
_SLOW += ["test_serve", "test_changed_since", "test_other_tools", "test_evaluator"]
_FORKS = pytest.StashKey[str | None]()


def pytest_configure(config):
    gc.disable()  # Collecting the tests imports PyTorch, which leaves little garbage among a million objects.
    after_import("orchestrator.cli.composition", _remember_config_groups)
    after_import("triton.runtime.cache", _spare_hashing_triton)
    _keep_freed_memory()
    # With a GPU every process starts as a user's does.
    if warm.is_possible() and not shutil.which("nvidia-smi"):
        sys.executable = warm.REAL_PYTHON
        config.stash[_FORKS] = warm.enable(getattr(config, "workerinput", {}).get("forks"))


def _keep_freed_memory():
    """glibc would hand each large array back to the system, and fault its pages in again for the next."""
    trim_threshold, mmap_threshold = -1, -3
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(trim_threshold, 256 << 20)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)


def _remember_config_groups(composition):
    from tests import configs

    configs.remember_groups(composition)


def _spare_hashing_triton(cache):
    """Inductor asks for a hash of all of Triton, even on a CPU. With a GPU, our builds must be those of the workers."""
    if os.environ.get("TRITON_INTERPRET") == "1":
        cache.triton_key = lambda: f"interpreter {sys.modules['triton'].__version__}"


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(config, specs):
    """The processes of pytest-xdist are forks too, and share their server."""
    for spec in specs if _FORKS in config.stash else ():
        spec.python = warm.python()


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["forks"] = node.config.stash.get(_FORKS, None)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """The first process of pytest-xdist to reach a file rewrites its assertions, and the others read the bytecode."""
    if not isinstance(collector, pytest.Module):
        return (yield)
    with collector.path.open() as file, mock.patch.object(sys, "dont_write_bytecode", False):
        fcntl.flock(file, fcntl.LOCK_EX)
        return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    def rank(item):
        if "compile" in item.originalname and item.path.stem in ("test_triton", "test_others"):
            return -1
        if item.path.stem in _SLOW:
            return _SLOW.index(item.path.stem)
        is_long = item.get_closest_marker("xdist_group") or "shared_ray" in item.fixturenames
        return len(_SLOW) if is_long else len(_SLOW) + 1

    for item in items:
        if "shared_ray" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
        elif hasattr(item.function, "hypothesis"):  # In each process, it first reads all our source for constants.
            item.add_marker(pytest.mark.xdist_group("hypothesis"))
    items.sort(key=rank)


def pytest_collection_finish():
    gc.freeze()  # each full collection would otherwise walk all of PyTorch's modules
    gc.set_threshold(20_000)
    gc.enable()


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


@pytest.fixture(scope="session")
def corpus_cases(corpus):
    """Reading it takes seconds, so the tests that use it share an `xdist_group`."""
    from orchestrator import suites
    from orchestrator.config import OperatorsConfig, SuiteConfig

    return suites.load(SuiteConfig("file", corpus), OperatorsConfig()).cases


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
    monkeypatch.setattr(cluster, "connect", lambda *_, **__: pytest.fail("Ray was started"))
    return run


@pytest.fixture
def here(tmp_path, monkeypatch, capfd):
    """Runs a command in this process, which saves its imports, and returns what `helpers.run` would."""
    from harness.light_workers import lighten
    from orchestrator.cli import main

    def run(*argv, light=False):
        with pytest.MonkeyPatch.context() as patch:
            if light:
                lighten(patch.setattr)
            code = main([str(word) for word in argv])
        return subprocess.CompletedProcess(argv, code, *capfd.readouterr())

    monkeypatch.chdir(tmp_path)
    return run


@pytest.fixture(scope="module")
def shared_ray():
    """One node with eight logical A100s. Yields its address, and the environment that a driver needs to join it.

    An idle Ray uses as much CPU in a minute as it takes to start, so it is not kept for the whole session.
    """
    from harness.nodes import nodes

    before = dict(os.environ)
    with nodes() as cluster:
        cluster.add(8)
        needed = {name: value for name, value in os.environ.items() if name.startswith("RAY_AUTH")}
        os.environ.clear()
        os.environ.update(before)
        yield cluster.address, needed


@pytest.fixture
def sweep(here, shared_ray, monkeypatch):
    """Like `here`, for a sweep: on real workers, in a Ray that is already running."""
    address, needed = shared_ray
    for name, value in needed.items():
        monkeypatch.setenv(name, value)
    return lambda *argv, **options: here(*argv, f"cluster.address={address}", **options)
