"""`resume` and `apply` refuse a run once anything that its kernels loaded has changed, wherever that lies."""

import contextlib
import importlib
import os
import shutil
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from harness.helpers import ONE_CPU, ROOT, case, kernels, rows, run, suite, vectors
from orchestrator import UserError
from orchestrator.backends.loading.loaded_files import changes
from orchestrator.dispatch.run_kernels import RunKernels
from orchestrator.lake.loaded import loaded_by
from orchestrator.lake.reader import Reader
from orchestrator.lake.store import Store
from tests.backends.folders import write

pytestmark = pytest.mark.xdist_group("loaded_files")  # Most share one sweep.

NEG = torch.ops.aten.neg.default
FILES = {
    "path/loaded_on_path/__init__.py": "from . import ops",
    "path/loaded_on_path/ops.py": "",
    "path/loaded_namespace/part.py": "",
    "path/loaded_lazily.py": "",
    "inserted/loaded_inserted.py": "",
    "editable/loaded_editable.py": "",
    "anywhere/by_path.py": "",
    "data/table.bin": "1",
    "data/mapped.bin": "1",
    "relative.txt": "1",
    "kernels/lut_log2.txt": "1",
    "kernels/logs/table.out": "1",
    "site-packages/loaded_installed/__init__.py": "",
    "site-packages/other_name-1.0.dist-info/METADATA": "Name: other-name\nVersion: 1.0\n",
    "site-packages/other_name-1.0.dist-info/top_level.txt": "loaded_installed",
}
UNREAD = {"path/loaded_on_path/unused.py": "", "kernels/run.log": "", "cache/old.bin": "", "tuned.json": "{}"}
PREAMBLE = """
    import importlib.util, pathlib, tempfile, numpy
    HERE, TOP = pathlib.Path(__file__).parents[1], pathlib.Path({top!r})
    sys.path.insert(0, str(TOP / "inserted"))
    import loaded_on_path, loaded_namespace.part, loaded_inserted, loaded_installed

    class Editable:
        def find_spec(name, path, target=None):
            if name == "loaded_editable":
                return importlib.util.spec_from_file_location(name, TOP / "editable" / (name + ".py"))

    sys.meta_path.append(Editable)
    import loaded_editable
    spec = importlib.util.spec_from_file_location("anything", TOP / "anywhere/by_path.py")
    spec.loader.exec_module(importlib.util.module_from_spec(spec))
"""
BODY = """
    import loaded_lazily
    for name in (f"lut_log{1 + 1}.txt", "logs/table.out", TOP / "data/table.bin"):
        (HERE / name).read_text()
    numpy.memmap(TOP / "data/mapped.bin")
    open("relative.txt").close()
    list((TOP / "data").glob("*.bin")), os.listdir(HERE), os.listdir(TOP)
    try:
        open(HERE / ".optional").close()
    except FileNotFoundError:
        pass
    if x.numel() == 5:  # Its own caches and temporary files. The first case has only read tuned.json.
        (TOP / "tuned.json").write_text(str(time.time()))
    (TOP / "tuned.json").read_text()
    pathlib.Path(os.environ["XDG_CACHE_HOME"], "old.bin").read_text()
    scratch = tempfile.mkdtemp(dir=TOP)
    subprocess.run(["touch", scratch + "/built"])
    open(scratch + "/built").close(), open("/proc/self/status").close(), open("/etc/passwd").close()
    return -x
"""


@dataclass
class Swept:
    folder: Path

    @property
    def record(self):
        reader = Reader(Store(str(self.folder / "results")))
        return loaded_by(reader, reader.find("latest"))

    def load(self):
        reader = Reader(Store(str(self.folder / "results")))
        return RunKernels(reader, reader.find("latest"))

    @contextlib.contextmanager
    def edited(self, name, text="2"):
        before = (self.folder / name).read_text()
        (self.folder / name).write_text(text)
        try:
            yield
        finally:
            (self.folder / name).write_text(before)


