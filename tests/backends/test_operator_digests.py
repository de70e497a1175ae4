"""Which operators' digests an edit moves."""

import inspect
import json
import shutil
import sys
from pathlib import Path

import grimp
import pytest

from orchestrator.backends.loading import operator_digests as digests
from orchestrator.backends.loading.source_bundle import collect_sources
from orchestrator.config import DIRECTORY_BACKEND, TRITON_BACKEND, SuiteConfig
from orchestrator.operators.problems import files as problem_files

OPS = {name: f"aten.{name}.default" for name in ("neg", "abs", "relu", "exp")}
NEG, ABS = "neg/neg_implementation_v1.py", "abs/abs_implementation_v1.py"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def of_folder(folder, ops=OPS, plugins=(), problems=None, **arguments):
    backend = {"_target_": DIRECTORY_BACKEND, "path": str(folder), **arguments}
    code = collect_sources(backend, list(plugins), SuiteConfig("problems", str(problems)) if problems else None)
    found = digests.operator_digests(code, ops.values(), problem_files.under(str(problems)) if problems else [])
    return {name: found[op] for name, op in ops.items()}


def moved(before, after):
    return {name for name in before if before[name] != after[name]}


def moved_by_editing(file, digest):
    before, text = digest(), file.read_text()
    file.write_text(text + "\n")
    after = digest()
    file.write_text(text)
    return moved(before, after)


@pytest.mark.parametrize(
    ("kernel", "others", "edited"),
    [
        ("", {}, NEG),
        ("import helper", {}, "helper.py"),
        ("import os, helper as h", {}, "neg/helper.py"),
        ("def f():\n    if 1: from helper import g", {}, "helper.py"),
        ("from lib import (\n  a,  # (first)\n  b,\n)", {}, "lib/b.py"),
        ("from lib.a \\\n  import b, \\\n  c", {}, "lib/a/c.py"),
        ("import first", {"first.py": "import second", "second.py": "import first, third"}, "third.py"),
        ("from ..lib.a import f", {"lib/a.py": ""}, "lib/__init__.py"),
        ("from lib import *", {"lib/__init__.py": "__all__ = ['a']"}, "lib/a.py"),
        ("from .. import SCALE", {}, "__init__.py"),
        ("from . import SCALE", {}, "neg/__init__.py"),
        ("from ..exp import impl", {"exp/exp_implementation_v1.txt": ""}, "exp/impl.py"),
        ("open(Path(__file__).with_name(f'{name}.bin'))", {}, "neg/table.bin"),
        ("import loader", {"loader.py": "HERE = Path(__file__).parent"}, "neg/table.bin"),
        ("load(Path(__file__).parents[1] / name)", {}, "csrc/shared.cu"),
        ("run([python, Path(__file__).with_name('generate.py')])", {}, "neg/generate.py"),
        ("importlib.import_module(name)", {}, "anything.py"),
    ],
)
def test_an_edit_moves_only_the_operator_that_may_use_the_file(tmp_path, kernel, others, edited):
    write(tmp_path, {edited: "", NEG: kernel, ABS: "import torch", **others})
    assert moved_by_editing(tmp_path / edited, lambda: of_folder(tmp_path)) == {"neg"}


def test_what_no_kernel_uses_moves_nothing(tmp_path):
    unused = ["README.md", "bench.py", "__init__.py", "sweep.log", "neg/README.md", "neg/neg_implementation_v2.py"]
    write(tmp_path, dict.fromkeys(unused, "import neg, abs") | {NEG: "import impl", ABS: "import impl"})
    write(tmp_path, {"neg/impl.py": "", "abs/impl.py": ""})
    for name in unused:
        assert moved_by_editing(tmp_path / name, lambda: of_folder(tmp_path)) == set(), name
    assert moved_by_editing(tmp_path / "abs/impl.py", lambda: of_folder(tmp_path)) == {"abs"}
    write(tmp_path, {NEG: "print(__file__)"})
    assert moved_by_editing(tmp_path / "sweep.log", lambda: of_folder(tmp_path)) == set()


def test_native_kernels_follow_their_includes(tmp_path):
    files = {"neg/neg_implementation_v1.cpp": '#include "a.h"', "neg/neg_implementation_v1.cu": "", "b.inc": ""}
    files |= {"a.h": "# include <b.inc>", "abs/abs_implementation_v1.cu": "#include HEADER", "c.h": ""}
    write(tmp_path, files | {"relu/relu_implementation_v1.cpp": ""})
    expected = {"neg/neg_implementation_v1.cu": {"neg"}, "b.inc": {"neg", "abs"}, "c.h": {"abs"}}
    assert {name: moved_by_editing(tmp_path / name, lambda: of_folder(tmp_path)) for name in expected} == expected


