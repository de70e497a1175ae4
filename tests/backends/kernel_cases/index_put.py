from harness.helpers import case

CASES = [
    case(
        "_index_put_impl_",
        "T([4, 5, 6], f16), [T([3, 7], i64, stride=(1, 0)), T([3, 7], i64)], T([3, 7, 6], f16), True, True",
    ),
    case("index_put", "T([7, 4], f16), [T([20], i64)], T([20, 4], f16, stride=(1, 20)), True"),
    case("index_put", "T([7, 4], f16), [T([0], i64)], T([0, 4], f16), True"),
    case("index_put", "T([2, 7, 3], f16), [None, T([20, 20], i64)], T([2, 20, 20, 3], f16), True"),  # many indices
    case(
        "index_put_",
        "T([3, 5, 6], f16, stride=(1, 20, 3)), [None, T([9], i64), T([], i64)], T([9], f16), True",
    ),
    case("index_put_", "T([50, 4], f32), [T([20], i64)], T([], f32)"),
    case("index_put", "T([4, 9], f32), [None, T([5, 5], i64)], T([4, 5, 5], f32), True"),
]
