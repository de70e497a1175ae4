"""A suite is data. These are the operators through which a row could do more than compute."""

import re

# PyTorch's own namespaces, other than these, hold compilers, profilers, collectives and the interpreter's primitives.
_COMPUTING = {"aten", "prims", "quantized"}
_INTERNAL = re.compile(
    r"_.*|prim|c10d.*|profiler|inductor.*|higher_order|debug.*|export|static_runtime|streams|symm_mem|fsdp|rngprims|"
    r"cuda|mkl.*|onednn|onnx.*|sparse|quantization|quantized_decomposed|triton.*"
)
_WITH_EFFECTS = re.compile(
    r"from_file|save|load|_?print|warn|format|backward|_backward|wait|manual_seed|seed|set_.*|_set_.*|_?record_stream|"
    r"_assert.*|_functional_assert.*|_cufft_.*|.*_storage.*|_test_.*|_sink_tokens|_foobar"
)


def refusal(op: str) -> str | None:
    """Why a row may not name this operator, if it may not. Other namespaces exist only through the user's plugins."""
    namespace, name, _ = op.split(".")
    if namespace not in _COMPUTING and _INTERNAL.fullmatch(namespace):
        return f"PyTorch's {namespace} operators are not kernels to measure"
    if namespace in _COMPUTING and _WITH_EFFECTS.fullmatch(name):
        return "it touches files or the process's state, and a suite may only compute"
    return None
