"""The built-in kernels past 2^31 elements, for the operators that `suite=edge` does not take that far."""

import sys

import pytest

from harness.helpers import case
from orchestrator import check
from orchestrator.backends.triton.lib.common import KERNELS
from tests.backends.kernel_cases import CASES

pytestmark = pytest.mark.gpu

IMAGES, WINDOW = "T([2050, 16, 256, 256], f16)", "[0, 0], [1, 1], False, [0, 0]"
HUGE = [
    case("convolution", f"{IMAGES}, T([16, 1, 3, 3], f16), None, [2, 2], {WINDOW}, 16"),
    case("convolution", f"{IMAGES}, T([8, 16, 2, 2], f16), None, [2, 2], {WINDOW}, 1"),
    case("mm", "T([2098178, 1024], f16), T([1024, 16], f16)"),
    case("mm", "T([2098178, 24], f16), T([24, 1024], f16)"),
    case("constant_pad_nd", f"{IMAGES}, [1, 0]"),
    case("cat", "[T([1025, 1048576], f16), T([1025, 1048576], f16)], 1"),
    case("embedding", "T([2098178, 1024], f16), T([65536], i64)"),
]


def assert_passes(one):
    """Without plans, which would outlast the test."""
    check(KERNELS[one.op].__wrapped__, one.op, one.args, device="cuda").raise_for_status()


@pytest.mark.parametrize("one", HUGE, ids=lambda one: f"{one.op[5:]}{one.args[1:30]}")
def test_a_tensor_past_2_to_the_31_passes(one):
    assert_passes(one)


@pytest.mark.parametrize(
    "one",
    [one for one in CASES if one.family in ("convolution", "pool", "index", "matmul", "sequence")],
    ids=lambda one: f"{one.op[5:]}{one.args[1:60]}",
)
def test_a_small_case_passes_with_offsets_of_64_bits(one, monkeypatch):
    for name, module in sys.modules.items():
        if name.startswith("orchestrator.backends.triton.") and hasattr(module, "MAX_NARROW"):
            monkeypatch.setattr(module, "MAX_NARROW", 0)
    assert_passes(one)
