"""Saves and restores PyTorch's TF32 switches exactly.

`fp32_precision` is a tree: generic, then a backend, then an operator. A level that holds "none" inherits from its
parent, and the getters give the inherited value. Writing that back would cut the level off from its parent, so what
each level holds is found by clearing its parents for a moment. The two older switches are stored beside the tree.
"""

from typing import NamedTuple

import torch

from orchestrator.platform import torch_compat
from orchestrator.platform.torch_compat import get_fp32_precision, set_fp32_precision

# Each level's backend and operator, by its name under `torch.backends`. Parents come before their children.
LEVELS = {
    "fp32_precision": ("generic", "all"),
    "cudnn.fp32_precision": ("cuda", "all"),
    "mkldnn.fp32_precision": ("mkldnn", "all"),
    "matmul.fp32_precision": ("cuda", "matmul"),
    "cudnn.conv.fp32_precision": ("cuda", "conv"),
    "cudnn.rnn.fp32_precision": ("cuda", "rnn"),
    "mkldnn.matmul.fp32_precision": ("mkldnn", "matmul"),
    "mkldnn.conv.fp32_precision": ("mkldnn", "conv"),
    "mkldnn.rnn.fp32_precision": ("mkldnn", "rnn"),
}
_CUDNN_LEVELS = (("cuda", "conv"), ("cuda", "rnn"))
# In PyTorch 2.13, cuDNN's levels start in a state that inherits, but means TF32 if no parent is set. No setter accepts
# that state, so a level that is in it must not be written, and nor must `cudnn.allow_tf32`, which writes both.
_INITIAL = "initial"

Levels = dict[tuple[str, str], str]


class Saved(NamedTuple):
    levels: Levels  # What each holds itself.
    matmul_precision: str  # As `torch.set_float32_matmul_precision` takes it.
    cudnn_allow_tf32: bool

    @property
    def cudnn_is_writable(self) -> bool:
        """Whether cuDNN's switches can be put back once they have been written."""
        return _INITIAL not in self.levels.values()


def save() -> Saved:
    levels = _own_values()
    try:
        return Saved(levels, torch.get_float32_matmul_precision(), torch_compat.get_cudnn_allow_tf32())
    except RuntimeError:  # The older switches refuse to be read while the tree disagrees with them.
        pass
    _write_levels({level: value if value == _INITIAL else "ieee" for level, value in levels.items()})
    try:
        return Saved(levels, torch.get_float32_matmul_precision(), torch_compat.get_cudnn_allow_tf32())
    except RuntimeError:  # With TF32 off everywhere, only cuDNN's can still disagree.
        return Saved(levels, torch.get_float32_matmul_precision(), True)
    finally:
        _write_levels(levels)


def restore(saved: Saved) -> None:
    torch.set_float32_matmul_precision(saved.matmul_precision)
    if saved.cudnn_is_writable:
        torch_compat.set_cudnn_allow_tf32(saved.cudnn_allow_tf32)
    _write_levels(saved.levels)
    if saved.cudnn_is_writable or (found := save()) == saved:
        return
    # Other code has written cuDNN's levels. They get the nearest value that has the same effect today.
    inherits = saved.levels["generic", "all"] != "none" or saved.levels["cuda", "all"] != "none"
    if found.cudnn_allow_tf32 != saved.cudnn_allow_tf32:
        torch_compat.set_cudnn_allow_tf32(saved.cudnn_allow_tf32)
    lost = [level for level, value in _own_values().items() if value != saved.levels[level] == _INITIAL]
    _write_levels(saved.levels | dict.fromkeys(lost, "none" if inherits else "tf32"))


def _own_values() -> Levels:
    levels: Levels = {}
    for backend, op in LEVELS.values():
        levels[backend, op] = get_fp32_precision(backend, op)
        if op == "all" and levels[backend, op] != "none":
            set_fp32_precision(backend, op, "none")
    set_fp32_precision("cuda", "all", "ieee")
    for level in _CUDNN_LEVELS:
        if levels[level] == "tf32" and get_fp32_precision(*level) == "ieee":
            levels[level] = _INITIAL
    for backend in ("generic", "cuda", "mkldnn"):
        set_fp32_precision(backend, "all", levels[backend, "all"])
    return levels


def _write_levels(levels: Levels) -> None:
    for (backend, op), value in levels.items():
        if value != _INITIAL:
            set_fp32_precision(backend, op, value)
