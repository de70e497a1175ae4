"""What a machine without a GPU cannot tell of a kernel. Such a case is skipped, and is never the kernel's failure.

What the interpreter does run is also compiled, since it takes much that a GPU's compiler would refuse.
"""

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from traceback import extract_tb, walk_tb
from typing import Any

import numpy as np

from orchestrator.engine.checking import tracebacks
from orchestrator.engine.checking.verdict import CandidateError, Failure, Skipped
from orchestrator.errors import message_of
from orchestrator.platform import triton_builds, triton_compat
from orchestrator.platform.triton_transfer import Specialisation

MAX_ELEMENTS = 2**18  # The interpreter takes about a second for the rounds of such a case.

_BF16 = "Triton's interpreter cannot compute in bf16, so it needs a GPU, or a conversion to f32 after each load"
_NO_CUDA = ("Torch not compiled with CUDA enabled", "Found no NVIDIA driver", "No CUDA GPUs are available")
# Its kernels are launched with the interpreter's tiles here. Its own tests compile them with a GPU's.
_BUILT_IN = "orchestrator.backends.triton."
_IN_NUMPY = "sqrt exp exp2 expm1 log log2 log1p sin cos tanh floor ceil rint"
_LIBDEVICE: dict[str, Callable[[Any], Any]] = {
    **{name: getattr(np, name) for name in _IN_NUMPY.split()},
    "rsqrt": lambda values: 1 / np.sqrt(values),
    "erf": np.vectorize(math.erf, otypes=[float]),
}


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
    if triton_compat.NO_DRIVER in text:
        if not _is_on():
            return "Triton needs a GPU here. To interpret its kernels, set TRITON_INTERPRET=1 before it is imported"
        if any(frame.filename.endswith(triton_compat.AUTOTUNER_FILE) for frame in frames):
            return "Triton's interpreter cannot time the configs of @triton.autotune, so it needs a GPU, or one config"
        return "the kernel asks Triton's driver about the GPU, and the interpreter has none, so it needs a GPU"
    if any(sign in text for sign in _NO_CUDA):
        return "the kernel calls CUDA, so it needs a GPU"
    if isinstance(error, AssertionError) and "is_cuda" in (frames[-1].line or ""):
        return "the kernel asserts that its input is on a GPU, so it needs one"
    if triton_compat.is_interpreter_error(error):
        if any(sign in text for sign in triton_compat.NOT_INTERPRETED):
            return f"Triton's interpreter lacks what the kernel uses ({message_of(chain[-1])}), so it needs a GPU"
        if "None" in text and any(map(_can_reach_libdevice, chain)):  # The rest of it returns None there.
            return "Triton's interpreter has no libdevice but its commonest functions, so it needs a GPU"
    return None


class InterpreterMonitor:
    """Watches a candidate's calls on a CPU: whether Triton interprets any of them, and whether it can do so rightly."""

    def __init__(self) -> None:
        self.launched = False
        self._limit: str | None = None
        self._specialisations: dict[tuple[int, str], Specialisation] = {}

    @contextlib.contextmanager
    def watching(self, elements: int) -> Iterator[None]:
        """Watches a call on tensors of up to `elements`, and raises `Skipped` if the interpreter cannot judge it."""

        def on_launch() -> None:
            self.launched = True
            self._refuse(too_large(elements))

        def on_bf16_arithmetic() -> None:
            self._refuse(_BF16)  # The interpreter keeps bf16 as 16-bit integers, and would sum or multiply those.

        if _is_on():
            triton_compat.import_interpreter()  # A candidate may import its Triton kernel only once it is called.
        with (
            triton_compat.watching_interpreter(on_launch, on_bf16_arithmetic, _from_bf16, _to_bf16),
            triton_compat.launching_as_on_a_gpu(self._note_launch),
            triton_compat.interpreting_libdevice(_LIBDEVICE),
        ):
            try:
                yield
            except Exception:
                if not self._limit:
                    raise
        if self._limit:  # The interpreter wraps what a hook raises, and the candidate may even have caught it.
            raise Skipped(self._limit)

    def build_error(self) -> CandidateError | None:
        """Compiles each specialisation that has been launched, and gives the error of the first that is refused."""
        reasons = filter(None, map(triton_builds.why_unbuildable, self._specialisations.values()))
        return next((CandidateError(reason, Failure(is_refusal=True, in_build=True), None) for reason in reasons), None)

    def _note_launch(self, kernel: Any, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        if not triton_compat.kernel_module(kernel).startswith(_BUILT_IN):
            launch = Specialisation.of(kernel, args, options)
            self._specialisations[id(kernel), repr((launch.args, launch.options))] = launch

    def _refuse(self, limit: str | None) -> None:
        if limit:
            self._limit = limit
            raise Skipped(limit)


def _is_on() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def _can_reach_libdevice(error: BaseException) -> bool:
    frames = [frame for frame, _ in walk_tb(error.__traceback__) if tracebacks.is_candidates(frame.f_code.co_filename)]
    values = [value for frame in frames for value in frame.f_globals.values()]
    homes = [str(getattr(value, key, "")) for value in values for key in ("__name__", "__module__")]
    return any("libdevice" in name for name in (*homes, *(name for frame in frames for name in frame.f_code.co_names)))


def _from_bf16(bits: np.ndarray) -> np.ndarray:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _to_bf16(values: np.ndarray) -> np.ndarray:
    """Rounds to nearest even, as a GPU does. The interpreter truncates, which would fail a correct kernel."""
    single = values.astype(np.float32)
    bits = single.view(np.uint32)
    rounded = (bits + np.uint32(0x7FFF) + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(single), 0x7FC0, rounded).astype(np.uint16)
