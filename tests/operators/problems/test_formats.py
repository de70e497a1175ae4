"""Other projects' formats, in files written for these tests."""

import itertools
import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from orchestrator import suites
from orchestrator.backends.loading import solutions
from orchestrator.config import Config, OperatorsConfig, SuiteConfig
from orchestrator.errors import UserError
from orchestrator.operators.problems import files, planning
from orchestrator.operators.problems.named_inputs import maker_by_name
from orchestrator.operators.problems.naming import axes_of
from orchestrator.operators.problems.outputs import DestinationPassing
from tests.operators.problems.driving import cases, folder_backend, measured, statuses, write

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


LOOKUP = """
import torch
from torch import nn

class {name}(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 16)

    def forward(self, x, rows):
        assert x.dtype == self.layer.weight.dtype == torch.{dtype}
        return {result}

def get_init_inputs():
    return []

def get_inputs():
    return [torch.rand(8, 16), torch.randint(8, [5])]
"""


@pytest.mark.parametrize(
    ("precision", "dtype", "result", "status"),
    [
        ("fp16", "float16", "self.layer(x)[rows]", "passed"),
        ("bf16", "bfloat16", "self.layer(x)[rows]", "passed"),
        ("bf16", "bfloat16", "self.layer(x)[rows] * 1.1", "incorrect"),
    ],
)
def test_a_precision_casts_both_models_and_the_float_inputs(tmp_path, precision, dtype, result, status):
    write(tmp_path, {"level1/3_Rows.py": LOOKUP.format(name="Model", dtype=dtype, result="self.layer(x[rows])")})
    write(tmp_path, {"mine/3_Rows.py": LOOKUP.format(name="ModelNew", dtype=dtype, result=result)})
    (row,) = measured(tmp_path / "level1", backend=folder_backend(tmp_path / "mine"), precision=precision)
    assert row.status == status, row.reason


def test_edge_cases_keep_their_precision(tmp_path):
    source = MODEL.format(name="Model", result="self.layer(x)").replace("rand(16, 16)", "rand(rows, 16)")
    (file,) = files.under(str(write(tmp_path, {"3_Rows.py": f"rows = 4{source}"})))
    planned = planning.plan_file(file, edge=True, precision="bf16")
    assert any("T([1, 16], bf16)" in one.args for one in planned)
    assert all("bf16" in one.args and "f32" not in one.args and not one.broken for one in planned)


def test_a_precision_makes_another_case_and_goes_only_with_kernelbench(tmp_path):
    write(tmp_path, {"3_Rows.py": LOOKUP.format(name="Model", dtype="float16", result="x")})
    (half,) = suites.load(SuiteConfig("problems", str(tmp_path), precision="fp16"), OperatorsConfig()).cases
    (single,) = cases(tmp_path)
    assert "T([8, 16], f16), T([5], i64)" in half.args and "dtype" in axes_of(half.op, half.args)
    assert not axes_of(single.op, single.args)
    with pytest.raises(UserError, match="has none"):
        suites.load(SuiteConfig("problems", precision="fp16"), OperatorsConfig())
    with pytest.raises(UserError, match="rows of suite=sample"):
        suites.load(SuiteConfig(precision="fp16"), OperatorsConfig())
    with pytest.raises(UserError, match="fp32, fp16, bf16"):
        Config(suite=SuiteConfig("problems", precision="f16"))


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

    def run(found, **settings):
        backend = folder_backend(write(tmp_path / "solutions", {"someone/first.json": found}))
        return measured(tmp_path / "definitions", backend=backend, **settings)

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


def test_a_solution_may_add_to_its_outputs_and_is_not_flagged_for_their_zeroing(data_set):
    source = "def run(t, o, s, out):\n    out.numpy()[:] += t.numpy()[:, o.numpy()] * s"
    assert [(row.status, "uses_torch" in row.flags) for row in data_set(solution(source))] == [("passed", False)] * 2