@pytest.fixture(scope="module")
def one_sweep(tmp_path_factory):
    folder = write(tmp_path_factory.mktemp("loaded"), FILES | UNREAD)
    backend = kernels(folder, PREAMBLE.format(top=str(folder)), neg=BODY)
    path = os.pathsep.join(map(str, [ROOT, folder / "path", folder / "site-packages"]))
    env = {"PYTHONPATH": path, "XDG_CACHE_HOME": str(folder / "cache")}
    result = run(folder, *backend, *suite(folder, vectors("neg", [4, 5, 6])), *ONE_CPU, "measure=check", env=env)
    assert result.returncode == 0, result.stdout + result.stderr
    return Swept(folder)


@pytest.fixture
def swept(one_sweep, monkeypatch):
    monkeypatch.chdir(one_sweep.folder)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    for name in ("path", "site-packages"):
        monkeypatch.syspath_prepend(one_sweep.folder / name)
    yield one_sweep
    for name in [name for name in sys.modules if name.startswith("loaded_")]:
        del sys.modules[name]


def test_the_record_has_what_the_kernel_loaded_and_nothing_else(swept):
    names = {entry.partition(" ")[2].replace(str(swept.folder), "") for entry in swept.record}
    assert names == {
        "module:loaded_on_path/__init__.py:/path",
        "module:loaded_on_path/ops.py:/path",
        "module:loaded_namespace/part.py:/path",
        "module:loaded_lazily.py:/path",
        "module:loaded_editable.py:/editable",
        "inserted:loaded_inserted.py:/inserted",
        "package:loaded_installed",
        "kernels:.optional",
        "kernels:lut_log2.txt",
        "kernels:logs/table.out",
        "file:/anywhere/by_path.py",
        "file:/data/table.bin",
        "file:/data/mapped.bin",
        "file:/data/",
        "file:/",
        "file:/tuned.json",
        "file:relative.txt",
    }
    assert swept.load().kernel(NEG)


@pytest.mark.parametrize("name", [name for name in FILES if not name.startswith("site-packages")])
def test_an_edit_to_anything_that_was_loaded_is_refused(swept, name):
    with swept.edited(name), pytest.raises(UserError, match=f"have changed since run .*{name} has changed"):
        swept.load()
    assert "loaded_on_path" not in sys.modules


def test_a_file_that_the_kernel_did_without_may_not_appear(swept):
    (optional := swept.folder / "kernels/.optional").touch()
    try:
        with pytest.raises(UserError, match=r"\.optional is new"):
            swept.load()
    finally:
        optional.unlink()


@pytest.mark.parametrize(("name", "refused"), [("data/newer.bin", True), ("data/.swap", False), ("beside.json", False)])
def test_a_listed_folder_may_gain_no_file_unless_the_kernel_writes_there(swept, name, refused):
    (new := swept.folder / name).touch()
    try:
        assert changes(swept.record, swept.folder / "kernels") == f"{swept.folder}/data/ has changed" * refused
    finally:
        new.unlink()


def test_another_version_of_an_installed_package_is_refused(swept):
    upgraded = swept.edited("site-packages/other_name-1.0.dist-info/METADATA", "Name: other-name\nVersion: 1.1\n")
    with upgraded, pytest.raises(UserError, match="the package loaded_installed has changed"):
        swept.load()


@pytest.mark.parametrize("name", UNREAD)
def test_caches_logs_and_unused_files_may_change(swept, name):
    with swept.edited(name):
        assert swept.load().kernel(NEG)


def test_a_library_is_checked_where_this_process_would_find_it(swept, tmp_path, monkeypatch):
    elsewhere = shutil.copytree(swept.folder / "path", tmp_path / "path")
    monkeypatch.syspath_prepend(elsewhere)
    with swept.edited("path/loaded_on_path/ops.py"):
        swept.load()
    write(elsewhere, {"loaded_on_path/ops.py": "2"})
    with pytest.raises(UserError, match=f"{elsewhere}/loaded_on_path/ops.py has changed"):
        swept.load()


