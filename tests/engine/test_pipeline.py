import gc
import math
import re
from collections import defaultdict

import pytest
import torch

from harness import mutation
from harness.helpers import EVERY_OPERATOR, case, measure
from orchestrator import recipe, suites
from orchestrator.backends.eager import EagerBackend
from orchestrator.config import MeasureConfig, OperatorsConfig, SuiteConfig
from orchestrator.engine.runner import CaseRunner
from orchestrator.suites.selection import input_bytes

aten = torch.ops.aten


def cases_in(path):
    return suites.load(SuiteConfig("file", path), OperatorsConfig()).cases


def assert_eager_passes_180_operators(cases, device):
    runner = CaseRunner(EagerBackend, device, MeasureConfig(timing=False))
    others = {row.case.op: row.status for row in map(runner.measure, cases) if row.status != "passed"}
    assert len({case.op for case in cases}) == 180
    cudnn = {"aten._cudnn_rnn.default": "skipped", "aten._cudnn_rnn_backward.default": "skipped"}
    assert others == (cudnn if device == "cpu" else {})


def test_eager_passes_every_operator(device):
    assert_eager_passes_180_operators(cases_in(EVERY_OPERATOR), device)


def shapes_in(found):
    """Parsing the whole corpus a second time would take seconds."""
    return [list(map(int, re.findall(r"\d+", sizes))) for sizes in re.findall(r"T\(\[(.*?)\]", found.args)]


def with_a_small_batch(found):
    """Some operators have no case below tens of megabytes, and a CPU takes seconds for each."""
    if found.op.startswith(("aten.index_select", "aten._embedding_bag")):  # Their batch is a long list of indices.
        found = case(found.op, re.sub(r"T\(\[\d{5,}\]", "T([2048]", found.args))
    if input_bytes(found.args) < 2**20:
        return found
    batch = max(shapes_in(found), key=math.prod)[0]
    return case(found.op, re.sub(rf"\b{batch}\b", "2" if batch > 8 else "1", found.args))


@pytest.mark.xdist_group("corpus")
def test_the_corpus_has_the_same_operators_and_eager_passes_the_smallest_case_of_each(corpus_cases, device):
    by_op = defaultdict(list)
    for one in corpus_cases:
        elements = sum(map(math.prod, shapes_in(one)))
        by_op[one.op].append((elements or 1e12, one.id, one))  # an empty one only if there is no other
    assert set(by_op) == {case.op for case in cases_in(EVERY_OPERATOR)}
    smallest = [min(found)[2] for found in by_op.values()]
    assert_eager_passes_180_operators(list(map(with_a_small_batch, smallest)) if device == "cpu" else smallest, device)


def test_mutants_are_caught_and_honest_kernels_are_not():
    ops = ["add_", "gelu", "_softmax", "mm", "sum", "native_layer_norm*", "scatter_add", "topk", "cat", "avg_pool2d"]
    # Every fourth case still gives each operator one, and the kinds of case take turns. The benchmark runs them all.
    tally = mutation.run(mutation.pick(EVERY_OPERATOR, 1, ops, limit=2**16)[1::4], "cpu")
    assert tally.caught.total() > 100
    assert tally.honest.total() > 30
    assert (tally.survivors, tally.rejected) == ([], [])


def seen_inputs(args, **options):
    seen = []
    measure("neg", args, lambda x: (seen.append((x.clone(), x.stride(), x.data_ptr())), -x)[1], **options)
    return seen


def test_inputs_depend_on_the_seed_alone_and_keep_their_strides_and_address(device):
    args = "T([3, 40, 5], f16, stride=(1, 30, 0), offset=1)"
    first = seen_inputs(args, device=device)
    torch.manual_seed(123)
    again, other = seen_inputs(args, device=device), seen_inputs(args, device=device, seed=1)
    assert all(torch.equal(a[0].nan_to_num(), b[0].nan_to_num()) for a, b in zip(first, again, strict=True))
    assert not torch.equal(first[0][0], other[0][0])
    assert {(stride, address % 16) for _, stride, address in first} == {((1, 30, 0), 2)}
    assert len({address for *_, address in first[:4]}) == 1  # Later calls are beside unmapped pages, or on copies.


