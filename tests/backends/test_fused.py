"""The built-in kernels for the shipped problems: interpreted without a GPU, and compiled with one."""

import pytest
import torch

import orchestrator
from orchestrator.backends.loading.fast_interpreter import speed_up_interpreter
from orchestrator.backends.triton import TritonBackend
from orchestrator.backends.triton.kernels.fused import PROBLEM_KERNELS
from orchestrator.errors import Unsupported
from orchestrator.operators.problems import llm
from orchestrator.operators.problems.problem import ProblemOp
from tests.backends.test_triton import compiled

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's NumPy, on infinities.


@pytest.fixture(autouse=True)
def as_on_a_worker():
    speed_up_interpreter()
    torch.manual_seed(0)


def dense(*shape, device):
    return torch.randn(shape, device=device)


def transposed(*shape, device):
    return torch.randn(shape[::-1], device=device).permute(*reversed(range(len(shape))))


def with_gaps(*shape, device):
    return torch.randn([2 * size + 1 for size in shape], device=device)[(slice(1, None, 2),) * len(shape)]


def expanded(*shape, device):
    return torch.randn(shape[1:], device=device).expand(shape)


def arguments(name, make, device, tokens=5):
    """The tensors that get a gradient, then the rest. No size fills its block."""
    if name == "add_rms_norm":
        return [make(*shape, device=device) for shape in ((tokens, 75), (tokens, 75), (75,))], [0.25]
    if name == "swiglu":
        return [make(tokens, 1030, device=device), dense(tokens, 1030, device=device)], []
    if name == "rope":
        tables = [table.to(device).T.contiguous().T for table in llm.rotations(tokens, 12, torch.float32).values()]
        return [make(tokens, 7, 12, device=device), make(tokens, 3, 12, device=device)], tables
    target = torch.tensor([0, 0, -100, 0, 4199, 0, 4096, 0, 17, 0], device=device)[: 2 * tokens : 2]
    return [make(tokens, 4200, device=device)], [target]


def both_passes(function, leaves, rest, make, used=slice(None)):
    leaves = [leaf.detach().requires_grad_() for leaf in leaves]
    outputs = function(*leaves, *rest)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    torch.manual_seed(1)
    upstream = [make(*output.shape, device=output.device) for output in outputs]
    return outputs, torch.autograd.grad(outputs[used], leaves, upstream[used], materialize_grads=True)


def assert_agrees(name, leaves, rest, make=dense, used=slice(None)):
    expected = both_passes(getattr(llm, name), leaves, rest, make, used)
    got = both_passes(PROBLEM_KERNELS[name], leaves, rest, make, used)
    torch.testing.assert_close(got, expected, rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize("make", [transposed, with_gaps, expanded])
@pytest.mark.parametrize("name", PROBLEM_KERNELS)
def test_outputs_and_gradients_are_right_for_any_strides(name, make, triton_device):
    assert_agrees(name, *arguments(name, make, triton_device), make)


@pytest.mark.parametrize("name", PROBLEM_KERNELS)
def test_there_may_be_no_tokens(name, triton_device):
    assert_agrees(name, *arguments(name, dense, triton_device, tokens=0))


@pytest.mark.parametrize("name", PROBLEM_KERNELS)
def test_rows_may_lie_further_apart_than_32_bits_reach(name, triton_device):
    leaves, rest = arguments(name, dense, triton_device, tokens=3)
    first = leaves[0]
    # Only the three rows are ever touched, so the host does not have to find the memory.
    memory = torch.empty(2**31 + first[0].numel(), dtype=torch.float16, device=triton_device)
    far = memory.as_strided(first.shape, (2**30, *first.stride()[1:])).copy_(first)
    others = [leaf.half() for leaf in leaves[1:]]
    rest = [table.half() for table in rest] if name == "rope" else rest

    def make(*shape, device):
        return dense(*shape, device=device).half()

    got, expected = (both_passes(PROBLEM_KERNELS[name], [x, *others], rest, make) for x in (far, first.half()))
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("used", [slice(0, 1), slice(1, 2)])
def test_either_result_of_the_norm_may_go_unused(used, triton_device):
    assert_agrees("add_rms_norm", *arguments("add_rms_norm", dense, triton_device), used=used)


def test_a_block_of_masked_logits_adds_nothing_to_the_loss(triton_device):
    logits = 1000 + dense(2, 9000, device=triton_device)
    logits[:, :8192] = -torch.inf
    assert_agrees("cross_entropy", [logits], [torch.tensor([8192, 8999], device=triton_device)])


def test_the_norm_passes_the_check_in_bf16(triton_device):
    args = "T([2, 96], bf16), T([2, 96], bf16), T([96], bf16)"
    result = orchestrator.check(PROBLEM_KERNELS["add_rms_norm"], llm.add_rms_norm, args, device=triton_device)
    assert result.passed and "uses_torch" not in result.flags


def test_tensors_that_would_broadcast_are_declined(triton_device):
    with pytest.raises(Unsupported, match="one shape"):
        PROBLEM_KERNELS["swiglu"](dense(4, 8, device=triton_device), dense(1, 8, device=triton_device))


def test_a_users_problem_of_the_same_name_is_not_served():
    class Named:
        name = "swiglu"

    served = [TritonBackend().kernel(ProblemOp(Named(), False, is_shipped)) for is_shipped in (True, False)]
    assert served == [PROBLEM_KERNELS["swiglu"], None]


def test_every_kernel_builds_for_both_gpus_and_moves_16_bytes_at_a_time():
    builds = compiled("compile_fused.py", 80, 90)
    assert {capability: len(kernels) for capability, kernels in builds.items()} == {"80": 9, "90": 9}
    for kernels in builds.values():
        narrow = {name for name, moves_vectors in kernels.items() if not moves_vectors}
        assert narrow == {"cross_entropy._join_blocks", "reduction._add_parts"}
