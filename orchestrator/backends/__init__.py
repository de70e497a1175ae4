"""Where candidates come from."""

import hashlib
import inspect
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from orchestrator.platform import triton_compat

if TYPE_CHECKING:
    from orchestrator.platform.torch_compat import OpOverload


class Backend(Protocol):
    """Built on each worker from the `backend` config: `_target_` names the class, other keys are its arguments."""

    def kernel(self, op: "OpOverload") -> Callable[..., Any] | None:
        """A callable with the operator's aten signature, or None. It may raise `Unsupported` to decline a case.

        For a problem, `op` has its `name`, and calling `op` runs its reference.
        """

    def digest(self) -> str:
        """Changes whenever the kernels do. A run is resumed only with the digest that it started with."""


def digest_files(root: Path, files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for file in sorted(files):
        digest.update(file.relative_to(root).as_posix().encode() + b"\0" + hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()[:16]


def uses_triton(backend: Backend, sources: Iterable[bytes]) -> bool:
    """Whether any of a backend's kernels may be Triton's. `sources` are its own files, if it is not installed."""
    if hasattr(backend, "uses_triton"):
        return bool(backend.uses_triton)
    return "triton" in vars(sys.modules[type(backend).__module__]) or any(b"triton" in source for source in sources)


def runs_triton(backend: Backend, kernel: Callable[..., Any]) -> bool:
    """Whether, without a GPU, a kernel would go through Triton's interpreter."""
    if hasattr(backend, "uses_triton"):
        return bool(backend.uses_triton)
    names = getattr(inspect.unwrap(kernel), "__globals__", {})
    return any(map(triton_compat.is_kernel, names.values()))
