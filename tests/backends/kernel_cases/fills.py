from harness.helpers import case

BYTES = "T([3], u8)"
CASES = [
    case("fill_.Scalar", "T([3], i64, stride=(2,)), -9007199254740993"),
    case("fill_.Tensor", f"{BYTES}, T([], i64)"),
    case("new_full", f"(({BYTES}, [2, 5], 0.3), {{'dtype': bf16}})"),
    case("full_like", "T([2, 3], b8, stride=(1, 2)), 2"),
    *(case(op, f"{BYTES}, [2]") for op in ("new_zeros", "new_ones")),
    *(case(op, BYTES) for op in ("zero_", "zeros_like", "ones_like")),
]
