"""The FlagGems library of Triton kernels, which is installed apart.

Its functions are called directly. `flag_gems.enable()` would register them as aten's kernels, the reference included.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from orchestrator.compat import OpOverload
from orchestrator.errors import Unsupported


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
        return self._kernels.get(str(op).removeprefix("aten.").removesuffix(".default"))

    def digest(self) -> str:
        return self._version


def _keep_tuning_apart() -> None:
    """FlagGems keeps what it has tuned in one SQLite file in the home folder, which workers would find locked.

    Each GPU gets a file of its own, on its node's disk.
    """
    if "FLAGGEMS_DB_URL" in os.environ or "TRITON_CACHE_DIR" not in os.environ or not torch.cuda.is_available():
        return
    import triton

    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")  # The MIG slices of a card may report one UUID.
    card = visible if visible.startswith("MIG-") else torch.cuda.get_device_properties(0).uuid
    file = Path(os.environ["TRITON_CACHE_DIR"], f"flag_gems-{card}-triton-{triton.__version__}.db").absolute()
    os.environ["FLAGGEMS_DB_URL"] = f"sqlite:///{file}"
