"""Every private name of Triton that the package uses. After an upgrade, its test says which one moved.

Importing this does not import Triton, which takes time and settles TRITON_INTERPRET for the process.
"""

import copy
import functools
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from traceback import walk_tb
from types import ModuleType, SimpleNamespace
from typing import Any

from orchestrator.platform.triton_compat.interpreter import (  # noqa: F401
    INTERPRETER,
    import_interpreter,
    interpreting_libdevice,
    is_constant,
    launching_as_on_a_gpu,
    remove_interpreter_overhead,
    watching_accesses,
    watching_interpreter,
)

AUTOTUNER = "triton.runtime.autotuner"
# The functions, each with its module, that compile a kernel and its launcher.
COMPILERS = (
    ("triton.compiler", "compile"),
    ("triton.compiler", "make_backend"),
    ("triton.backends.nvidia.driver", "compile_module_from_src"),
    ("triton.runtime.driver", "_create_driver"),
)

# Triton's words, and a file of its own, by which an error is known to come from the lack of a GPU.
NO_DRIVER = "0 active drivers"
NEEDS_NEWER_GPU = ("not supported in this architecture", "requires NVIDIA SM90", "requires .target sm_")
AUTOTUNER_FILE = "autotuner.py"
NOT_INTERPRETED = (
    "not supported in interpreter mode",
    "'InterpreterBuilder' object has no attribute",
    "only 0-dimensional arrays can be converted",  # Triton 3.6 says this of a loop's bound, beside NumPy 2.4.
)


# Errors.


class TritonChanged(Exception):
    """Triton lacks a private name that this package uses, which is no fault of the kernel that was running."""

    def __init__(self, error: BaseException) -> None:
        advice = "Install a version of Triton that pyproject.toml allows"
        super().__init__(f"Triton has moved a private name that this tool uses ({error}). {advice}")
        self.__cause__ = error


def is_moved_name(error: BaseException) -> bool:
    """Whether this package raised the error itself, on asking Triton for a name that it does not have."""
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    if not frames or frames[-1].f_globals.get("__package__") != __package__:
        return False
    if isinstance(error, AttributeError):  # The object may also be a kernel's own, in the place of one of Triton's.
        home = error.obj.__name__ if isinstance(error.obj, ModuleType) else getattr(error.obj, "__module__", "")
        return str(home).partition(".")[0] == "triton"
    return isinstance(error, ImportError) and str(error.name).startswith("triton.")


def is_interpreter_error(error: BaseException) -> bool:
    """Whether it is the interpreter's wrapper around what a kernel raised."""
    return type(error).__name__ == "InterpreterError"


def refused_source(error: BaseException) -> list[str]:
    """For an error of the compiler, the function's lines from its `def` to the one refused. Otherwise none."""
    source, line = getattr(error, "src", None), getattr(getattr(error, "node", None), "lineno", None)
    return source.splitlines()[:line] if isinstance(source, str) and isinstance(line, int) else []


def compiler_message(error: BaseException) -> str | None:
    """For an error of the compiler, what it says beside the source that it quotes."""
    return getattr(error, "error_message", None)


# Kernels and their launches.


def is_interpreting() -> bool:
    import triton

    return bool(triton.knobs.runtime.interpret)


def target_architecture() -> int:
    """90 for sm_90, on the current GPU. The first call has Triton build its helper with the C compiler."""
    import triton

    return triton.runtime.driver.active.get_current_target().arch


def is_kernel(value: object) -> bool:
    """Whether it is what `triton.jit` returns, or an autotuner or a heuristic around that."""
    return type(value).__module__.startswith("triton.runtime")


def kernel_name(kernel: Any) -> str:
    while hasattr(kernel, "fn"):  # Autotuners and heuristics wrap the function.
        kernel = kernel.fn
    return getattr(kernel, "__name__", type(kernel).__name__)


def kernel_module(kernel: Any) -> str:
    return str(kernel.fn.__module__)


def parameter_names(kernel: Any) -> list[str]:
    return kernel.arg_names


def kernel_base_class() -> Any:
    """The class whose `__getitem__` serves every `kernel[grid]`, or None if Triton has not been imported."""
    return getattr(sys.modules.get("triton.runtime.jit"), "KernelInterface", None)


def step_aside_test(modes: Callable[[], int], current_gpu: Callable[[], int], gpu: int) -> Callable[[], object]:
    """A function that is true while a launch hook is set, a dispatch mode is active, or another GPU is current.

    It runs on every planned launch, so the caller's two conditions are inside it, which saves a call.
    """
    import triton

    settings = triton.knobs.runtime
    # Triton's own chains of hooks, which are empty unless a profiler adds to them.
    entering, leaving = type(settings).launch_enter_hook, type(settings).launch_exit_hook

    def must_step_aside() -> object:
        hooked = settings.launch_enter_hook is not entering or settings.launch_exit_hook is not leaving
        return hooked or entering.calls or leaving.calls or modes() or current_gpu() != gpu

    return must_step_aside


