from harness.helpers import case

# On an H100 these go through tensor maps: with a bias, resident, split, and from a padded copy.
LARGE_CASES = [
    case("addmm", "T([1544], f16), T([1300, 2056], f16), T([2056, 1544], f16, stride=(1, 2056))"),
    case("bmm", "T([96, 520, 256], bf16, stride=(133120, 1, 520)), T([96, 256, 520], bf16)"),
    case("mm", "T([392, 40000], f16, stride=(1, 392)), T([40000, 384], f16)"),
    case("mm", "T([50176, 192], f16), T([192, 192], f16)"),  # Its second factor is under 128 KiB.
    # A weight's gradient, whose sum runs over three dimensions.
    case(
        "convolution_backward",
        "T([64, 512, 8, 8], f16), T([64, 512, 8, 8], f16), T([512, 512, 3, 3], f16), [0], [1, 1], [1, 1], [1, 1], "
        "False, [0, 0], 1, [True, True, False]",
    ),
    case("mm", "T([4099, 1021], f16), T([1021, 2048], f16)"),
]
CASES = [
    case("mm", "T([70, 33], f16), T([33, 65], f16, stride=(1, 33))"),
    case("mm", "T([8, 2304], bf16, stride=(1, 8)), T([2304, 16], bf16)"),
    case("mm", "T([5, 0], f32), T([0, 3], f32)"),
    case("addmm", "T([512], f16), T([9, 13], f16), T([13, 512], f16)"),
    case(
        "baddbmm",
        "((T([9, 1], f32), T([2, 9, 40], f32, stride=(7, 90, 2)), T([2, 40, 7], f32)), {'alpha': 2, 'beta': 0.5})",
    ),
    # Through tensor maps: a split sum of transposed factors, and resident programs with a bias.
    case("mm", "T([72, 2120], bf16, stride=(1, 72)), T([2120, 8], bf16, stride=(1, 2120))"),
    case("baddbmm", "T([72], f16), T([3, 9, 40], f16), T([3, 40, 72], f16)"),
    # Large enough to have a broadcast row multiplied once.
    case("mm", "T([256, 256], f16, stride=(0, 0)), T([256, 256], f16)"),
    # The interpreter pads this one's left factor.
    case("mm", "T([128, 129], f16), T([129, 128], f16)"),
    case("bmm", "T([3, 20, 16], f16), T([3, 16, 24], f16, stride=(0, 24, 1))"),
]