def test_files_that_come_and_go(tmp_path):
    write(tmp_path, {NEG: "import helper", "helper.py": "", ABS: "", "abs/abs_implementation_v2.py": ""})
    before = of_folder(tmp_path)
    write(tmp_path, {"neg/helper.py": "", "relu_kernel.py": "def relu_kernel_impl(x): ..."})
    (tmp_path / ABS).unlink()
    assert moved(before, of_folder(tmp_path)) == {"neg", "abs", "relu"}


def test_settings_count_and_the_folders_place_does_not(tmp_path):
    folder, plugin = tmp_path / "kernels", tmp_path / "recipes.py"
    write(folder, {NEG: "", "neg/neg_implementation_v2.py": "", ABS: "", "../recipes.py": ""})
    plain = of_folder(folder)
    assert of_folder(shutil.copytree(folder, tmp_path / "copy"), name="other") == plain
    assert of_folder(folder, {"neg": OPS["neg"]}) == {"neg": plain["neg"]}
    assert moved(of_folder(folder, block=1), of_folder(folder, block=2)) == set(OPS)
    assert moved_by_editing(plugin, lambda: of_folder(folder, plugins=[str(plugin)])) == set(OPS)
    assert moved_by_editing(folder / NEG, lambda: of_folder(folder, variant="v2")) == set()
    assert moved_by_editing(folder / "neg/neg_implementation_v2.py", lambda: of_folder(folder, variant="v2")) == {"neg"}


def test_problems_and_their_solutions(tmp_path):
    model = "class Model: ...\ndef get_inputs(): ..."
    files = {"problems/level1/1_a.py": f"import shared\n{model}", "problems/level1/2_b.py": model}
    files |= {"problems/level1/shared.py": "", "kernels/level_1_problem_1_sample_0_kernel.py": "class ModelNew: ..."}
    for name in "cd":
        files[f"problems/{name}/definition.json"] = files[f"problems/{name}/workload.jsonl"] = "{}"
        files[f"kernels/{name}/solution.json"] = json.dumps({"definition": name, "sources": [{"path": "main.cu"}]})
        files[f"kernels/{name}/main.cu"] = ""
    write(tmp_path, files)
    ops = {name[-1]: f"problem.{name}.forward" for name in ("1_a", "2_b", "c", "d")}
    found = [
        moved_by_editing(tmp_path / name, lambda: of_folder(tmp_path / "kernels", ops, problems=tmp_path / "problems"))
        for name in files
    ]
    assert found == [{name} for name in "abaaccccdddd"]


def test_the_built_in_kernels_agree_with_their_real_imports(tmp_path, monkeypatch):
    from orchestrator.backends import triton
    from orchestrator.backends.triton.lib import common

    homes = {f"problem.{name}.forward": kernel.__module__ for name, kernel in triton.PROBLEM_KERNELS.items()}
    graph = grimp.build_graph("orchestrator", cache_dir=None)
    modules = sorted(graph.find_descendants(triton.__name__))
    for module in modules:  # Each file runs again, to show which operators it registers.
        if ".kernels." in module:
            monkeypatch.setattr(common, "KERNELS", {})
            file = inspect.getfile(sys.modules[module])
            exec(compile(Path(file).read_text(), file, "exec"), {"__name__": module})
            homes |= dict.fromkeys(common.KERNELS, module)
    assert homes.keys() >= triton.KERNELS.keys()

    source = Path(triton.__file__).parent
    copy = shutil.copytree(source, tmp_path / "backends/triton", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(digests, "_PACKAGE", tmp_path)
    code, ops = collect_sources({"_target_": TRITON_BACKEND}, []), [*homes, "aten.cumsum.default"]
    found = {}
    for module in modules:
        file = copy / Path(inspect.getfile(sys.modules[module])).relative_to(source)
        found[file.relative_to(copy).as_posix()] = selected = moved_by_editing(
            file, lambda: digests.operator_digests(code, ops, [])
        )
        users = {module, *graph.find_downstream_modules(module)}
        assert selected >= {op for op, home in homes.items() if home in users}, module
    assert found["kernels/softmax.py"] == {op for op in homes if "softmax" in op}
    assert found["lib/common.py"] == set(homes)
    assert "aten.relu.default" not in found["lib/product_tiles.py"]
