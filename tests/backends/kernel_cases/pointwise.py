from harness.helpers import case

CASES = [
    case("threshold_backward", "T([3, 500], f16), T([3, 500], f16), 0"),
    case(
        "threshold_backward",
        "T([2, 3, 5, 7], bf16, stride=(3, 1, 0, 0)), T([2, 3, 5, 7], bf16, stride=(105, 1, 21, 3)), 0.5",
    ),
    case("threshold_backward", "T([0], f32), T([0], f32), 0"),
]

MATRIX, OTHER = "T([37, 50], f16)", "T([37, 50], f16, stride=(1, 37))"
UNARY = "neg reciprocal abs exp sqrt rsqrt relu sigmoid silu tanh hardsigmoid hardswish gelu hardtanh leaky_relu"
CASES += [case(f"{op}{in_place}", MATRIX) for op in UNARY.split() for in_place in ("", "_")]
CASES += [case(op, "T([900], f32)") for op in ("exp", "sigmoid", "tanh", "gelu", "isnan", "isinf", "clone")]
BACKWARD = "sigmoid silu tanh hardsigmoid hardswish gelu"
CASES += [case(f"{op}_backward", "T([900], f32), T([900], f32)") for op in BACKWARD.split()]
for op in ("add", "sub", "mul", "div"):
    CASES += [case(f"{op}{in_place}.Tensor", f"{MATRIX}, T([50], f16)") for in_place in ("", "_")]
    CASES += [case(f"{op}{in_place}.Scalar", f"{MATRIX}, 3") for in_place in ("", "_")]
for in_place in ("", "_"):
    CASES += [
        case(f"addcmul{in_place}", f"{MATRIX}, {OTHER}, T([37, 1], f16)"),
        case(f"clamp{in_place}", f"{MATRIX}, None, 0.5"),
        case(f"clamp_min{in_place}", f"{MATRIX}, 1e-12"),
        case(f"masked_fill{in_place}.Scalar", f"{MATRIX}, T([50], b8), -inf"),
    ]
CASES += [
    case("add.Tensor", "((T([3, 4, 5, 70], bf16), T([3, 4, 5, 70], f32, stride=(1400, 1, 280, 4))), {'alpha': 0.5})"),
    case("mul.Tensor", "T([4, 6, 1, 1], f16), T([4, 6, 7, 7], f16)"),
    case("mul.Tensor", "T([33, 2, 1], f16), T([33, 2, 1000], f16)"),  # one element stands for runs of 8
    case("add.Tensor", "T([6, 5, 196], f16, stride=(1960, 196, 1)), T([6, 5, 196], f16)"),
    case("mul_.Tensor", "T([3, 21851], f16), T([3, 1], f16)"),  # an odd count, whose last elements are done apart
    case("mul_.Tensor", "T([9, 8], f16, stride=(20, 2), offset=1), T([], f32)"),
    case("rsub.Scalar", f"{MATRIX}, 1.0"),
    case("rsub.Tensor", f"{MATRIX}, {MATRIX}"),
    *(case("pow.Tensor_Scalar", f"{MATRIX}, {exponent}") for exponent in (2, 3.0)),
    case("where.self", f"T([37, 1], b8), {MATRIX}, T([], f16)"),
    case("gelu", f"(({MATRIX},), {{'approximate': 'tanh'}})"),
    case("hardtanh_backward", f"{MATRIX}, {MATRIX}, 0.0, 6.0"),
    case("leaky_relu_backward", f"{MATRIX}, {MATRIX}, 0.2, True"),
]

FLOATS, LONGS, MASK = "T([30], f32)", "T([9], i64)", "T([9], b8)"
CASES += [case(op, FLOATS) for op in ("elu", "sgn")] + [case(op, LONGS) for op in ("sin", "cos")]
CASES += [
    case("erf", "T([9], u8)"),
    case("elu_", "T([9], f16), 1.5, 0.5, 2.0"),
    *(case("elu_backward", f"{FLOATS}, 1.5, 0.5, 2.0, {is_result}, {FLOATS}") for is_result in (False, True)),
    case("add.Tensor", f"{MASK}, {MASK}"),
    case("mul.Tensor", "T([9], i32), T([], i64)"),
    case("clamp", f"{LONGS}, None, 1"),
    case("floor_divide", f"{LONGS}, -3"),
    case("minimum", f"{FLOATS}, T([], f16)"),
    case("maximum", f"{LONGS}, {LONGS}"),
    *(case(f"masked_fill{in_place}.Tensor", f"{LONGS}, {MASK}, T([], i64)") for in_place in ("", "_")),
]
