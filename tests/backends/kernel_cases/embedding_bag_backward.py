from harness.helpers import case

BOOKS = "T([30], i64), T([4], i64)"  # offset2bag and bag_size

CASES = [
    case(
        "_embedding_bag_backward",
        f"T([4, 8], f16), T([30], i64), T([4], i64), {BOOKS}, T([0], i64), 7, False, 0, False, T([30], f16)",
    ),
    case("_embedding_bag_dense_backward", f"T([4, 5], f32), T([30], i64), {BOOKS}, T([0], i64), 20, False, 1, None, 3"),
    case(
        "_embedding_bag_dense_backward", f"T([4, 5], f16), T([30], i64), {BOOKS}, T([4, 5], i64), 9, False, 2, None, 3"
    ),
    case(
        "_embedding_bag_per_sample_weights_backward",
        "T([6, 70], f16, stride=(200, 1)), T([9, 70], f16), T([90], i64), T([6], i64), T([90], i64), 0, 2",
    ),
]
