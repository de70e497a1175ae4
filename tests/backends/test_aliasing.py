"""Called directly, a built-in kernel declines what it would get wrong, and what eager refuses for its value."""

import pytest
import torch

from orchestrator.backends.loading.fast_interpreter import speed_up_interpreter
from orchestrator.backends.triton.kernels.fused import PROBLEM_KERNELS
from orchestrator.backends.triton.launch import cache
from orchestrator.backends.triton.launch.aliasing import SELF_ELEMENTWISE
from orchestrator.backends.triton.lib.common import KERNELS
from orchestrator.engine.inputs.operands import Operands
from orchestrator.engine.inputs.prepare import prepare
from orchestrator.errors import Unsupported
from tests.backends.kernel_cases import CASES

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def on_the_kernels_device(triton_device):
    speed_up_interpreter()
    with torch.device(triton_device):
        yield


def run(op, *args, **kwargs):
    return KERNELS[str(op)](*args, **kwargs)


def blank_calls():
    """The operands of one case for each operator, and their tensors."""
    cpu = torch.device("cpu")
    for case in {case.op: case for case in reversed(CASES)}.values():
        operands = Operands.allocate(prepare(case, cpu), cpu)
        yield operands, list(map(operands.tensor, operands.slots))


def test_every_kernel_declines_a_lazily_negated_tensor_in_any_place():
    for operands, tensors in blank_calls():
        for at, tensor in enumerate(tensors):
            call = operands.call_with([*tensors[:at], torch._neg_view(tensor), *tensors[at + 1 :]])
            with pytest.raises(Unsupported, match="lazily"):
                call.run(KERNELS[str(call.op)])
    with pytest.raises(Unsupported, match="lazily"):
        PROBLEM_KERNELS["swiglu"](torch.ones(2, 8), torch._neg_view(torch.ones(2, 8)))
    with pytest.raises(Unsupported, match="lazily"):
        run(aten.clone.default, torch.ones(2, dtype=torch.complex64).conj())


def test_every_kernel_that_writes_an_argument_declines_one_whose_elements_overlap():
    declined = set()
    for operands, tensors in blank_calls():
        for at, slot in enumerate(operands.slots):
            call = operands.call_with([*tensors[:at], tensors[at].new_empty(1).expand(2), *tensors[at + 1 :]])
            if slot.writable and call.op not in (aten.fill_.Scalar, aten.zero_.default):
                with pytest.raises(Unsupported, match="elements overlap"):
                    call.run(KERNELS[str(call.op)])
                declined.add(call.op)
    assert {aten.add_.Tensor, aten.index_add_.default, aten.native_batch_norm.default} <= declined


OVERLAPPING = {
    "transposed": lambda x, index: (aten.add_.Tensor, x, x.t()),
    "shifted": lambda x, index: (aten.copy_.default, x[1:], x[:-1]),
    "by one element": lambda x, index: (aten.copy_.default, x.view(-1)[:4], x.view(-1)[3:7]),
    "broadcast": lambda x, index: (aten.mul_.Tensor, x, x[0]),
    "narrower": lambda x, index: (aten.copy_.default, x.view(-1), x.view(torch.float16).view(-1)[:16]),
    "its own source": lambda x, index: (aten.index_add_.default, x, 0, index, x),
    "its own index": lambda x, index: (aten.index_put_.default, index, [index], index.clone()),
}


@pytest.mark.parametrize("name", OVERLAPPING)
def test_a_written_tensor_that_overlaps_another_argument_is_declined(name):
    with pytest.raises(Unsupported, match="overlaps another"):
        run(*OVERLAPPING[name](torch.ones(4, 4), torch.arange(4)))


def test_the_same_view_and_its_neighbours_are_taken():
    x = torch.arange(4.0).view(2, 2)
    run(aten.mul_.Tensor, x, x)
    run(aten.add_.Tensor, x[0], x[1])
    run(aten.add_.Tensor, x[1], x[0])
    assert x.tolist() == [[4, 10], [8, 19]]
    assert run(aten.fill_.Scalar, x[0].expand(3, 2), 7).eq(7).all()


def test_a_layout_that_has_a_plan_is_still_checked():
    def wrapper(self, src):
        return "ran"

    kernel, x = cache.with_plans(wrapper, lambda *_: wrapper, SELF_ELEMENTWISE), torch.ones(64)
    assert kernel(x[:8], x[8:16]) == kernel(src=x[8:16], self=x[:8]) == "ran"
    assert kernel.for_layout(x[:8], x[8:16]) is wrapper
    with pytest.raises(Unsupported, match="overlaps another"):
        kernel(x[:8], x[4:12])
    with pytest.raises(Unsupported, match="overlaps another"):
        kernel(src=x[4:12], self=x[:8])
    with pytest.raises(Unsupported, match="lazily"):
        kernel(x[:8], torch._neg_view(x[8:16]))


REFUSED = {
    "a fill past f16": lambda x: (aten.masked_fill.Scalar, x, x > 0, -1e9),
    "a tensor past f16": lambda x: (aten.masked_fill.Tensor, x, x > 0, torch.tensor(-1e9)),
    "an alpha past f16": lambda x: (aten.index_add.default, x, 0, torch.arange(2), x),
    "a slope past f32": lambda x: (aten.leaky_relu.default, x, 1e300),
    "a negative slope in place": lambda x: (aten.leaky_relu_backward.default, x, x, -1.0, True),
    "a negative alpha in place": lambda x: (aten.elu_backward.default, x, -1.0, 1.0, 1.0, True, x),
    "a factor past f32": lambda x: (aten.addmm.default, x, x, x),
}
ALPHAS = {"an alpha past f16": {"alpha": 1e9}, "a factor past f32": {"alpha": 1e300}}


@pytest.mark.parametrize("name", REFUSED)
def test_a_value_that_eager_refuses_is_declined(name):
    op, *args = REFUSED[name](torch.ones(2, 2, dtype=torch.float16))
    with pytest.raises(RuntimeError, match=r"without overflow|negative slope"):
        op(*(one.cpu() if torch.is_tensor(one) else one for one in args), **ALPHAS.get(name, {}))
    with pytest.raises(Unsupported):
        run(op, *args, **ALPHAS.get(name, {}))
