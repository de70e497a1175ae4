"""Small cases that between them reach every path of the built-in kernels."""

from tests.helpers import case

CASES = []

for tensor, dim in [
    ("T([5, 33], f16)", 1),
    ("T([6, 7, 9], bf16)", 0),
    ("T([4, 6, 10], f32, stride=(1, 90, 8), offset=3)", -2),
    ("T([3, 8205], f16)", -1),  # long rows that start unaligned
    ("T([8201, 2], f32)", 0),
    ("T([], f32)", 0),
    ("T([0, 4], f16)", 1),
]:
    dtype = tensor.split("], ")[1].split(",")[0].rstrip(")")
    CASES += [case(op, f"{tensor}, {dim}, False") for op in ("_softmax", "_log_softmax")]
    CASES += [case("_log_softmax_backward_data", f"{tensor}, {tensor}, {dim}, {dtype}")]
CASES += [case("_log_softmax_backward_data", "T([9, 20], f16, stride=(0, 1)), T([9, 20], f16), 1, f16")]

CASES += [
    case("threshold_backward", "T([3, 500], f16), T([3, 500], f16), 0"),
    case(
        "threshold_backward",
        "T([2, 3, 5, 7], bf16, stride=(3, 1, 0, 0)), T([2, 3, 5, 7], bf16, stride=(105, 1, 21, 3)), 0.5",
    ),
    case("threshold_backward", "T([0], f32), T([0], f32), 0"),
]
