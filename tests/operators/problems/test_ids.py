"""Which edits move a problem's case ids. In the sources, «old|new» marks the edit."""

import json
import os
import re
import subprocess
import sys
import textwrap

import pytest

from orchestrator.operators.problems import files, naming
from tests.operators.problems.driving import cases, measured, statuses, write

HEAD = "import collections, dataclasses, enum, functools, json, pathlib, types\nimport torch, orchestrator\n"
HEAD += "from torch import nn\nimport torch.nn.functional as F\n"
DECLARE = "orchestrator.problem(args='T([4], f32)', name='p')"


def problem(setup, result=None, **others):
    reference = f"\n@{DECLARE}\ndef p(x):\n    return {result}\n" if result else ""
    return {"problems.py": HEAD + textwrap.dedent(setup) + reference} | {
        name.replace("__", "/", 1).replace("_dot_", "."): text for name, text in others.items()
    }


def side(sources, which):
    return {name: re.sub(r"«(.*?)\|(.*?)»", rf"\{which}", text, flags=re.S) for name, text in sources.items()}


def planned(folder, sources, which):
    found = cases(write(folder / str(which), side(sources, which)))
    assert not [case.args for case in found if naming.BROKEN in case.args]
    return [case.id for case in found if case.op == "problem.p.forward"]


MODEL = """
import torch
{}
class Model(torch.nn.Module):
    def forward(self, x):
        return f(x)
def get_init_inputs():
    return []
def get_inputs():
    return [torch.rand(4)]
"""
LAYER = "class Layer(nn.Module):\n    def forward(self, x):\n        return {}\n"
WRAPPER = "def more(f):\n    @functools.wraps(f)\n    def g(x):\n        return f(x) + {}\n    return g\n"
CONFIG = "@dataclasses.dataclass\nclass Config:\n    eps: float = {}\n"

CHANGES = {
    "helper's helper": problem("def g(x): return x + «1|2»\ndef f(x): return g(x)", "f(x)"),
    "a method's helper": problem("def g(x): return x + «1|2»\n" + LAYER.format("g(x)"), "Layer()(x)"),
    "a method's constant": problem("K = «1|2»\n" + LAYER.format("x * K"), "Layer()(x)"),
    "a method's import": problem("from torch import «sin|cos» as g\n" + LAYER.format("g(x)"), "Layer()(x)"),
    "base class": problem(LAYER.format("x + «1|2»") + "class Child(Layer): pass", "Child()(x)"),
    "module instance": problem(LAYER.format("x + «1|2»") + "layer = Layer()", "layer(x)"),
    "bound method": problem("K = «1|2»\n" + LAYER.format("x * K") + "f = Layer().forward", "f(x)"),
    "patched class": problem(LAYER.format("x * self.k") + "Layer.k = «1|2»", "Layer()(x)"),
    "library module's argument": problem("K = «0.1|0.2»\nact = nn.LeakyReLU(K)", "act(x)"),
    "module as the reference": problem(f"{DECLARE}(nn.LeakyReLU(«0.1|0.2»))"),
    "mode": problem("net = nn.Dropout()\nnet.«train|eval»()", "net(x)"),
    "weights": problem("net = nn.Linear(4, 4)\nfor w in net.parameters():\n    nn.init.constant_(w, «1|2»)", "net(x)"),
    "dataclass default": problem(CONFIG.format("«1|2»") + "config = Config()", "x + config.eps"),
    "set in a function": problem(
        CONFIG.format(1) + "config = Config()\ndef tune():\n    config.eps = «2|3»\ntune()", "x + config.eps"
    ),
    "object in a dict": problem("all = {'a': types.SimpleNamespace(k=«1|2»), 'b': 1}", "x + all['a'].k"),
    "dict of settings": problem("S = {'k': 1}\nS.update(k=«2|3»)", "x + S['k']"),
    "set": problem("S = [{«1|2», 'a'}]", "x + (1 in S[0])"),
    "enum": problem("class E(enum.Enum):\n    A = «1|2»\nMODE = E.A", "x + MODE.value"),
    "named tuple": problem("P = collections.namedtuple('P', '«a b|b a»')\nv = P(1, 2)", "x + v.a"),
    "function attribute": problem("def f(x): return x * f.k\nf.k = «1|2»", "f(x)"),
    "decorator": problem(WRAPPER.format("«1|2»") + "@more\ndef f(x): return x", "f(x)"),
    "reference's decorator": problem(WRAPPER.format("«1|2»") + f"@{DECLARE}\n@more\ndef p(x): return x"),
    "library's decorator": problem("@torch.autocast('cpu', enabled=«True|False»)\ndef f(x): return x @ x", "f(x)"),
    "vmap": problem("f = torch.vmap(torch.sum, in_dims=«0|1»)", "f(x.view(2, 2))"),
    "closure": problem(f"def make(t):\n    return lambda x: x * t\n{DECLARE}(make(torch.full([4], «1|2»)))"),
    "default": problem("def f(x, t=torch.full([4], «1|2»)): return x * t", "f(x)"),
    "partial": problem("f = functools.partial(torch.mul, other=torch.full([4], «1|2»))", "f(x)"),
    "repeated lambda": problem("a = lambda x: x + 1\nb = lambda x: x * 2\nS = [a, b, «a|b»]", "S[2](x)"),
    "tensor's constant": problem("K = «1|2»\nT = torch.full([4], K)", "x * T"),
    "tensor's maker": problem("def make(): return torch.full([4], «1|2»)\nT = make()", "x * T"),
    "tensor in place": problem("T = torch.ones(4)\nT.mul_(«2|3»)", "x * T"),
    "tensor's view": problem("T = torch.ones(4)\nV = T[:2]\nV += «2|3»", "x * T"),
    "tensor in a branch": problem("if True:\n    T = torch.full([4], «1|2»)", "x * T"),
    "seed": problem("torch.manual_seed(«0|1»)\nT = torch.randn(4)", "x * T"),
    "earlier draw": problem("torch.manual_seed(0)\nU = torch.randn(«4|8»)\nT = torch.randn(4)", "x * T"),
    "default dtype": problem("torch.set_default_dtype(«torch.float32|torch.float»)", "x * torch.ones(4)"),
    "autograd function": problem(
        "class A(torch.autograd.Function):\n    forward = staticmethod(lambda _, x: x + «1|2»)\nf = A.apply", "f(x)"
    ),
    "registry": problem(
        "class R(dict):\n    def add(self, f): self[0] = torch.no_grad()(f)\nr = R()\n@r.add\ndef _(x): return «x|-x»",
        "r[0](x)",
    ),
    "custom operator": problem(
        "@torch.library.custom_op('ids::f', mutates_args=())\ndef f(x: torch.Tensor) -> torch.Tensor: return x + «1|2»",
        "torch.ops.ids.f(x)",
    ),
    "globals": problem("def f(x): return x + «1|2»", "globals()['f'](x)"),
    "third party": problem("from «numpy|numpy.ma» import sum", "x * sum([1])"),
    "imported class": problem("from a import Layer", "Layer()(x)", a_dot_py=HEAD + LAYER.format("x + «1|2»")),
    "imported tensor": problem("from a import *", "x * T", a_dot_py=HEAD + "T = torch.full([4], «1|2»)"),
    "module's module": problem("import a", "a.f(x)", a_dot_py="from b import f", b_dot_py="f = lambda x: x + «1|2»"),
    "module attribute": problem("import a\na.K = «2|3»", "a.f(x)", a_dot_py="K = 1\ndef f(x): return x * K"),
    "submodule": problem(
        "import a.b", "a.b.f(x)", a__b_dot_py="from .c import f", a__c_dot_py="def f(x): return x + «1|2»"
    ),
    "settings file": problem(
        "c = types.SimpleNamespace(**json.loads(pathlib.Path(__file__).with_name('c.json').read_text()))",
        "x * c.k",
        c_dot_json='{"k": «1|2»}',
    ),
    "KernelBench": {"p.py": MODEL.format("from a import f"), "a.py": "from b import *", "b.py": "f = «abs|round»"},
}

