from harness.helpers import case

MATRIX, OTHER = "T([37, 50], f16)", "T([37, 50], f16, stride=(1, 37))"
CASES = [
    case("clone", f"(({OTHER},), {{'memory_format': torch.contiguous_format}})"),
    case("copy_", f"{MATRIX}, T([50], f32)"),
    case("_to_copy", "((T([9], i64),), {'dtype': bf16})"),
    case("lift_fresh_copy", "T([9], i64)"),
    case("repeat", "T([2, 3], u8), [2, 1, 2]"),
    case("slice_backward", "T([3, 5, 8], f16), [3, 9, 8], 1, 2, 7, 1"),
    case("slice_backward", "T([3, 4, 5], f32, stride=(1, 3, 12)), [3, 11, 5], -2, -10, 9223372036854775807, 3"),
    case("slice_backward", f"{MATRIX}, [37, 50], 0, 0, 9223372036854775807, 1"),
    case("slice_backward", "T([3, 0], f16), [3, 4], 1, 2, 2, 1"),
    case("slice_backward", "T([3, 5, 12], f16, stride=(100, 12, 1)), [3, 14, 12], 1, 1, 14, 3"),
    case("select_backward", "T([3, 5], f16), [3, 5, 4], -1, -2"),
]