PACKED = """
import torch

def make(axes, device):
    packed = torch.randint(256, [4, axes["half"]], dtype=torch.uint8, device=device)
    scale = torch.rand(9, device=device).max().item()
    return {"packed": packed.view(torch.float4_e2m1fn_x2), "scale": scale, "flip": True, "drawn": None, "unused": 1}

def run(packed, scale, flip, drawn):
    assert flip is True and packed.shape == drawn.shape
    return (packed.view(torch.uint8).float() - drawn.view(torch.uint8).float()) * scale
"""


def packed_problem(folder, reference=PACKED):
    inputs = {
        "packed": {"shape": ["4", "half"], "dtype": "float4_e2m1fn_x2"},
        "scale": {"shape": None, "dtype": "float32"},
        "flip": {"shape": None, "dtype": "bool"},
        "drawn": {"shape": ["4", "width"], "dtype": "float4_e2m1"},
    }
    sources = {name: {"type": "random" if name == "drawn" else "custom"} for name in inputs}
    definition = DEFINITION | {"inputs": inputs, "reference": reference}
    return write(folder, {"definition.json": definition, "workload.jsonl": {"axes": {"rows": 4}, "inputs": sources}})


@pytest.mark.parametrize(("factor", "status"), [(1, "passed"), (1.01, "incorrect")])
def test_the_entry_point_gives_scalars_too_and_its_float4_is_already_packed(tmp_path, factor, status):
    def kernel(packed, scale, flip, drawn):
        return (packed.view(torch.uint8).int() - drawn.view(torch.uint8)) * (scale * flip * factor)

    (row,) = measured(packed_problem(tmp_path), kernel)
    assert row.status == status, row.reason


def test_a_custom_input_that_the_entry_point_forgets_is_named(tmp_path):
    (row,) = measured(packed_problem(tmp_path, PACKED.replace('"flip": True, ', "")))
    assert (row.status, "'flip' is custom, and make does not" in row.reason) == ("reference_failed", True)


def is_causal(mask):
    return torch.equal(mask < -1e30, torch.ones_like(mask, dtype=torch.bool).triu(1)) and not mask.tril().any()


def is_binary(mask):
    return mask.unique().tolist() == [0, 1]


def sums_to_one(rows):
    return (rows > 0).all() and torch.allclose(rows.sum(-1), torch.ones(()))


@pytest.mark.parametrize(
    ("name", "description", "shape", "holds"),
    [
        ("attention_mask", "", (2, 8, 8), is_causal),
        ("bias", "A causal attention mask", (8, 8), is_causal),
        ("attention_mask", "", (8, 9), is_binary),
        ("keep_mask", "Binary", (8, 9), is_binary),
        ("routing_weights", "", (8, 9), sums_to_one),
        ("p", "Output of the softmax", (8, 9), sums_to_one),
        ("probs", "", (8, 9), sums_to_one),
        ("cos_cached", "", (8, 9), lambda values: values.abs().max() <= 1),
        ("A", "", (2, 8, 9), lambda values: values.max() < 0),
        ("A_cumsum", "", (8, 9), lambda values: values.diff().max() <= 0),
        ("rstd", "", (8, 9), lambda values: values.min() > 0),
    ],
)
def test_a_random_input_is_drawn_as_its_name_says(name, description, shape, holds):
    values = maker_by_name(name, description, "sampling", shape, torch.float32)()
    assert values.shape == shape and holds(values)


@pytest.mark.parametrize(("name", "shape"), [("A", (8, 9)), ("norm_weight", (8,)), ("keep_mask", (8, 9))])
def test_other_random_inputs_take_any_value(name, shape):
    assert maker_by_name(name, "", None, shape, torch.float32) is None


def test_the_cuda_driver_is_linked_where_there_is_one_unless_the_solution_has_its_own_flags(monkeypatch):
    monkeypatch.setattr("torch.utils.cpp_extension.CUDA_HOME", "/cuda")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert {"-lcuda", "-L/cuda/lib64/stubs", "-lcublas"} <= set(solutions._linker_flags({"dependencies": ["cuBLAS"]}))
    assert solutions._linker_flags({"compile_options": {"ld_flags": ["-lm"]}}) == ["-lm"]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert solutions._linker_flags({}) == []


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


