from harness.helpers import case

CASES = []
for tensor, dim in [
    ("T([5, 33], f16)", 1),
    ("T([6, 7, 9], bf16)", 0),
    ("T([4, 6, 10], f32, stride=(1, 90, 8), offset=3)", -2),
    ("T([3, 16397], f16)", -1),  # long rows that start unaligned
    ("T([16401, 2], f32)", 0),
    ("T([], f32)", 0),
    ("T([0, 4], f16)", 1),
]:
    dtype = tensor.split("], ")[1].split(",")[0].rstrip(")")
    CASES += [case(op, f"{tensor}, {dim}, False") for op in ("_softmax", "_log_softmax")]
    CASES += [case("_log_softmax_backward_data", f"{tensor}, {tensor}, {dim}, {dtype}")]
CASES += [case("_log_softmax_backward_data", "T([9, 20], f16, stride=(0, 1)), T([9, 20], f16), 1, f16")]

CASES += [
    case("_softmax_backward_data", "T([9, 24], f16), T([9, 24], f16), -1, f16"),
    case("_softmax_backward_data", "T([2, 16391], f16), T([2, 16391], f16), -1, f16"),
    case("_softmax_backward_data", "T([2, 50, 8], f16, stride=(400, 1, 50)), T([2, 50, 8], f16), 1, f16"),
    case("_softmax", "T([2, 8, 5, 100], f16, stride=(4000, 1, 800, 8)), -1, False"),
    case("_softmax", "T([6, 2, 24], f16), 1, False"),
]
