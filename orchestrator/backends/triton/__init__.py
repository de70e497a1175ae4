"""The built-in Triton kernels, a file for each family."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from orchestrator.backends import digest_files
from orchestrator.backends.triton import (  # noqa: F401
    activation,
    batch_norm,
    fft,
    indexing,
    layer_norm,
    layout,
    matmul,
    pointwise,
    reduction,
    softmax,
)
from orchestrator.backends.triton.common import KERNELS
from orchestrator.compat import OpOverload


class TritonBackend:
    uses_triton = True

    def kernel(self, op: OpOverload) -> Callable[..., Any] | None:
        return KERNELS.get(str(op))

    def digest(self) -> str:
        here = Path(__file__).parent
        return digest_files(here, here.glob("*.py"))
