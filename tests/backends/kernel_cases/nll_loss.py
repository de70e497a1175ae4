from harness.helpers import case

CASES = [
    case("nll_loss_forward", "T([600, 3], f16), T([600], i64), T([3], f16), 1, 1"),  # in two launches
    case("nll_loss_forward", "T([70, 5], f32, stride=(1, 70)), T([70], i64), None, 0, -100"),
    case("nll_loss_backward", "T([], f16), T([9, 11], f16), T([9], i64), T([11], f16), 1, -100, T([], f16)"),
]
