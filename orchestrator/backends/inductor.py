"""`torch.compile` of the operator alone, or of a problem's reference."""

from collections.abc import Callable
from typing import Any

import torch

from orchestrator.errors import Unsupported
from orchestrator.operators.problems.problem import Instance, KernelFactory, ProblemOp
from orchestrator.platform import torch_compat
from orchestrator.platform.torch_compat import OpOverload


class InductorBackend:
    uses_triton = False  # on a CPU it generates C++
    needs_compiler = True

    def __init__(self, mode: str = "default") -> None:
        self._options = torch_compat.inductor_options(mode) | {
            "compile_threads": 1,  # one kernel at a time gains nothing from a pool of processes
            "triton.cudagraphs": False,  # a replayed graph returns the same buffer each time
        }
        self._mode = mode
        self._dynamo = torch_compat.dynamo()  # Loaded now, since it sets flags as it is imported.
        self._signature: object = None
        self._compiled: Callable[..., Any] | None = None

    def kernel(self, op: OpOverload | ProblemOp) -> Any:
        return KernelFactory(self._compiled_problem) if isinstance(op, ProblemOp) else self._compiled_operator(op)

    def _compiled_problem(self, instance: Instance) -> Callable[..., Any]:
        """As a user would compile it: what Dynamo cannot trace runs in eager, between the graphs."""
        self._dynamo.reset()
        self._signature = None
        return torch.compile(instance.reference, dynamic=False, options=self._options)

    def _compiled_operator(self, op: OpOverload) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            return op(*args, **kwargs)

        def kernel(*args: Any, **kwargs: Any) -> Any:
            signature = op, *map(_form, torch_compat.tree_leaves((args, kwargs)))
            if signature == self._signature and self._compiled:
                return self._compiled(*args, **kwargs)
            # Past its limit of recompilations Dynamo runs eager. So each case starts afresh, and with fullgraph
            # anything that cannot be compiled is an error.
            self._dynamo.reset()
            generated_kernels = torch_compat.count_inductor_kernels()
            compiled = torch.compile(call, fullgraph=True, dynamic=False, options=self._options)
            try:
                with self._dynamo.config.patch(suppress_errors=False, specialize_float=True):
                    result = compiled(*args, **kwargs)
            except self._dynamo.exc.Unsupported as error:
                raise Unsupported(f"Dynamo cannot trace it: {str(error).splitlines()[0]}") from None
            if not generated_kernels():
                raise Unsupported("Inductor generates no kernel for it, and would run eager's own")
            self._signature, self._compiled = signature, compiled
            return result

        return kernel

    def digest(self) -> str:
        return f"{torch.version.git_version[:16]}-{self._mode}"


def _form(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.storage_offset()
    return type(value), repr(value)
