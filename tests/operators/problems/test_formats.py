"""Other projects' formats, in files written for these tests."""

import json

import pytest
import torch
from safetensors.torch import save_file

from orchestrator.operators.problems.naming import axes_of
from tests.operators.problems.driving import folder_backend, measured, statuses, write

MODEL = """
import torch
from torch import nn

class {name}(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer = nn.Linear(width, width)

    def forward(self, x):
        return {result}

def get_init_inputs():
    return [16]

def get_inputs():
    return [torch.rand(16, 16).triu()]
"""


@pytest.mark.parametrize(
    ("file", "result", "status"),
    [
        ("7_Rectified.py", "x.clamp(min=0).triu() @ self.layer.weight.T + self.layer.bias", "passed"),
        ("run/level_2_problem_7_sample_0_kernel.py", "self.layer(x)", "incorrect"),
        ("7_Rectified/7_Rectified_implementation_v1.py", "torch.zeros_like(x)", "incorrect"),
        ("level_1_problem_7_sample_0_kernel.py", "x", "unsupported"),
    ],
)
def test_a_new_model_gets_the_same_weights_and_signed_inputs_of_the_same_structure(tmp_path, file, result, status):
    write(tmp_path, {"level2/7_Rectified.py": MODEL.format(name="Model", result="self.layer(x.relu())")})
    write(tmp_path, {f"mine/{file}": MODEL.format(name="ModelNew", result=result)})
    (row,) = measured(tmp_path / "level2", backend=folder_backend(tmp_path / "mine"))
    assert (row.case.op, row.status) == ("problem.7_Rectified.forward", status), row.reason


DEFINITION = {
    "name": "pick-v1.0",
    "axes": {
        "rows": {"type": "var"},
        "half": {"type": "expr", "expression": "width // 2"},
        "width": {"type": "const", "value": 8},
    },
    "inputs": {
        "table": {"shape": ["rows", "width"], "dtype": "float32"},
        "order": {"shape": ["half"], "dtype": "int64"},
        "scale": {"shape": None, "dtype": "float32"},
    },
    "outputs": {"picked": {"shape": ["rows", "half"], "dtype": "float32"}},
    "custom_inputs_entrypoint": "make",
    "reference": "import torch\ndef run(table, order, scale):\n    return table[:, order] * scale\n"
    "def make(axes, device):\n    return {'order': torch.randperm(axes['width'], device=device)[: axes['half']]}",
}


def workload(rows, order):
    inputs = {"table": {"type": "random"}, "order": order, "scale": {"type": "scalar", "value": 0.5}}
    return {"uuid": "any", "axes": {"rows": rows}, "inputs": inputs}


def solution(source, path="main.py", **spec):
    sources = [{"path": path, "content": source}, {"path": "part.py", "content": "ONE = 1"}]
    return {"definition": "pick-v1.0", "spec": {"entry_point": f"{path}::run", **spec}, "sources": sources}


@pytest.fixture
def data_set(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / ".builds"))
    stored = {"type": "safetensors", "path": "./blob/a.safetensors", "tensor_key": "order"}
    lines = [{"definition": "pick-v1.0", "workload": workload(3, {"type": "custom"})}, workload(5, stored)]
    contents = {"definitions/any/pick.json": DEFINITION, "workloads/any/pick.jsonl": "\n".join(map(json.dumps, lines))}
    write(tmp_path, contents | {"blob/notes": ""})
    save_file({"order": torch.tensor([7, 0, 3, 3])}, tmp_path / "blob/a.safetensors")

    def run(found):
        backend = folder_backend(write(tmp_path / "solutions", {"someone/first.json": found}))
        return measured(tmp_path / "definitions", backend=backend)

    return run


def test_a_solution_is_passed_its_outputs_unless_it_says_otherwise(data_set):
    rows = data_set(solution("from part import ONE\ndef run(t, o, s, out):\n    out[:] = t[:, o] * s * ONE"))
    assert [(axes_of(row.case.op, row.case.args), row.status, "weak" in row.flags) for row in rows] == [
        ({"rows": 3}, "passed", False),
        ({"rows": 5}, "passed", False),
    ]
    returning = solution("def run(t, o, s):\n    return {'picked': t[:, o] * s}", destination_passing_style=False)
    assert statuses(data_set(returning)) == ["passed", "passed"]


def test_a_solution_that_leaves_an_element_unwritten_fails(data_set):
    rows = data_set(solution("def run(t, o, s, out):\n    out.view(-1)[1:] = (t[:, o] * s).view(-1)[1:]"))
    assert all("1 of" in row.reason for row in rows)


def test_a_solution_cannot_unpack_outside_its_folder(data_set):
    assert "outside its own folder" in data_set(solution("", path="../escaped.py"))[0].reason


def test_a_definition_that_does_not_parse_is_one_broken_case(tmp_path):
    (row,) = measured(write(tmp_path, {"cut/definition.json": '{"axes": '}))
    assert (row.case.op, row.status) == ("problem.cut.forward", "reference_failed")


@pytest.mark.parametrize("file", ["8_wide_kernel.py", "8_wide_kernel_v2.py", "8_wide_kernel_kernel.py"])
def test_a_problem_whose_name_ends_like_a_solutions_is_found(tmp_path, file):
    write(tmp_path, {"level1/8_wide_kernel.py": MODEL.format(name="Model", result="-x")})
    write(tmp_path, {f"mine/{file}": MODEL.format(name="ModelNew", result="-x")})
    assert statuses(measured(tmp_path / "level1", backend=folder_backend(tmp_path / "mine"))) == ["passed"]
