"""The FlagGems library of Triton kernels, which is installed apart.

Its functions are called directly. `flag_gems.enable()` would register them as aten's kernels, the reference included.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from orchestrator.errors import Unsupported
from orchestrator.platform.torch_compat import OpOverload

# PyTorch hands these to the `.Tensor` overload. `mul_.Scalar` goes to `mul.out`, and so is not among them.
_SERVED_BY_TENSOR_OVERLOAD = ("add.Scalar", "add_.Scalar", "sub.Scalar", "sub_.Scalar", "mul.Scalar")


class FlagGemsBackend:
    uses_triton = True

    def __init__(self) -> None:
        _keep_tuning_apart()
        try:
            import flag_gems
        except ModuleNotFoundError as error:
            install = "pip install sqlalchemy && pip install --no-deps flag_gems==5.0.2"
            raise Unsupported(f"needs {error.name}: {install}") from None
        except Exception:
            if torch.cuda.is_available():
                raise
            raise Unsupported("needs a GPU") from None
        self._version = str(flag_gems.__version__)
        # An entry is an operator's name, its function, and perhaps a test of whether it applies here.
        self._kernels = {name: kernel for name, kernel, *tests in flag_gems._FULL_CONFIG if all(t() for t in tests)}

    def kernel(self, op: OpOverload) -> Callable[..., Any] | None:
        """Its own function, or the one that PyTorch would pass the call on to in a model with FlagGems enabled."""
        name = str(op).removeprefix("aten.").removesuffix(".default")
        base, _, overload = name.partition(".")
        if name in self._kernels:
            return self._kernels[name]
        if name in _SERVED_BY_TENSOR_OVERLOAD and (kernel := self._kernels.get(f"{base}.Tensor")):
            return _scalar_overload(kernel)
        if overload == "vec" and "upsample" in base and (kernel := self._kernels.get(base)):
            return _upsample_vec_overload(kernel)
        return None

    def digest(self) -> str:
        return self._version


def _scalar_overload(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """`.Scalar` may give `alpha` by position, where `.Tensor` takes it only by name."""

    def call(self: torch.Tensor, other: complex, alpha: complex | None = None) -> Any:
        return kernel(self, other) if alpha is None else kernel(self, other, alpha=alpha)

    return call


def _upsample_vec_overload(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """`.vec` gives a size or a list of scales. The plain overload needs the size, and takes each scale apart."""

    def call(input: torch.Tensor, output_size: list[int] | None, *rest: Any, **named: Any) -> Any:
        *align_corners, scales = *rest, *(named[key] for key in ("align_corners", "scale_factors") if key in named)
        if output_size is None:
            output_size = [int(length * scale) for length, scale in zip(input.shape[2:], scales, strict=True)]
        return kernel(input, output_size, *align_corners, *(scales or ()))

    return call


def _keep_tuning_apart() -> None:
    """FlagGems keeps what it has tuned in one SQLite file in the home folder, which workers would find locked.

    Each GPU gets a file of its own, on its node's disk.
    """
    if "FLAGGEMS_DB_URL" in os.environ or "TRITON_CACHE_DIR" not in os.environ or not torch.cuda.is_available():
        return
    import triton

    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")  # The MIG slices of a GPU may report one UUID.
    uuid = visible if visible.startswith("MIG-") else torch.cuda.get_device_properties(0).uuid
    file = Path(os.environ["TRITON_CACHE_DIR"], f"flag_gems-{uuid}-triton-{triton.__version__}.db").absolute()
    os.environ["FLAGGEMS_DB_URL"] = f"sqlite:///{file}"