def test_a_solution_that_adds_to_its_outputs_is_timed_without_their_zeroing(data_set, device, monkeypatch):
    def zeroing_call(self, *args, original=DestinationPassing.__call__):
        next(counters[-1])
        return original(self, *args)

    monkeypatch.setattr(DestinationPassing, "__call__", zeroing_call)
    counters = []
    for timing in (False, True):
        counters.append(itertools.count())
        rows = data_set(solution("def run(t, o, s, out):\n    out += t[:, o] * s"), timing=timing, device=device)
        assert [(row.status, bool(row.candidate_us)) for row in rows] == [("passed", timing)] * 2
    assert next(counters[0]) == next(counters[1]) > 0


def test_each_timed_call_gets_aligned_outputs_of_its_own():
    forms = [((3,), torch.bfloat16), ((), torch.int64), ((0, 2), torch.float32), ((2, 5), torch.float8_e4m3fn)]
    calls = [SimpleNamespace(args=[2, torch.ones(0), torch.ones(1)]) for _ in range(2)]
    kernel, memory = DestinationPassing(lambda *args: args[3:], forms, torch.device("cpu")).preallocated(calls)
    first, second = (kernel(*call.args) for call in calls)
    assert [(tuple(one.shape), one.dtype, one.data_ptr() % 64) for one in first] == [(*form, 0) for form in forms]
    first[0].add_(1)
    assert (kernel(*calls[0].args)[0].tolist(), second[0].tolist()) == ([1] * 3, [0] * 3)
    memory.zero_()
    assert not first[0].any()


def test_lazy_layers_get_the_same_weights_on_both_sides(tmp_path):
    model = """
        import torch

        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.linear = torch.nn.LazyLinear(4)

            def forward(self, x):
                return self.linear(x).relu()

        get_inputs, get_init_inputs = lambda: [torch.rand(8, 16)], list
    """
    write(tmp_path, {"problems/1_lazy.py": model, "solutions/1_lazy.py": model.replace("Model(", "ModelNew(")})
    assert statuses(measured(tmp_path / "problems", backend=folder_backend(tmp_path / "solutions"))) == ["passed"]


@pytest.mark.parametrize("text", ["", "import torch", MODEL.format(name="Model", result="x")], ids=len)
def test_a_sample_without_a_new_model_is_an_error_wherever_its_problem_lies(tmp_path, text):
    write(tmp_path, {"copied/5_Neg.py": MODEL.format(name="Model", result="-x")})
    write(tmp_path, {"mine/level_1_problem_5_sample_0_kernel.py": text})
    (row,) = measured(tmp_path / "copied", backend=folder_backend(tmp_path / "mine"))
    assert row.status == "error" and "defines no function ModelNew" in row.reason


def test_solutions_of_several_levels_need_to_know_their_problems_level(tmp_path, caplog):
    write(tmp_path, {"copied/5_Neg.py": MODEL.format(name="Model", result="-x")})
    solution = MODEL.format(name="ModelNew", result="-x")
    write(tmp_path, {f"mine/level_{level}_problem_5_sample_0_kernel.py": solution for level in (1, 2)})
    assert statuses(measured(tmp_path / "copied", backend=folder_backend(tmp_path / "mine"))) == ["unsupported"]
    assert "Name its folder for it, as in level1" in caplog.text


@pytest.mark.parametrize(
    ("result", "is_custom", "is_copy"),
    [("-x", False, True), ("x * -1", False, False), ("negated(x, torch.empty_like(x))", True, False)],
)
def test_a_row_says_whether_the_solution_has_a_kernel(tmp_path, result, is_custom, is_copy):
    kernel = "def negated(x, out):\n    out.numpy()[:] = -x.numpy()\n    return out\n"
    write(tmp_path, {"level1/5_Neg.py": MODEL.format(name="Model", result="-x")})
    write(tmp_path, {"mine/5_Neg.py": MODEL.format(name="ModelNew", result=result) + kernel})
    (row,) = measured(tmp_path / "level1", backend=folder_backend(tmp_path / "mine"))
    assert (row.status, row.custom_kernel, "calls_reference" in row.flags) == ("passed", is_custom, is_copy)