OTHER = "\n@orchestrator.problem(args='T([4], f32)')\ndef other(x):\n    return {}\n"
NO_CHANGES = {
    "comments": problem(LAYER.format("«x+1|(x + 1)  # Why.»") + "«|'Note.'»\nlayer = Layer( «| »)", "layer(x)"),
    "another problem": problem("T = torch.ones(4)" + OTHER.format("x «+|-» T"), "x * T"),
    "another problem, by a call": problem(
        "T = torch.ones(4)\norchestrator.problem(args='T([4], f32)', name='q')(lambda x: x «+|-» T)", "x * T"
    ),
    "a shared decorator": problem(
        WRAPPER.format(1) + "@more\ndef f(x): return x\n@more\ndef g(x): return «1|2»", "f(x)"
    ),
    "a kernel": problem("T = torch.ones(4)\ndef kernel(x):\n    x.mul_(T + «1|2»)", "x * T"),
    "another instance": problem(CONFIG.format(1) + "a = Config()\nb = Config()\nb.eps = «2|3»", "x + a.eps"),
    "another tensor": problem("N = 4\nT = torch.ones(N)\nU = torch.ones(N)\nU.mul_(«2|3»)", "x * T"),
    "a local's namesake": problem("x = «1|2»\n" + LAYER.format("x"), "Layer()(x)"),
    "a script": problem("T = torch.ones(4)\nif __name__ == '__main__':\n    T.mul_(«2|3»)", "x * T"),
    "the tolerance": problem("orchestrator.problem(args='T([4], f32)', name='p'«|, tolerance='tf32'»)(nn.GELU())"),
    "an imported file": problem("from a import Layer", "Layer()(x)", a_dot_py=HEAD + LAYER.format("x") + "K = «1|2»"),
    "the file's place": problem("HERE = str(pathlib.Path(__file__).parent)", "x * bool(HERE + __file__)"),
    "a list that holds itself": problem("S = [1]\nS.append(S)", "x * S[0]"),
    "KernelBench": {"p.py": MODEL.format("from a import f"), "a.py": "f = abs\ng = «1|2»"},
}


