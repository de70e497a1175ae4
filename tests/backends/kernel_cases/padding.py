from harness.helpers import case

CASES = [
    case("constant_pad_nd", "T([9, 23, 23], f16), [1, -1, -2, 3], -1.5"),
    case("constant_pad_nd", "T([2, 8, 3, 3], bf16, stride=(72, 1, 24, 8)), [0, 1, 2, 0], 0.3"),
    case("reflection_pad2d", "T([2, 3, 4], f32), [3, 1, 0, 2]"),
    case("roll", "T([3, 4, 8], i64), [-1, 6], [0, 2]"),
    case("flip", "T([3, 4], b8, stride=(1, 3)), [-1]"),
    # These have rows with no runs, and are stored in groups that reach from one row into the next.
    case("constant_pad_nd", "T([8, 5, 7], f16), [1, 1, 2, -1], 2.5"),
    case("constant_pad_nd", "T([4, 2, 9], f32, stride=(40, 11, 1)), [0, 0, 1, 0], -1.0"),
    case("constant_pad_nd", "T([13], bf16), [5, -2], 3.0"),
    case("reflection_pad2d", "T([4, 3, 6], f16), [2, 1, 2, 1]"),
    case("roll", "T([8, 11], f16), [3, -2], [1, 0]"),
    case("flip", "T([8, 9], b8), [0]"),
    case("flip", "T([8, 9], f16), [0, 1]"),
]
