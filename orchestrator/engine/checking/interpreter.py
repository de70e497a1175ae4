"""What a machine without a GPU cannot tell of a kernel. Such a case is skipped, and is never the kernel's failure."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from traceback import extract_tb, walk_tb
from typing import Any

import numpy as np

from orchestrator.engine.checking import tracebacks
from orchestrator.engine.checking.verdict import Skipped
from orchestrator.errors import message_of

MAX_ELEMENTS = 2**18  # The interpreter takes about a second for the rounds of such a case.

_BF16 = "Triton's interpreter cannot compute in bf16, so it needs a GPU, or a conversion to f32 after each load"
_NO_CUDA = ("Torch not compiled with CUDA enabled", "Found no NVIDIA driver", "No CUDA GPUs are available")
_NOT_INTERPRETED = (
    "not supported in interpreter mode",
    "'InterpreterBuilder' object has no attribute",
    "'float' object has no attribute 'to'",  # It leaves a float argument as Python's own.
    "only 0-dimensional arrays can be converted",  # Triton 3.6 says this of a loop's bound, beside NumPy 2.4.
)
_ARITHMETIC = "binary_op unary_op create_clampf create_fma create_dot create_erf create_rsqrt create_atomic_rmw"


def too_large(elements: int) -> str | None:
    if elements <= MAX_ELEMENTS:
        return None
    return (
        f"too large for Triton's interpreter ({elements:,} elements; the limit is {MAX_ELEMENTS:,}), so it needs a GPU"
    )


def limit_behind(error: BaseException) -> str | None:
    """If an exception on a CPU says only that there is no GPU, the reason to skip the case."""
    chain = list(tracebacks.causes(error))
    text = " ".join(map(message_of, chain))
    frames = [frame for cause in chain for frame in extract_tb(cause.__traceback__)]
    if "0 active drivers" in text:
        if not _is_on():
            return "Triton needs a GPU here. To interpret its kernels, set TRITON_INTERPRET=1 before it is imported"
        if any(frame.filename.endswith("autotuner.py") for frame in frames):
            return "Triton's interpreter cannot time the configs of @triton.autotune, so it needs a GPU, or one config"
        return "the kernel asks Triton's driver about the GPU, and the interpreter has none, so it needs a GPU"
    if any(sign in text for sign in _NO_CUDA):
        return "the kernel calls CUDA, so it needs a GPU"
    if isinstance(error, AssertionError) and "is_cuda" in (frames[-1].line or ""):
        return "the kernel asserts that its input is on a GPU, so it needs one"
    if type(error).__name__ == "InterpreterError":
        if any(sign in text for sign in _NOT_INTERPRETED):
            return f"Triton's interpreter lacks what the kernel uses ({message_of(chain[-1])}), so it needs a GPU"
        if "None" in text and any(map(_can_reach_libdevice, chain)):  # Its functions return None there.
            return "Triton's interpreter has no libdevice, so it needs a GPU"
    return None


class InterpreterMonitor:
    """Watches a candidate's calls on a CPU: whether Triton interprets any of them, and whether it can do so rightly."""

    def __init__(self) -> None:
        self.launched = False
        self._limit: str | None = None

    @contextlib.contextmanager
    def watching(self, elements: int) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if interpreter := _interpreter():
                for owner, name, replacement in self._hooks(interpreter, elements):
                    stack.callback(setattr, owner, name, getattr(owner, name))
                    setattr(owner, name, replacement)
            try:
                yield
            except Exception:
                if not self._limit:
                    raise
        if self._limit:  # The interpreter wraps what a hook raises, and the candidate may even have caught it.
            raise Skipped(self._limit)

    def _hooks(self, interpreter: Any, elements: int) -> Iterator[tuple[Any, str, Callable[..., Any]]]:
        builder, reduction = interpreter.InterpreterBuilder, interpreter.ReduceScanOpInterface
        set_grid, cast = builder.set_grid_dim, builder.cast_impl

        def launch(*args: Any) -> None:
            self.launched = True
            self._refuse(too_large(elements))
            set_grid(*args)

        def cast_as_a_gpu_does(this: Any, source: Any, target: Any) -> Any:
            """The interpreter's own conversion to bf16 truncates, which would fail a kernel that rounds rightly."""
            before, after = source.dtype.scalar, target.scalar
            if before.is_bf16() == after.is_bf16():
                return cast(this, source, target)
            if before.is_bf16():
                return cast(this, interpreter.TensorHandle(_from_bf16(source.data), interpreter.tl.float32), target)
            return interpreter.TensorHandle(_to_bf16(source.data), after)

        yield builder, "set_grid_dim", launch
        yield builder, "cast_impl", cast_as_a_gpu_does
        yield reduction, "apply", self._refusing_bf16(reduction.apply)
        for name in _ARITHMETIC.split():
            yield builder, name, self._refusing_bf16(getattr(builder, name))

    def _refusing_bf16(self, operation: Callable[..., Any]) -> Callable[..., Any]:
        """The interpreter keeps bf16 as 16-bit integers, and would add or compare those."""

        def checked(*args: Any, **kwargs: Any) -> Any:
            for value in args[1] if type(args[1]) is tuple else args:
                if getattr(getattr(getattr(value, "dtype", None), "scalar", None), "name", None) == "bf16":
                    self._refuse(_BF16)
            return operation(*args, **kwargs)

        return checked

    def _refuse(self, limit: str | None) -> None:
        if limit:
            self._limit = limit
            raise Skipped(limit)


def _is_on() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def _interpreter() -> Any:
    """It is imported ahead of the call, since a candidate may import its Triton kernel only then."""
    if _is_on():
        with contextlib.suppress(ImportError):
            import triton.runtime.interpreter  # noqa: F401
    return sys.modules.get("triton.runtime.interpreter")


def _can_reach_libdevice(error: BaseException) -> bool:
    frames = [frame for frame, _ in walk_tb(error.__traceback__) if tracebacks.is_candidates(frame.f_code.co_filename)]
    values = [value for frame in frames for value in frame.f_globals.values()]
    homes = [str(getattr(value, key, "")) for value in values for key in ("__name__", "__module__")]
    return any("libdevice" in name for name in (*homes, *(name for frame in frames for name in frame.f_code.co_names)))


def _from_bf16(bits: np.ndarray) -> np.ndarray:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _to_bf16(values: np.ndarray) -> np.ndarray:
    """Rounds to the nearest, and ties to even."""
    single = values.astype(np.float32)
    bits = single.view(np.uint32)
    rounded = (bits + np.uint32(0x7FFF) + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(single), 0x7FC0, rounded).astype(np.uint16)
