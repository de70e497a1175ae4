from harness.helpers import case


def both_ways(image, weight, grad, window, bias=None):
    """`window` is the stride, padding, dilation, whether transposed, output padding and groups."""
    mask = [True, True, bias is not None]
    return [
        case("convolution", f"{image}, {weight}, {bias}, {window}"),
        case("convolution_backward", f"{grad}, {image}, {weight}, [0], {window}, {mask}"),
    ]


CASES = [
    # Depthwise: in vectors with a stride, and with channels last.
    *both_ways(
        "T([70, 1, 4, 8], f16)",
        "T([1, 1, 2, 3], f16)",
        "T([70, 1, 2, 4], f16)",
        "[2, 2], [0, 1], [1, 1], False, [0, 0], 1",
    ),
    *both_ways(
        "T([2, 3, 2, 3], bf16, stride=(18, 1, 9, 3))",
        "T([3, 1, 1, 2], bf16)",
        "T([2, 3, 2, 1], bf16)",
        "[1, 1], [0, 0], [1, 2], False, [0, 0], 3",
        bias="T([3], bf16)",
    ),
    # Rows that could be read in vectors of 16 bytes, if they started on a multiple of that.
    case("convolution", "T([1, 2, 16], f16, offset=2), T([2, 1, 2], f16), None, [2], [0], [1], False, [0], 2"),
    case("convolution", "T([1, 2, 8], f32, offset=2), T([2, 1, 3], f32), None, [1], [1], [1], False, [0], 2"),
    # Single elements of 32 bits, which reach past both ends of the row.
    case("convolution", "T([1, 2, 3], f32), T([2, 1, 3], f32), None, [1], [1], [1], False, [0], 2"),
    # Pointwise, which is read as it lies.
    *both_ways(
        "T([2, 8, 2, 4], f16)",
        "T([16, 8, 1, 1], f16)",
        "T([2, 16, 2, 4], f16)",
        "[1, 1], [0, 0], [1, 1], False, [0, 0], 1",
    ),
    # Wide enough to have a launch for each phase of the stride.
    *both_ways(
        "T([2, 40, 5, 6], f16)",
        "T([40, 40, 2, 3], f16)",
        "T([2, 40, 2, 3], f16)",
        "[2, 2], [0, 1], [1, 1], False, [0, 0], 1",
    )[1:],
    # Grouped and staged, with channels to add, a sum to split, and rows that fill no whole stride.
    *both_ways(
        "T([9, 6, 11, 10], f16)",
        "T([4, 3, 3, 3], f16)",
        "T([9, 4, 6, 5], f16)",
        "[2, 2], [1, 1], [1, 1], False, [0, 0], 2",
        bias="T([4], f16)",
    ),
    # The image is read as it lies, and only the weight is staged.
    case("convolution", "T([1, 3, 3], f32), T([3, 3, 3], f32), None, [2], [2], [1], True, [1], 1"),
    case("convolution", "T([1, 3, 5], f32), T([3, 2, 3], f32), T([2], f32), [2], [1], [1], True, [1], 1"),
]
