from harness.helpers import case

CASES = [
    case("_fft_c2c", "T([2, 6, 8], c64), [1, 2], 1, False"),
    case("_fft_c2c", "T([34, 3], c64, stride=(1, 34)), [0], 0, True"),
]
