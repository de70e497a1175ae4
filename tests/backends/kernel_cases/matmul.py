from tests.helpers import case

CASES = [
    case("mm", "T([70, 33], f16), T([33, 65], f16, stride=(1, 33))"),
    case("mm", "T([8, 2304], bf16, stride=(1, 8)), T([2304, 16], bf16)"),
    case("mm", "T([5, 0], f32), T([0, 3], f32)"),
    case("addmm", "T([512], f16), T([9, 13], f16), T([13, 512], f16)"),
    case(
        "baddbmm",
        "((T([9, 1], f32), T([2, 9, 40], f32, stride=(7, 90, 2)), T([2, 40, 7], f32)), {'alpha': 2, 'beta': 0.5})",
    ),
    case("bmm", "T([3, 20, 16], f16), T([3, 16, 24], f16, stride=(0, 24, 1))"),
]
