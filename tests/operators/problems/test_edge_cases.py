"""`suite=edge` on problems."""

import tempfile
from pathlib import Path

import pytest

from harness.helpers import Only
from orchestrator import notation, suites
from orchestrator.backends.loading.source_bundle import collect_sources
from orchestrator.config import MeasureConfig, OperatorsConfig, SuiteConfig
from orchestrator.engine.runner import CaseRunner
from orchestrator.operators.problems import catalog
from orchestrator.operators.problems.naming import axes_of, problem_name
from tests.operators.problems.driving import EAGER, problem_file, write

DECORATED = """
    @orchestrator.problem(
        grid={"rows": [4096, 8192], "half": 256}, args="T([rows, 2 * half], f32)", backward=True
    )
    def glu(x):
        return x[:, : x.shape[1] // 2] * x[:, x.shape[1] // 2 :]

    @orchestrator.problem(
        grid={"tokens": 20, "width": 6},
        args="T([tokens, width], f32), T([3], i64)",
        inputs=lambda: {"offsets": torch.tensor([0, 7, 20])},
    )
    def pooled(x, offsets):
        ends = offsets.tolist()
        return torch.stack([x[low:high].sum(0) for low, high in zip(ends, ends[1:])])[:, 1] * 2

    @orchestrator.problem(
        grid={"batch": 3},
        inputs=lambda batch: (torch.randn(batch, 5, 8), torch.randn(1, 5, 8)),
    )
    def scaled(x, cos):
        return x * cos + x

    @orchestrator.problem(args="T([4, 8], f32), 0.0")
    def shifted(x, offset, is_sorted=True):
        return x * x + offset
"""
KERNELBENCH = """
    import torch

    class Model(torch.nn.Module):
        def __init__(self, features):
            super().__init__()
            self.linear = torch.nn.Linear(features, 4)

        def forward(self, x):
            return self.linear(x).relu()

    batch_size, features = 6, 10

    def get_inputs():
        return [torch.rand(batch_size, features)]

    def get_init_inputs():
        return [features]
"""
DEFINITION = {
    "name": "doubled",
    "axes": {"rows": {"type": "var"}, "width": {"type": "const", "value": 12}},
    "inputs": {"x": {"shape": ["rows", "width"], "dtype": "float32"}},
    "outputs": {"y": {"shape": ["rows", "width"], "dtype": "float32"}},
    "reference": "def run(x):\n    return x * 2 + 1\n",
}


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    folder = tmp_path_factory.mktemp("problems")
    problem_file(folder, DECORATED)
    write(folder, {"1_Linear.py": KERNELBENCH, "doubled.json": DEFINITION, "doubled.jsonl": {"axes": {"rows": 5}}})
    return SuiteConfig("edge", str(folder))


def cases_of(suite, name):
    return [case for case in suites.load(suite, OperatorsConfig()).cases if problem_name(case.op) == name]


def shapes_of(suite, name):
    return {notation.parse(case.args)[0][0].shape for case in cases_of(suite, name)}


def statuses_of(suite, name, kernel=None):
    code = collect_sources(EAGER, [], suite)
    with tempfile.TemporaryDirectory() as folder:

        def load():
            loaded = code.load(Path(folder))
            return Only(kernel) if kernel else loaded

        runner = CaseRunner(load, "cpu", MeasureConfig(timing=False))
        try:
            return {
                (case.op.split(".")[-1], axes_of(case.op, case.args)["edge"]): runner.measure(case).status
                for case in cases_of(suite, name)
            }
        finally:
            catalog.use([])


def test_the_smallest_point_is_shrunk_and_each_axis_of_the_grid_is_moved(suite):
    assert shapes_of(suite, "glu") == {(128, 512), (1, 512), (127, 512), (129, 512), (128, 2), (128, 510), (128, 514)}
    kinds = {case.models[0].removeprefix("edge/") for case in cases_of(suite, "glu")}
    assert kinds == {"small", "least", "below", "above", "padded", "transposed", "strided", "expanded", "shared"}


def test_a_kernel_that_ignores_the_row_stride_fails_only_on_layouts(suite):
    def dense_rows(x):
        x = x.as_strided(x.shape, (x.shape[1], 1))
        return x[:, : x.shape[1] // 2] * x[:, x.shape[1] // 2 :]

    found = statuses_of(suite, "glu", dense_rows)
    assert {edge for (_, edge), status in found.items() if status != "passed"} == {
        "x padded",
        "x transposed",
        "x strided",
    }
    assert ("backward", "gradients expanded") in found
    assert ("forward", "gradients expanded") not in found


def test_a_scalar_that_the_reference_uses_is_changed_and_an_assertion_declines(suite):
    def kernel(x, offset, is_sorted):
        assert x.is_contiguous()
        return x * x

    found = {edge: status for (_, edge), status in statuses_of(suite, "shifted", kernel).items() if status != "passed"}
    assert found == {"offset scalar": "incorrect"} | dict.fromkeys(
        ["x padded", "x transposed", "x strided"], "unsupported"
    )


def test_an_axis_that_offsets_end_at_is_left_alone_and_a_refused_size_is_skipped(suite):
    assert {rows for rows, _ in shapes_of(suite, "pooled")} == {20}
    found = statuses_of(suite, "pooled")
    assert {edge: status for (_, edge), status in found.items() if status != "passed"} == {"width least": "skipped"}


def test_the_problems_own_inputs_are_broadcast(suite):
    found = statuses_of(suite, "scaled")
    assert (set(found.values()), ("forward", "cos broadcast") in found) == ({"passed"}, True)


@pytest.mark.parametrize(("name", "rows", "width"), [("1_Linear", 6, 10), ("doubled", 5, 12)])
def test_other_formats_vary_only_what_is_free(suite, name, rows, width):
    assert shapes_of(suite, name) == {(size, width) for size in (1, rows - 1, rows, rows + 1)}
    found = statuses_of(suite, name)
    assert (set(found.values()), ("forward", "x padded") in found) == ({"passed"}, True)


def test_no_code_runs_from_a_folder_of_rows(tmp_path):
    (tmp_path / "rows.csv").write_text('op_name,args\naten.neg.default,"((T([4, 4], f32),), {})"\n')
    (tmp_path / "stray.py").write_text("import orchestrator\n@orchestrator.problem(args='T([2], f32)')\ndef f(x): ...")
    cases = suites.load(SuiteConfig("edge", str(tmp_path)), OperatorsConfig()).cases
    assert {case.op for case in cases} == {"aten.neg.default"}
