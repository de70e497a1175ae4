"""A workload calls most inputs random. SOL-ExecBench draws some of those by name, and solutions may rely on it.

It also gives norms weights of 1 and biases of 0. Those stay random here, or a kernel that ignores them would pass.
"""

import math
import re
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

_CAUSAL_MASKS = ("attention_mask", "causal_mask")
_BINARY_MASKS = ("attention_mask", "x_mask", "text_mask", "aspect_ratio_mask", "drop_mask")
_SAYS_BINARY = re.compile(r"binary|\{0, 1\}|0 or 1|1\.0 for valid|0\.0 for masked")
_ROTATION = re.compile(r"(?:rope_)?(cos|sin)(?:_cached)?")
_POSITIVE = re.compile(r"(^|_)(r?std|var|variance)\d*$")
_LOG_DECAYS = {"A": (-1.0, -0.001), "A_log": (-5.0, -1.0), "g": (-5.0, 0.0)}
_PROBABILITIES = ("attn_weights", "attention_weights", "routing_weights")
_WEIGHTS = re.compile(r"(^|_)(weights?|projs?|weight_matrix)\d*$")


def maker_by_name(
    name: str, description: str, op_type: str | None, shape: tuple[int, ...], dtype: torch.dtype
) -> Callable[[], Tensor] | None:
    """A function that makes the input on the default device, or None if any values will do."""
    if not dtype.is_floating_point or dtype.itemsize == 1:
        return None
    words, normal = description.lower(), partial(torch.randn, shape, dtype=dtype)
    is_square = len(shape) > 1 and shape[-1] == shape[-2]
    if is_square and (name in _CAUSAL_MASKS or ("attention mask" in words and "causal" in words)):
        return lambda: torch.full(shape, torch.finfo(dtype).min, dtype=dtype).triu_(1)
    if name in _BINARY_MASKS or (name.endswith("_mask") and _SAYS_BINARY.search(words)):
        return lambda: torch.randint(2, shape, dtype=dtype)
    if rotation := _ROTATION.fullmatch(name):
        return lambda: getattr(torch.empty(shape).uniform_(-math.pi, math.pi), rotation[1])().to(dtype)
    if _POSITIVE.search(name):
        return lambda: normal().abs_().add_(0.1)
    if name == "A_cumsum":
        return lambda: torch.empty(shape, dtype=dtype).uniform_(-0.1, 0).cumsum(-1)
    is_left_factor = name == "A" and len(shape) == 2 and "decay" not in words  # Of a product, which takes any sign.
    if name in _LOG_DECAYS and not is_left_factor:
        return lambda: torch.empty(shape, dtype=dtype).uniform_(*_LOG_DECAYS[name])
    if name in _PROBABILITIES or ("softmax" in words and "output" in words) or (name, op_type) == ("probs", "sampling"):
        return lambda: torch.randn(shape, dtype=torch.float32).softmax(-1).to(dtype)
    if _WEIGHTS.search(name) and len(shape) > 1:
        return lambda: normal().div_(math.sqrt(max(shape[-1], 1)))
    return None
