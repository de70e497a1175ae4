"""Small cases that between them reach every path of the built-in kernels."""

from tests.helpers import case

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
    case("_softmax_backward_data", "T([9, 24], f16), T([9, 24], f16), -1, f16"),
    case("_softmax_backward_data", "T([2, 16391], f16), T([2, 16391], f16), -1, f16"),
    case("_softmax_backward_data", "T([2, 50, 8], f16, stride=(400, 1, 50)), T([2, 50, 8], f16), 1, f16"),
    case("_softmax", "T([2, 8, 5, 100], f16, stride=(4000, 1, 800, 8)), -1, False"),
    case("_softmax", "T([6, 2, 24], f16), 1, False"),
    case("clone", f"(({OTHER},), {{'memory_format': torch.contiguous_format}})"),
    case("copy_", f"{MATRIX}, T([50], f32)"),
    case("slice_backward", "T([3, 5, 8], f16), [3, 9, 8], 1, 2, 7, 1"),
    case("slice_backward", "T([3, 4, 5], f32, stride=(1, 3, 12)), [3, 11, 5], -2, -10, 9223372036854775807, 3"),
    case("slice_backward", f"{MATRIX}, [37, 50], 0, 0, 9223372036854775807, 1"),
    case("slice_backward", "T([3, 0], f16), [3, 4], 1, 2, 2, 1"),
    case("slice_backward", "T([3, 5, 12], f16, stride=(100, 12, 1)), [3, 14, 12], 1, 1, 14, 3"),
    case("select_backward", "T([3, 5], f16), [3, 5, 4], -1, -2"),
    case("sum", "T([140000], f32)"),
    case("sum.dim_IntList", "T([5000, 24], f16), [0], True"),
    case("sum.dim_IntList", "T([4, 5, 6, 7], bf16, stride=(0, 1, 40, 5)), [1, -1]"),
    case("sum.dim_IntList", "T([3, 0, 2], f16), [1]"),
    case("sum.dim_IntList", "T([3, 65536], f16), [0]"),
    case("sum.dim_IntList", "T([3, 8, 5, 6], f16, stride=(240, 1, 48, 8)), [2]"),  # kept dimensions out of order
    case("sum.dim_IntList", "T([4, 9000], f32, stride=(0, 1)), [0, 1]"),
    case("mean.dim", "T([5, 9, 7, 7], f16), [2, 3]"),
    case("mean", "T([], f16)"),
    case("mean.dim", "T([4, 6, 14, 14], f16), [-1, -2], True"),
    case("mm", "T([70, 33], f16), T([33, 65], f16, stride=(1, 33))"),
    case("mm", "T([8, 2304], bf16, stride=(1, 8)), T([2304, 16], bf16)"),
    case("mm", "T([5, 0], f32), T([0, 3], f32)"),
    case("addmm", "T([136], f16), T([136, 16], f16), T([16, 136], f16)"),
    case("addmm", "((T([9, 1], f32), T([9, 40], f32, stride=(90, 2)), T([40, 7], f32)), {'alpha': 2, 'beta': 0.5})"),
    case("bmm", "T([3, 20, 16], f16), T([3, 16, 24], f16, stride=(0, 24, 1))"),
    case("_fft_c2c", "T([2, 12, 35], c64), [1, 2], 1, False"),
    case("_fft_c2c", "T([20, 3], c64, stride=(1, 20)), [0], 0, True"),
    case(
        "_embedding_bag_per_sample_weights_backward",
        "T([6, 70], f16, stride=(200, 1)), T([9, 70], f16), T([90], i64), T([6], i64), T([90], i64), 0, 2",
    ),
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
for tensor, channels in [
    ("T([4, 6, 7, 7], f16)", 6),
    ("T([9, 2, 40, 49], f16)", 2),  # too long to hold in registers
    ("T([70, 1, 32, 32], f32)", 1),  # split among programs
    ("T([9, 40, 16, 16], bf16, stride=(10240, 1, 640, 40))", 40),
]:
    vector, saved = f"T([{channels}], {tensor.split('], ')[1][:4].strip('),')})", f"T([{channels}], f32)"
    for training in (True, False):
        CASES += [
            case("native_batch_norm", f"{tensor}, {vector}, {vector}, {vector}, {vector}, {training}, 0.1, 1e-05")
        ]
        rest = f"{saved}, {saved}, {training}, 1e-05, [True, True, True]"
        CASES += [case("native_batch_norm_backward", f"{tensor}, {tensor}, {vector}, {vector}, {vector}, {rest}")]
CASES += [case("native_batch_norm", "T([5, 3], f32), None, None, None, None, True, 0.1, 1e-05")]
for tensor in ("T([3, 50, 40], f16)", "T([3, 50, 40], f16, stride=(2000, 1, 50))"):
    vectors = "T([40], f16), T([40], f16)"
    CASES += [case("native_layer_norm", f"{tensor}, [40], {vectors}, 1e-05")]
    statistics = "T([3, 50, 1], f32), T([3, 50, 1], f32)"
    CASES += [
        case("native_layer_norm_backward", f"{tensor}, {tensor}, [40], {statistics}, {vectors}, [True, True, True]")
    ]
CASES += [case("native_layer_norm", "T([2, 3, 5], f32), [3, 5], None, None, 1e-05")]
