from harness.helpers import case

CASES = [
    case("sum", "T([140000], f32)"),
    case("sum.dim_IntList", "T([5000, 24], f16), [0], True"),
    case("sum.dim_IntList", "T([4, 5, 6, 7], bf16, stride=(0, 1, 40, 5)), [1, -1]"),
    case("sum.dim_IntList", "T([3, 0, 2], f16), [1]"),
    case("sum.dim_IntList", "T([3, 65536], f16), [0]"),
    case("sum.dim_IntList", "T([3, 8, 5, 6], f16, stride=(240, 1, 48, 8)), [2]"),  # kept dimensions out of order
    case("sum.dim_IntList", "T([4, 9000], f32, stride=(0, 1)), [0, 1]"),
    case("sum", "T([33000], i64)"),
    case("sum.dim_IntList", "T([3, 40], b8), [-1]"),
    case("mean.dim", "T([5, 9, 7, 7], f16), [2, 3]"),
    case("mean", "T([], f16)"),
    case("mean.dim", "T([4, 6, 14, 14], f16), [-1, -2], True"),
]