def compile_kernel(kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Triton's record of the build that this launch would use. Nothing is launched."""
    return kernel.warmup(*args, grid=grid, **options)


@dataclass(frozen=True)
class BuildFacts:
    """What the CUDA driver has to be told of a build."""

    cubin: bytes
    name: str
    threads: int
    shared_bytes: int
    is_plain: bool  # It needs no cluster, no cooperative launch and no scratch memory.
    parameter_types: tuple[Any, ...]  # Such as "*fp16", "i32" and "constexpr", or tuples of those.
    boxes: tuple[tuple[list[int], int], ...]  # The block's shape and the swizzle of each descriptor, from sm_90 on.


def facts_of(compiled: Any) -> BuildFacts:
    facts = compiled.metadata
    needs_scratch = facts.global_scratch_size or facts.profile_scratch_size
    return BuildFacts(
        cubin=compiled.asm["cubin"],
        name=facts.name,
        threads=32 * facts.num_warps,
        shared_bytes=facts.shared,
        is_plain=facts.num_ctas == 1 and not facts.launch_cooperative_grid and not needs_scratch,
        parameter_types=tuple(compiled.src.signature.values()),
        boxes=tuple((box["block_size"], box["swizzle"]) for box in facts.tensordesc_meta or () if box),
    )


# Choosing for an autotuner.


def configs_of(autotuner: Any) -> list[dict[str, Any]]:
    return [config.all_kwargs() for config in autotuner.configs]


def without_benchmarks(autotuner: Any, choose: Callable[[list[dict[str, Any]]], int | None], launches: bool) -> Any:
    """A copy that asks `choose` for one of the configs that the kernel's pruning leaves. With none, it tunes itself."""
    twin = copy.copy(autotuner)

    def prune_configs(kwargs: dict[str, Any]) -> list[Any]:
        allowed = type(twin).prune_configs(twin, kwargs)
        if (at := choose([config.all_kwargs() for config in allowed])) is None:
            twin.do_bench, twin.pre_hook = autotuner.do_bench, autotuner.pre_hook
            return allowed
        twin.do_bench = twin.pre_hook = lambda *_, **__: [0.0] * 3  # The hook undoes what benchmarks wrote.
        return [allowed[at]]

    twin.cache, twin.cache_results, twin.prune_configs = {}, False, prune_configs
    if not launches:
        twin.fn = SimpleNamespace(run=lambda *_, **__: None)
    return twin


def redirect_autotuners(module: Any, in_place_of: Callable[[Any], Any]) -> None:
    """From now on, each launch of an autotuner is made by the one that `in_place_of` gives for it."""
    run = module.Autotuner.run

    @functools.wraps(run)
    def redirected(autotuner: Any, *args: Any, **kwargs: Any) -> Any:
        launched = run(other := in_place_of(autotuner), *args, **kwargs)
        autotuner.best_config = other.best_config
        return launched

    module.Autotuner.run = redirected


# Building for a GPU that is not there.


def decoration_of(value: object) -> tuple[Callable[..., Any], str, dict[str, Any]] | None:
    """For a function that Triton has wrapped: the function, and its decorator's name and options."""
    wrapped: Any = value
    kind = type(value).__name__ if is_kernel(value) else None
    if kind == "InterpretedFunction":
        options = {name: one for name, one in wrapped.kwargs.items() if name not in ("repr", "launch_metadata")}
        return wrapped.fn, "jit", options
    return (wrapped.fn, "constexpr_function", {}) if kind == "ConstexprFunction" else None


def is_builtin(function: object) -> bool:
    """Whether it is marked as a part of the language, as a library's own `extern` functions are."""
    return hasattr(function, "__triton_builtin__")


def is_descriptor(value: object) -> bool:
    return type(value).__name__ == "TensorDescriptor"


def build_for(architecture: int, kernel: Any, args: Iterable[Any], options: dict[str, Any]) -> int:
    """Compiles a launch, and returns its bytes of shared memory. The process can launch nothing afterwards."""
    import triton
    from triton.backends.compiler import GPUTarget

    target = GPUTarget("cuda", architecture, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )
    # Triton's own key is a hash of some hundreds of megabytes. With another, no real launch gets one of these builds.
    sys.modules["triton.runtime.cache"].triton_key = lambda: f"{triton.__version__} {triton.__file__}"  # type: ignore[attr-defined]
    return compile_kernel(kernel, (1,), tuple(args), options).metadata.shared


def hash_installation() -> None:
    """Triton hashes hundreds of megabytes of itself before a process's first build. A fork inherits the result."""
    from triton.runtime.cache import triton_key

    triton_key()


def cache_entry(key: str) -> Any:
    """A folder of Triton's cache, named by hexadecimal digits. It has `get_file(name)` and `put(text, name)`."""
    from triton.runtime.cache import get_cache_manager

    return get_cache_manager(key)
