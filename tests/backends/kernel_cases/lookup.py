from harness.helpers import case

CASES = [
    case("index_select", "T([3, 7, 4], i64), 1, T([5], i32)"),
    case("gather", "T([4, 9], f16, stride=(1, 4)), 1, T([3, 6], i64)"),
    case("index.Tensor", "T([4, 3, 5], f32), [T([2, 1], i64), None, T([6], i64)]"),
    case("scatter.src", "T([4, 9], f16), 1, T([3, 6], i64), T([4, 7], f16)"),
    case("scatter_.src", "T([], f32), 0, T([], i64), T([], f32)"),
    case("scatter_add", "T([5], f16), 0, T([9000], i64), T([9000], f16)"),  # a table for each program
    case("scatter_add_", "T([40, 3], f16), 0, T([9, 3], i64), T([9, 3], f16)"),  # sums of the picked elements only
    case("index_add", "((T([5, 8], f16), 0, T([9], i64), T([9, 8], f16)), {'alpha': 0.5})"),  # sums of the whole table
    case("index_add_", "T([4, 5], f32, stride=(12, 2)), 1, T([9], i64), T([4, 9], f32)"),
]