@pytest.mark.parametrize(
    ("op", "args", "check"),
    [
        ("sum.SymInt", "T([4, 5], f16), [0], True", "summed"),
        ("upsample_nearest2d_backward.vec", "T([1, 2, 6, 9], f16), None, [1, 2, 3, 3], [2.0, 3.0]", "summed"),
        ("upsample_bilinear2d_backward.vec", "T([1, 2, 5, 5], f16), [5, 5], [1, 2, 3, 3], True, None", "summed"),
        ("im2col_backward", "T([1, 8, 4], f16), [4, 4], [2, 2], [1, 1], [0, 0], [2, 2]", "summed"),
        ("col2im_backward", "T([1, 2, 4, 4], f16), [2, 2], [1, 1], [0, 0], [2, 2]", "exact"),
        ("unsqueeze_", "T([4, 5], f16), 1", "view"),
        ("topk", "T([4, 50], f16), 5, 1, True, False", "ties"),
        ("new_empty", "T([4], f16), [2, 3]", "uninitialised"),
        ("normal_", "T([400], f32)", "random"),
        ("atan", "T([40], f32)", "pointwise"),
        ("take", "T([40], f32), T([9], i64)", "exact"),
        ("trace", "T([9, 9], f32)", "summed"),
    ],
)
def test_migrated_and_unknown_operators_run_with_the_check_that_fits(op, args, check):
    row = measure(op, args, timing=True, min_samples=3)
    assert (row.status, row.reason, row.check, row.flags) == ("passed", None, check, [])


def test_an_adapted_case_says_what_changed(device):
    row = measure("_fft_c2c", "T([2, 12], c32), [1], 0, True", device=device)
    assert (row.status, row.flags, row.adaptation[:14]) == ("passed", ["adapted"], "c32 became c64")


def test_a_case_too_large_is_skipped_with_its_sizes(device):
    row = measure("neg", "T([500000, 1000000], f16)", device=device)
    assert row.status == "skipped"
    assert row.reason.count(" GB") == 2
    assert row.reason.startswith("too large")


def test_a_missing_operator_is_the_references_failure():
    row = measure("nolib.nothing.default", "T([2], f32)")
    assert (row.status, "plugins=" in row.reason) == ("reference_failed", True)


def test_a_recipe_can_declare_what_a_schema_hides():
    library = torch.library.Library("testlib", "DEF")
    library.define("count(Tensor x, Tensor total) -> Tensor")
    library.impl("count", lambda x, total: (total.add_(x.sum()), x.sqrt())[1], "CPU")
    recipe("testlib::count", check="pointwise", mutates=["total"])(lambda draw: draw.uniform("x", 1, 2))
    args = "T([99], f32), T([], f32)"
    assert measure("testlib.count.default", args).check == "pointwise"
    assert "input 'total' after the call" in measure("testlib.count.default", args, lambda x, total: x.sqrt()).reason


@pytest.mark.parametrize(
    "finish", [torch.neg, lambda x: (-x.double() * 1.0001).half(), torch.clone, lambda x: 1 / 0], ids=range(4)
)
def test_a_case_frees_its_tensors_without_the_garbage_collector(finish):
    def alive():
        return sum(type(found) is torch.Tensor for found in gc.get_objects())

    measure("sum.dim_IntList", "T([99, 1], f16), [1]", finish)  # whatever PyTorch sets up once
    gc.collect()
    gc.disable()
    try:
        before = alive()
        for op, args in (("neg", ""), ("sum.dim_IntList", ", [1], True"), ("neg_", "")):
            measure(op, f"T([99, 1], f16){args}", lambda x, *_: finish(x), timing=True, min_samples=3)
        assert alive() == before
    finally:
        gc.enable()
