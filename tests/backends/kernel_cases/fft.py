from tests.helpers import case

CASES = [
    case("_fft_c2c", "T([2, 12, 35], c64), [1, 2], 1, False"),
    case("_fft_c2c", "T([20, 3], c64, stride=(1, 20)), [0], 0, True"),
]