@pytest.mark.parametrize("edit", CHANGES)
def test_an_edit_that_changes_the_result_changes_the_id(tmp_path, edit):
    (before,), (after,) = (planned(tmp_path, CHANGES[edit], which) for which in (1, 2))
    assert before != after


@pytest.mark.parametrize("edit", NO_CHANGES)
def test_an_edit_that_cannot_change_the_result_keeps_the_id(tmp_path, edit):
    (before,), (after,) = (planned(tmp_path, NO_CHANGES[edit], which) for which in (1, 2))
    assert before == after


def test_a_definition_follows_the_users_module_that_it_imports(tmp_path, monkeypatch):
    tensor = {"shape": ["4"], "dtype": "float32"}
    fields = {"axes": {}, "inputs": {"x": tensor}, "outputs": {"y": tensor}, "reference": "from mine import run"}
    monkeypatch.syspath_prepend(write(tmp_path / "library", {"mine.py": "run = abs"}))
    before = planned(tmp_path, {"p.json": json.dumps(fields)}, 1)
    write(tmp_path / "library", {"mine.py": "run = round"})
    assert before != planned(tmp_path, {"p.json": json.dumps(fields)}, 1)


def test_a_worker_finds_the_planned_id_with_real_tensors_and_a_filled_cache(tmp_path):
    setup = "torch.manual_seed(0)\nnet = nn.Linear(4, 4).requires_grad_(False)\nT = torch.randn(4)\nCACHE = {}\n"
    setup += "def f(x): return x * CACHE.setdefault('k', 2)" + OTHER.format("f(x)")
    assert statuses(measured(write(tmp_path, problem(setup, "f(x) * T * len(net.weight)")))) == ["passed"] * 2


def test_a_settings_file_goes_to_the_worker(tmp_path):
    assert statuses(measured(write(tmp_path, side(CHANGES["settings file"], 1)) / "problems.py")) == ["passed"]


def test_the_id_is_the_same_with_and_without_a_gpu(tmp_path, monkeypatch):
    sources = problem("DEVICE = 'cuda' if torch.cuda.is_available() else 'cpu'", "x.to(DEVICE)")
    ids = []
    for has_gpu in (False, True):
        monkeypatch.setattr("torch.cuda.is_available", lambda answer=has_gpu: answer)
        ids.append(planned(tmp_path, sources, 1))
    assert ids[0] == ids[1]


def test_ids_are_the_same_in_another_process(tmp_path):
    for number, sources in enumerate(CHANGES.values()):
        write(tmp_path / str(number), side(sources, 1))
    script = (
        f"from tests.operators.problems.driving import cases; print([case.id for case in cases({str(tmp_path)!r})])"
    )
    env = os.environ | {"PYTHONHASHSEED": "1"}
    there = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True, check=True)
    assert there.stdout.strip() == str([case.id for case in cases(tmp_path)])


RELEASED = {
    "functions": problem("K = {'a': [1, 2.0]}\n@functools.cache\ndef f(k=2): return K['a'][0]", "F.gelu(x) * f()"),
    "closure": problem(f"def make(k):\n    return lambda x: x * k\n{DECLARE}(make(2))"),
    "library": problem("from math import sqrt\nf = functools.partial(F.softmax, dim=0)", "f(x) * sqrt(2)"),
    "tensor": problem("torch.manual_seed(0)\nT = torch.arange(4)\nT[0] = 1", "x * T"),
    "layer": problem("act = nn.GELU()", "act(x)"),
    "class": problem("K = 2\n" + LAYER.format("F.relu(x) * K"), "Layer()(x) + K"),
    "module": problem("import a", "a.f(x)", a_dot_py="import torch\nK = 1\ndef f(x): return torch.sin(x) * K"),
    "imported": problem("from a import f", "f(x)", a_dot_py="K = 1\ndef f(x): return x * K"),
    "KernelBench": {"p.py": MODEL.format("from numpy import sum as f\ntorch.manual_seed(0)")},
}
GOLDEN = {
    "functions": "cc7f603313fe4d617",
    "closure": "cc36468fa57c2534e",
    "library": "c0004df1b46fbe44f",
    "tensor": "c59bfd9053eac6b65",
    "layer": "cab6dca9842ee7599",
    "class": "c7290bd788cbcee0d",
    "module": "cefe13883b145e359",
    "imported": "c50ba6ce25097318d",
    "KernelBench": "c183cd535bd13cb88",
}


@pytest.mark.parametrize("kind", RELEASED)
def test_ids_that_already_covered_their_reference_never_change(tmp_path, kind):
    assert planned(tmp_path, RELEASED[kind], 1) == [GOLDEN[kind]]


def test_the_ids_of_the_shipped_problems_never_change():
    first_of_each = {case.op: case.id for case in reversed(cases(files.SHIPPED)) if case.op.endswith("forward")}
    assert sorted(first_of_each.values()) == [
        "c92574dede3d8b8a4",
        "cc715886bfc7eb3a9",
        "ccfbfbfa72a2b55c9",
        "ce57b7b0c9370aabf",
    ]
