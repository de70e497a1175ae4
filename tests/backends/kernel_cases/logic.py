from harness.helpers import case

MASK, BYTES, LONGS = "T([9], b8)", "T([9], u8)", "T([9], i64)"
CASES = [
    case("eq.Scalar", "T([9], f16), 0.1"),  # The scalar is rounded to f16 first.
    case("ne.Scalar", f"{LONGS}, -100"),
    case("lt.Scalar", f"{LONGS}, 0.5"),
    *(case(f"{op}.Scalar", f"{LONGS}, 1") for op in ("le", "gt", "ge", "bitwise_and", "bitwise_or", "bitwise_xor")),
    *(case(f"{op}.Tensor", f"{BYTES}, {BYTES}") for op in ("eq", "ne", "lt", "le", "gt", "ge")),
    *(case(f"bitwise_{op}.Tensor", f"{MASK}, {MASK}") for op in ("and", "or", "xor")),
    *(case(f"logical_{op}", f"{MASK}, {BYTES}") for op in ("and", "and_", "or", "or_", "xor", "xor_")),
    *(case(op, MASK) for op in ("logical_not", "bitwise_not")),
]
