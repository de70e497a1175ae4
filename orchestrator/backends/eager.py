"""PyTorch as its own candidate."""

import torch

from orchestrator.platform.torch_compat import OpOverload


class EagerBackend:
    def kernel(self, op: OpOverload) -> OpOverload:
        return op

    def digest(self) -> str:
        return torch.version.git_version[:16]
