"""What a failure tells its author."""

import pytest
import torch

from harness.helpers import Only, case, measure
from orchestrator.analysis.regression import symptoms
from orchestrator.config import MeasureConfig
from orchestrator.engine.checking.wrong_map import pattern_of
from orchestrator.engine.runner import CaseRunner

aten = torch.ops.aten
X = "T([64, 33], f16)"


def helper(x):
    return x[500]


def test_an_exception_names_the_candidates_innermost_line_and_keeps_only_its_frames():
    row = measure("neg", X, lambda x: helper(x))
    assert row.reason.endswith(f"size 64 at {__file__}:{helper.__code__.co_firstlineno + 1}")
    assert (row.traceback.count('  File "'), "return x[500]" in row.traceback) == (2, True)


def test_an_error_inside_torch_names_the_line_that_called_it():
    def kernel(x):
        return torch.nn.functional.layer_norm(x, [7])

    assert measure("neg", X, kernel).reason.endswith(f"{__file__}:{kernel.__code__.co_firstlineno + 1}")


def test_every_wrong_output_is_named_and_no_right_one():
    def kernel(x, shape, weight, bias, eps):
        _, mean, rstd = aten.native_layer_norm(x, shape, weight, bias, eps)
        return (x - mean) * rstd * 1.1, mean, rstd * 1.1

    reason = measure("native_layer_norm", "T([8, 33], f32), [33], None, None, 1e-05", kernel).reason
    assert [f"output {at}: " in reason for at in range(3)] == [True, False, True]


def test_a_default_device_set_at_import_is_put_back_and_named_if_the_kernel_fails():
    class Setting(Only):
        def kernel(self, op):
            torch.set_default_device("cpu")
            return torch.neg

    runner = CaseRunner(Setting, "cpu", MeasureConfig(timing=False))
    assert runner.measure(case("neg", X)).status == "passed"
    assert runner.measure(case("abs", X)).reason.endswith("Importing it changed default_device, which was put back")
    row = measure("neg", X, lambda x: (torch.set_default_device("cpu"), -x)[1])
    assert (row.status, row.reason) == ("incorrect", "the candidate changed default_device")


@pytest.mark.parametrize(
    ("where", "pattern"),
    [
        ((slice(None), slice(None)), "wrong everywhere"),
        ((-1, slice(60, None)), "the tail is wrong: the last 40 elements"),
        ((slice(None), slice(96, None)), "the tail is wrong: columns from 96 on"),
        ((slice(0, 2), slice(None)), "the head is wrong: the first 200 elements"),
        ((slice(16, 32), slice(32, 64)), "one block is wrong"),
        ((slice(None), slice(1, None, 2)), "wrong in scattered places: 50.0% of it"),
        ((-1, -1), "one element is wrong, the last"),
    ],
)
def test_the_place_of_wrong_elements_is_put_in_words(where, pattern):
    mask = torch.zeros(50, 100, dtype=torch.bool)
    mask[where] = True
    assert pattern_of(mask) == pattern


def test_bisect_tells_errors_apart_by_their_type_and_not_by_their_message():
    def kind_of(error):
        def kernel(x):
            raise error

        return symptoms._kind(measure("neg", "T([8], f32)", kernel))

    assert kind_of(ValueError("one")) == kind_of(ValueError("another")) != kind_of(TypeError("one"))
