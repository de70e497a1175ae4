"""The built-in Triton kernels, a file for each kind of operator."""

import importlib
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from orchestrator.backends import digest_files
from orchestrator.backends.triton.kernels.fused import PROBLEM_KERNELS
from orchestrator.backends.triton.launch.cache import PLANS_LAUNCHES
from orchestrator.backends.triton.lib.common import KERNELS
from orchestrator.operators.problems.problem import ProblemOp
from orchestrator.platform.torch_compat import OpOverload

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):  # Importing a file registers its kernels.
    importlib.import_module(_module.name)


class TritonBackend:
    uses_triton = True
    plans_launches = PLANS_LAUNCHES

    def kernel(self, op: OpOverload | ProblemOp) -> Callable[..., Any] | None:
        if isinstance(op, ProblemOp):
            return PROBLEM_KERNELS.get(op.name) if op.is_shipped else None
        return KERNELS.get(str(op))

    def digest(self) -> str:
        here = Path(__file__).parent
        return digest_files(here, here.rglob("*.py"))
