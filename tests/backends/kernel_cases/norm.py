from harness.helpers import case

CASES = []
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
