"""Loading a stored run's kernels: only trusted and unchanged ones, and without a trace in the process."""

import importlib
import json
import os
import subprocess
import sys
from dataclasses import asdict

import pytest
import torch

from harness import warm
from harness.helpers import ROOT
from harness.lakes import Synthetic, cases
from orchestrator import UserError
from orchestrator.backends.directory import DirectoryBackend
from orchestrator.backends.loading.fresh_import import user_modules
from orchestrator.backends.loading.source_bundle import collect_sources
from orchestrator.config import INDUCTOR_BACKEND, Config
from orchestrator.dispatch.run_kernels import RunKernels
from orchestrator.lake import trust
from tests.backends.folders import TARGET, kernel_file, write

RELU = torch.ops.aten.relu.default
MARKING = "open('MARK', 'w').close()\n"
CLASS = """
class Backend:
    def __init__(self, answer=1): self.answer = answer
    def kernel(self, op): return lambda: self.answer
    def digest(self): return "d1"
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    # An earlier test's `debug` leaves this finder in place, and it would lead each test to the last one's modules.
    monkeypatch.setattr(sys, "meta_path", [finder for finder in sys.meta_path if finder is not user_modules])
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    yield
    for name in [name for name in sys.modules if name.startswith("run_kernels_")]:
        del sys.modules[name]


def run_of(tmp_path, backend, plugins=(), own=True, digest="d1"):
    """Stores a run without importing its code, and returns the arguments of `RunKernels`."""
    config, lake = asdict(Config(backend=backend, plugins=list(plugins))), Synthetic(tmp_path / "lake")
    lake.count = len(lake.reader().run_ids())
    if backend["_target_"] == TARGET:
        digest = DirectoryBackend(backend["path"]).digest()
    digest += collect_sources(backend, list(plugins)).module_digest
    if own:
        trust.remember(config)
    run_id = lake.add(cases(1), config=json.dumps(config), backend_digest=digest)
    return lake.reader(), lake.reader().find(run_id)


def folder_run(tmp_path, files, name="kernels", **options):
    return run_of(tmp_path, {"_target_": TARGET, "path": str(write(tmp_path / name, files))}, **options)


def process_state():
    builders = vars(importlib.import_module("torch.utils.cpp_extension"))
    return list(sys.meta_path), list(sys.path), dict(os.environ), builders["load"], builders["load_inline"]


def test_another_users_folder_and_plugins_run_only_once_they_are_named(tmp_path):
    plugin = write(tmp_path, {"run_kernels_plugin.py": MARKING}) / "run_kernels_plugin.py"
    run = folder_run(tmp_path, kernel_file("relu", MARKING, "return 1"), plugins=[str(plugin)], own=False)
    for partly in ({}, {"kernels": "kernels"}, {"plugins": [plugin]}):
        with pytest.raises(UserError, match=r"have not named.*kernels=.*plugins="):
            RunKernels(*run, **partly)
    assert not (tmp_path / "MARK").exists()
    assert RunKernels(*run, kernels="kernels", plugins=[plugin]).kernel(RELU)() == 1


def test_another_users_class_runs_only_once_it_is_named(tmp_path):
    write(tmp_path, {"run_kernels_class.py": MARKING + CLASS})
    run = run_of(tmp_path, {"_target_": "run_kernels_class.Backend", "answer": 5}, own=False)
    for partly in ({}, {"kernels": "."}, {"backend": "another.Backend"}):
        with pytest.raises(UserError, match=r"have not named.*run_kernels_class\.Backend"):
            RunKernels(*run, **partly)
    assert not (tmp_path / "MARK").exists()
    assert RunKernels(*run, backend="run_kernels_class.Backend").kernel(RELU)() == 5


def test_a_target_inside_a_folders_settings_is_not_called(tmp_path):
    root = write(tmp_path / "kernels", kernel_file("relu", body="return 1"))
    nested = {"_target_": "io.FileIO", "file": "MARK", "mode": "w"}
    run = run_of(tmp_path, {"_target_": TARGET, "path": str(root), "block": nested}, own=False)
    with pytest.raises(UserError, match=r"backend\.block\._target_=io\.FileIO"):
        RunKernels(*run, kernels=root)
    assert not (tmp_path / "MARK").exists()


def test_a_secret_is_given_again(tmp_path):
    write(
        tmp_path,
        {"run_kernels_class.py": CLASS.replace("answer=1): self.answer = answer", "api_key): self.answer = api_key")},
    )
    run = run_of(tmp_path, {"_target_": "run_kernels_class.Backend", "api_key": "abc"})
    with pytest.raises(UserError, match=r"had a secret in backend\.api_key"):
        RunKernels(*run)
    assert RunKernels(*run, backend={"api_key": "abc"}).kernel(RELU)() == "abc"


def test_a_run_of_inductor_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"call torch\.compile"):
        RunKernels(*run_of(tmp_path, {"_target_": INDUCTOR_BACKEND}))


def test_an_edited_class_is_refused_before_it_is_imported(tmp_path):
    write(tmp_path, {"run_kernels_class.py": CLASS})
    run = run_of(tmp_path, {"_target_": "run_kernels_class.Backend"})
    write(tmp_path, {"run_kernels_class.py": MARKING + CLASS})
    with pytest.raises(UserError, match="have changed since run"):
        RunKernels(*run)
    assert not (tmp_path / "MARK").exists()


def test_an_edited_folder_is_refused_and_leaves_nothing_behind(tmp_path):
    run = folder_run(tmp_path, kernel_file("relu", body="return 1"))
    write(tmp_path / "kernels", {"helper.py": ""})
    before = process_state()
    with pytest.raises(UserError, match="have changed since run"):
        RunKernels(*run)
    assert process_state() == before


def test_the_process_is_as_it_was_outside_the_block_and_lazy_imports_work_inside(tmp_path):
    head = f"""
        import os, sys, torch
        sys.path.insert(0, {str(tmp_path / "library")!r})
        os.environ["RUN_KERNELS_MODE"] = "fast"
        torch.backends.cudnn.benchmark = True
        def lazily(name):
            import importlib
            return importlib.import_module(name).ANSWER, os.environ["RUN_KERNELS_MODE"]
    """
    helpers = {f"relu/helper{n}.py": f"ANSWER = {n}" for n in (1, 2)}
    write(tmp_path / "library", {f"run_kernels_outside{n}.py": f"ANSWER = {n}" for n in (1, 2)})
    run = folder_run(tmp_path, kernel_file("relu", head, "return lazily") | helpers)
    before = process_state()
    loaded = RunKernels(*run)
    assert process_state() == before
    for n in (1, 2):
        with loaded.import_hooks():
            lazily = loaded.kernel(RELU)()
            assert lazily(f"helper{n}") == lazily(f"run_kernels_outside{n}") == (n, "fast")
            assert hasattr(torch.utils.cpp_extension.load_inline, "is_managed")
        assert process_state() == before
    assert not torch.backends.cudnn.benchmark


def test_blocks_of_several_runs_may_overlap(tmp_path):
    body = "import late\nreturn late.ANSWER"
    runs = [
        folder_run(tmp_path, kernel_file("relu", body=body) | {"late.py": f"ANSWER = {n}"}, f"k{n}") for n in (1, 2)
    ]
    before = process_state()
    first, second = (RunKernels(*run) for run in runs)
    blocks = first.import_hooks(), second.import_hooks()
    for block in blocks:
        block.__enter__()
    assert first.kernel(RELU)() == 1
    blocks[0].__exit__(None, None, None)
    assert second.kernel(RELU)() == 2
    assert hasattr(torch.utils.cpp_extension.load_inline, "is_managed")
    blocks[1].__exit__(None, None, None)
    assert process_state() == before


def test_a_class_that_is_loaded_twice_still_finds_what_it_put_on_the_path(tmp_path):
    head = f"import sys\nsys.path.append({str(write(tmp_path / 'library', {'run_kernels_late.py': 'ANSWER = 3'}))!r})\n"
    write(
        tmp_path,
        {"run_kernels_class.py": head + CLASS.replace(": self.answer\n", ": __import__('run_kernels_late').ANSWER\n")},
    )
    run = run_of(tmp_path, {"_target_": "run_kernels_class.Backend"})
    before = process_state()
    RunKernels(*run)
    with (again := RunKernels(*run)).import_hooks():
        assert again.kernel(RELU)() == 3
    assert process_state() == before


def test_a_fresh_process_keeps_its_builders_its_interpreter_and_its_path(tmp_path):
    """Here nothing has been wrapped or imported by an earlier test."""
    body = """
        from torch.utils import cpp_extension
        try:
            cpp_extension.load("missing", ["missing.cpp"])
        except FileNotFoundError:
            return hasattr(cpp_extension.load, "is_managed")
    """
    folder_run(tmp_path, kernel_file("relu", body=body))
    script = """if True:
        import os, sys, torch
        from orchestrator.dispatch.run_kernels import Reader, RunKernels
        from orchestrator.lake.store import Store
        ours = lambda: [finder for finder in sys.meta_path if "orchestrator" in type(finder).__module__]
        reader = Reader(Store("lake"))
        loaded = RunKernels(reader, reader.find("latest"))
        assert not ours()
        with loaded.import_hooks():
            assert loaded.kernel(torch.ops.aten.relu.default)()
        from triton.runtime import interpreter
        assert not ours() and os.environ["PATH"] == "/nowhere"
        assert not hasattr(torch.utils.cpp_extension.load_inline, "__wrapped__")
        assert interpreter._patch_lang.__module__ == interpreter.__name__
    """
    environment = os.environ | {
        "PYTHONPATH": str(ROOT),
        "PATH": "/nowhere",
        "TORCH_EXTENSIONS_DIR": str(tmp_path / "b"),
    }
    done = subprocess.run([warm.python(), "-c", script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
