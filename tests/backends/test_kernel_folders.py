"""How a kernel folder's modules find each other, on a worker, in place, and from a script of their own."""

import compileall
import os
import sys
import traceback

import pytest

from tests.backends.folders import RELU, RELU_, code_of, kernel_file, standalone, write


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture(params=["unpacked", "in place"])
def load(request, tmp_path_factory):
    def load(root, plugins=()):
        code = code_of(root, plugins)
        return code.load_in_place() if request.param == "in place" else code.load(tmp_path_factory.mktemp("worker"))

    return load


ANSWER = "def answer(): return OWNER"
HERE = "import os, sys\nhere = os.path.dirname(__file__)\n"
BY_HAND = """
import importlib.util
spec = importlib.util.spec_from_file_location("outer", here + "/outer.py")
spec.loader.exec_module(impl := importlib.util.module_from_spec(spec))
"""
# The top of a kernel's file, its body, and the helpers in its folder.
WAYS_TO_IMPORT = {
    "plain": ("import impl", "return impl.answer()", {"impl.py": ANSWER}),
    "from": ("from impl import *", "return answer()", {"impl.py": ANSWER}),
    "when called": ("", "import impl\nreturn impl.answer()", {"impl.py": ANSWER}),
    "relative": ("from .impl import answer", "return answer()", {"impl.py": ANSWER}),
    "relative when called": ("", "from . import impl\nreturn impl.answer()", {"impl.py": ANSWER}),
    "through the root": ("from NAME import impl", "return impl.answer()", {"impl.py": ANSWER}),
    "import_module": ("import importlib", "return importlib.import_module('impl').answer()", {"impl.py": ANSWER}),
    "__import__": ("", "return __import__('impl').answer()", {"impl.py": ANSWER}),
    "helper of a helper": (
        "import impl",
        "return impl.answer()",
        {"impl.py": "def answer():\n import inner\n return inner.answer()", "inner.py": ANSWER},
    ),
    "package": (
        "import impl.deep.inner",
        "return impl.answer() if impl.deep.inner.answer is impl.answer else None",
        {"impl/__init__.py": "from impl.deep.inner import answer", "impl/deep/inner.py": ANSWER},
    ),
    "plain folder": ("import lib.impl as impl", "return impl.answer()", {"lib/impl.py": ANSWER}),
    "like the standard library": ("import random as impl", "return impl.answer()", {"random.py": ANSWER}),
    "like an installed package": ("import yaml as impl", "return impl.answer()", {"yaml.py": ANSWER}),
    "sys.path": (HERE + "sys.path.insert(0, here)\nimport impl", "return impl.answer()", {"impl.py": ANSWER}),
    "sys.path to a subfolder": (
        HERE + "sys.path.append(here + '/lib')",
        "import impl\nreturn impl.answer()",
        {"lib/impl.py": "from inner import answer", "lib/inner.py": ANSWER},
    ),
    "sys.path when called": (
        HERE,
        "sys.path.append(here + '/lib')\nimport impl\nreturn impl.answer()",
        {"lib/impl.py": ANSWER},
    ),
    "loaded by hand": (HERE + BY_HAND, "return impl.answer()", {"outer.py": "from impl import *", "impl.py": ANSWER}),
}


def two_operators(root, way, mark=""):
    head, body, helpers = WAYS_TO_IMPORT[way]
    for name in ("relu", "relu_"):
        write(root, kernel_file(name, head.replace("NAME", name), body))
        write(root / name, {file: text.replace("OWNER", repr(mark + name)) for file, text in helpers.items()})
    return root


@pytest.mark.parametrize("way", WAYS_TO_IMPORT)
def test_each_operator_of_each_folder_gets_its_own_helpers(tmp_path, load, way):
    backends = [load(two_operators(tmp_path / mark, way, mark)) for mark in "ab"]
    kernels = [backend.kernel(op) for backend in backends for op in (RELU_, RELU)]
    assert [kernel() for kernel in kernels * 2] == ["arelu_", "arelu", "brelu_", "brelu"] * 2
    assert not {"impl", "inner", "lib"} & set(sys.modules)
    assert not any(hasattr(__import__(library), "answer") for library in ("random", "yaml"))


@pytest.mark.parametrize("way", WAYS_TO_IMPORT)
def test_a_script_loads_a_kernel_without_this_package(tmp_path, way):
    assert standalone(two_operators(tmp_path / "it's here", way), RELU_) == "relu_"