def test_a_module_of_the_programs_own_with_a_librarys_name_is_refused(swept, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(write(tmp_path, {"loaded_inserted.py": "2"}))
    swept.load()  # The kernel puts its own folder first.
    importlib.import_module("loaded_inserted")
    with pytest.raises(UserError, match=f"{tmp_path}/loaded_inserted.py has changed"):
        swept.load()


def test_a_stored_name_that_is_no_ordinary_file_is_not_read(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    record = [f"0 file:{tmp_path}/pipe", "0 file:/dev/zero", "0 file:\0", "0 module:..:", "0 package:a.b"]
    assert changes(record, None).count("cannot be found") == 5


def test_a_class_is_resumed_and_applied_only_with_the_library_that_it_had(tmp_path, sweep, monkeypatch):
    monkeypatch.setattr("orchestrator.workflows.sweep._DRAIN_S", 0.1)
    monkeypatch.setattr("orchestrator.workflows.sweep.WITHHOLD_S", 0.1)
    monkeypatch.syspath_prepend(tmp_path)
    source = f"""
        import os, sys, time
        sys.path.insert(0, "{tmp_path}/library")
        import loaded_for_class

        def neg(x):
            if x.numel() == 100 and not os.path.exists("{tmp_path}/slept"):
                os.mkdir("{tmp_path}/slept"), time.sleep(2.1)  # The worker then answers with this row.
            if x.numel() == 101 and not os.path.exists("{tmp_path}/stopped"):
                os.mkdir("{tmp_path}/stopped"), os.kill({os.getpid()}, {signal.SIGINT}), time.sleep(60)
            return -x

        class Backend:
            def kernel(self, op): return neg
            def digest(self): return "constant"
    """
    write(tmp_path, {"loaded_class.py": source, "library/loaded_for_class.py": "A = 1"})
    cases = suite(tmp_path, vectors("neg", [100, 101]))
    assert sweep("backend._target_=loaded_class.Backend", *cases, *ONE_CPU, light=True).returncode == 130
    assert len(rows(tmp_path)) == 1
    swept = Swept(tmp_path)
    with swept.edited("library/loaded_for_class.py"):
        result = sweep("resume=latest", light=True)
    assert (result.returncode, "loaded_for_class.py has changed" in result.stderr) == (2, True), result.stderr
    assert sweep("resume=latest", light=True).returncode == 0

    swept.load()
    write(tmp_path, {"library/loaded_for_class.py": "A = 22"})
    assert sweep("backend._target_=loaded_class.Backend", *cases, *ONE_CPU, light=True).returncode == 0
    with pytest.raises(UserError, match="imported loaded_for_class before the edit"):
        swept.load()


def test_a_header_outside_the_folder_counts_and_what_was_built_does_not(tmp_path):
    """The extension has no bindings, so that it needs none of PyTorch's headers and builds at once."""
    preamble = f"""
        from torch.utils.cpp_extension import load
        here = os.path.dirname(__file__)
        load("tiny", [here + "/tiny.cpp"], extra_include_paths=["{tmp_path}/include"], is_python_module=False)
    """
    write(tmp_path, {"include/tile.h": "", "kernels/neg__default/tiny.cpp": '#include <cstdint>\n#include "tile.h"'})
    overrides = *kernels(tmp_path, preamble, neg="return -x"), *suite(tmp_path, [case("neg", "T([4], f32)")])
    result = run(tmp_path, *overrides, *ONE_CPU, "measure=check", env={"TORCH_EXTENSIONS_DIR": str(tmp_path / "built")})
    assert result.returncode == 0, result.stdout + result.stderr
    assert [entry.partition(" ")[2] for entry in Swept(tmp_path).record] == [f"file:{tmp_path}/include/tile.h"]
