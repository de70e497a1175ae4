"""The FlagGems library of Triton kernels, which is installed apart.

Its functions are called directly. `flag_gems.enable()` would register them as aten's kernels, the reference included.
"""

from collections.abc import Callable
from typing import Any

import torch

from orchestrator.compat import OpOverload
from orchestrator.errors import Unsupported


class FlagGemsBackend:
    uses_triton = True

    def __init__(self) -> None:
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
