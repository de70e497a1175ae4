"""Which family an operator belongs to. Families group reports, and are the options of `operators=`."""

import re
from functools import cache

# These return memory that nothing has written yet.
ALLOCATORS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
# The first family with a matching pattern wins. Names are without overload and in-place underscore.
_PATTERNS = {
    "convolution": r".*conv(olution|\d|_).*",
    "matmul": "mm bmm addmm baddbmm addbmm mv addmv dot matmul linear _int_mm _scaled_mm",
    "attention": ".*attention.*",
    "norm": ".*(batch|layer|group|instance|rms)_norm.*",
    "softmax": ".*softmax.* nll_loss.* .*_loss(_backward)?",
    "activation": "(relu|relu6|gelu|silu|elu|selu|celu|mish|softplus|sigmoid|tanh|threshold)(_backward)? "
    "(leaky_relu|hardtanh|hardswish|hardsigmoid)(_backward)?",
    "pool": ".*pool.* _?upsample.* grid_sampler.*",
    "index": "_?embedding.* _?index.* gather scatter.* _sparse.* nonzero masked_select take put",
    "reduction": "sum mean prod max min amax amin argmax argmin any all std var var_mean std_mean norm "
    "linalg_vector_norm logsumexp cumsum cumprod topk sort",
    "view": "_unsafe_view view reshape as_strided unsqueeze squeeze unbind split split_with_sizes t transpose "
    "permute expand slice select alias detach",
    "copy": "clone copy _to_copy lift_fresh_copy cat stack repeat roll flip tril triu .*_pad.* "
    "(slice|select|unfold)_backward (im2col|col2im)(_backward)?",
    "creation": "new_.* (empty|zeros|ones|full|rand|randn)(_like|_strided)? arange scalar_tensor fill zero "
    "bernoulli uniform normal native_dropout(_backward)?",
    "sequence": "_cudnn_rnn.* _fft_.*",
    "pointwise": "add sub rsub mul div floor_divide fmod remainder addcmul addcdiv lerp neg abs sgn sign reciprocal "
    "pow sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos erf floor ceil round trunc clamp(_min|_max)? "
    "maximum minimum eq ne lt le gt ge isnan isinf where masked_fill bitwise_.* logical_.*",
}
FAMILIES = (*_PATTERNS, "other")


def short_name(op: str) -> str:
    """`aten.add_.Tensor` is `add_`. Other namespaces stay: `mylib.scale.default` is `mylib.scale`."""
    return op.rpartition(".")[0].removeprefix("aten.")


@cache
def family(op: str) -> str:
    name = short_name(op).removesuffix("_")
    if op.startswith("aten."):
        for found, patterns in _PATTERNS.items():
            if re.fullmatch("|".join(patterns.split()), name):
                return found
    return "other"
