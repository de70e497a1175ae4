from tests.helpers import case

CASES = [
    case("constant_pad_nd", "T([9, 23, 23], f16), [1, -1, -2, 3], -1.5"),
    case("constant_pad_nd", "T([2, 8, 3, 3], bf16, stride=(72, 1, 24, 8)), [0, 1, 2, 0], 0.3"),
    case("reflection_pad2d", "T([2, 3, 4], f32), [3, 1, 0, 2]"),
    case("roll", "T([3, 4, 8], i64), [-1, 6], [0, 2]"),
    case("flip", "T([3, 4], b8, stride=(1, 3)), [-1]"),
]
