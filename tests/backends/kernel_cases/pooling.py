from harness.helpers import case

CHANNELS_LAST = "T([1, 8, 3, 4], f16, stride=(96, 1, 32, 8))"

CASES = [
    case("avg_pool2d", "T([7, 4, 5], f32), [3, 2], [2, 2], [1, 0], True, False"),
    case("avg_pool2d_backward", f"T([1, 8, 2, 2], f16), {CHANNELS_LAST}, [2], [], [0], True, True, 3"),
    case("_adaptive_avg_pool2d", "T([2, 1, 3, 5], bf16), [2, 3]"),
    case("_adaptive_avg_pool2d_backward", "T([1, 2, 3], f32), T([1, 3, 5], f32)"),
    case("max_pool2d_with_indices", "T([2, 3, 5, 4], f16), [2, 2], [2, 1], [1, 0], [2, 1], True"),
    case(
        "max_pool2d_with_indices_backward",
        "T([1, 2, 2], f16), T([1, 3, 4], f16), [3, 2], [2], [1, 0], [1], False, T([1, 2, 2], i64)",
    ),
    case("upsample_nearest2d.default", "T([1, 1, 3, 2], f32), [4, 4]"),
    case("upsample_nearest2d.vec", "T([1, 1, 3, 2], f32), None, [1.5, 2.0]"),
    case("upsample_nearest2d_backward", "T([1, 1, 5, 2], f32), [5, 2], [1, 1, 3, 4]"),
    case("upsample_bilinear2d.default", "T([1, 1, 3, 4], f32), [5, 3], True"),
    case("upsample_bilinear2d.vec", "T([2, 3, 3, 4], f32, stride=(36, 1, 12, 3)), None, False, [1.5, 0.8]"),
    case("upsample_bilinear2d_backward", "T([1, 1, 4, 2], f32), [4, 2], [1, 1, 3, 4], False"),
]
