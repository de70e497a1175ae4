from harness.helpers import case

CASES = [
    case("embedding", "T([9, 24], f16), T([3, 5], i64, stride=(0, 2))"),
    case("embedding_dense_backward", "T([3, 50, 8], f16), T([3, 50], i64), 2, -1, False"),  # few rows, in chunks
    case("embedding_dense_backward", "T([40, 6], f16, stride=(1, 40)), T([40], i32), 90, 1, True"),  # slots
    case("_embedding_bag", "T([9, 24], f16), T([70], i64), T([3], i64), False, 0, False, T([70], f16)"),
    case("_embedding_bag", "T([9, 5], f32, stride=(1, 9)), T([40], i32), T([4], i32), False, 2, False, None, True, 2"),
    case("_embedding_bag_forward_only", "T([9, 8], f32), T([20], i64), T([3], i64), False, 1, False, None, False, 2"),
]
