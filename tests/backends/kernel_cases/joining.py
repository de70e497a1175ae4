from harness.helpers import case

LAST = "T([2, 8, 3, 3], bf16, stride=(72, 1, 24, 8))"
CASES = [
    case("cat", f"[{LAST}, T([2, 16, 3, 3], bf16, stride=(288, 1, 96, 32)), {LAST}], 1"),
    # An old-style empty input, one of another dtype, and one that is no band.
    case("cat", "[T([3, 5], f32), T([0], f32), T([3, 2], i64), T([3, 2], f32, stride=(1, 3))], -1"),
    # Rows that lie in planes, with gaps between those.
    case(
        "cat", "[T([2, 12, 8], f32, stride=(128, 8, 1)), T([2, 12, 4], f32), T([2, 12, 4], f32, stride=(4, 8, 1))], 2"
    ),
    case("stack", "[T([5], i64), T([5], i64)], 1"),
]