def test_a_helper_at_the_top_is_shared_and_one_beside_the_kernel_comes_first(tmp_path, load):
    write(tmp_path, {"common.py": "import impl\nloads = []", "impl.py": "name = 'top'", "relu/impl.py": "name = 'own'"})
    body = "return impl.name, common.impl.name, common.loads"
    write(tmp_path, kernel_file("relu", "import common, impl\ncommon.loads.append(1)", body))
    head = "import impl\nfrom .. import common\nfrom ..common import loads\nloads.append(2)"
    backend = load(write(tmp_path, kernel_file("relu_", head, body)))
    first, second = backend.kernel(RELU), backend.kernel(RELU_)
    assert (first(), second()) == (("own", "top", [1, 2]), ("top", "top", [1, 2]))
    assert standalone(tmp_path, RELU_) == "('top', 'top', [2])"


def test_a_missing_helper_is_not_borrowed_from_another_operator(tmp_path, load):
    write(tmp_path, kernel_file("relu", "import impl") | kernel_file("relu_", "import impl") | {"relu/impl.py": ""})
    backend = load(tmp_path)
    backend.kernel(RELU)
    with pytest.raises(ModuleNotFoundError, match="No module named 'impl'"):
        backend.kernel(RELU_)


def test_folders_and_helpers_do_not_hide_the_libraries_that_they_need(tmp_path, load):
    helpers = {"relu/torch.py": "1 / 0", "relu/json.py": "import json\ndef show(x): return json.dumps(x)"}
    body = "return json.show(copy.copy(torch.ones(2).tolist()))"
    write(tmp_path, kernel_file("copy") | {"copy/__init__.py": "1 / 0"} | helpers)
    backend = load(write(tmp_path, kernel_file("relu", "import copy, json, torch", body)))
    assert backend.kernel(RELU)() == "[1.0, 1.0]"


def test_an_init_file_runs_only_when_a_name_is_wanted_from_it(tmp_path, load):
    write(tmp_path, {"__init__.py": "import absent", "relu/__init__.py": "BLOCK = 8", "relu/impl.py": "WARPS = 4"})
    write(tmp_path, kernel_file("relu", "from . import BLOCK, impl", "return BLOCK * impl.WARPS"))
    assert load(tmp_path).kernel(RELU)() == 32


def test_a_helper_that_is_also_a_plugin_runs_once(tmp_path, load):
    name = f"plugin_{tmp_path.name}"
    write(tmp_path, {f"{name}.py": "runs = [1]"} | kernel_file("relu", f"import {name}", f"return {name}"))
    assert load(tmp_path, [tmp_path / f"{name}.py"]).kernel(RELU)() is sys.modules[name]


def test_in_place_sees_an_edit_that_keeps_the_size_and_the_time(tmp_path):
    root, plugin = tmp_path / "kernels", tmp_path / "edited_plugin.py"
    write(root, kernel_file("relu", "import impl, edited_plugin", "return impl.N, edited_plugin.N"))
    for number in (1, 2):
        for file in (root / "relu/impl.py", plugin):
            file.write_text(f"N = {number}")
            os.utime(file, (1e9, 1e9))
        backend = code_of(root, [plugin]).load_in_place()
        assert backend.kernel(RELU)() == (number, number)
        assert bool(list(tmp_path.rglob("*.pyc"))) == (number == 2)
        assert compileall.compile_dir(tmp_path, quiet=True)  # as importing them by hand would
        assert backend.digest() == code_of(root).load(tmp_path / f"worker{number}").digest()


def test_a_traceback_shows_the_users_paths(tmp_path):
    root = write(tmp_path / "mine", kernel_file("relu", "import impl"))
    write(root, {"relu/impl.py": "import failing_plugin\ndef answer(): failing_plugin.fail()"})
    plugin = write(tmp_path, {"failing_plugin.py": "def fail(): [][0]"}) / "failing_plugin.py"
    for in_place in (False, True):
        sys.modules.pop("failing_plugin", None)
        code = code_of(root, [plugin])
        with pytest.raises(IndexError) as caught:
            (code.load_in_place() if in_place else code.load(tmp_path / "worker")).kernel(RELU)()
        text = "".join(traceback.format_exception(caught.value))
        assert (f"{tmp_path}/worker/kernels/relu/impl.py" in text) != in_place
        text = code.with_user_paths(text)
        assert f'"{root}/relu/impl.py", line 2' in text
        assert f'"{plugin}", line 1' in text
        assert "/worker/" not in text
