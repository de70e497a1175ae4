"""A folder of kernels in BackendBench's layout: `add__Tensor/add__Tensor_implementation_v1.py`."""

import hashlib
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from orchestrator.backends import digest_files
from orchestrator.backends.loading import variants
from orchestrator.backends.loading.folder_layout import Implementation, kernel_root
from orchestrator.backends.loading.kernel_package import NEVER_HELPERS, KernelPackage
from orchestrator.backends.loading.parameters import bound, taken_by
from orchestrator.errors import Unsupported, UserError
from orchestrator.platform.source_files import files_in, without_outputs

if TYPE_CHECKING:
    from orchestrator.platform.torch_compat import OpOverload


class DirectoryBackend:
    """Without a `variant`, each operator's first implementation runs. `parameters` go to the kernels that name them."""

    def __init__(self, /, path: str, variant: str | None = None, **parameters: Any) -> None:
        self._variant, self._parameters = None if variant is None else str(variant), parameters
        self._root = kernel_root(Path(path).expanduser().absolute())
        self._package = KernelPackage(self._root)

    def kernel(self, op: "OpOverload") -> Callable[..., Any] | None:
        found = self._chosen(op)
        return bound(self._load(found), self._parameters) if found else None

    def digest(self) -> str:
        digest = digest_files(self._root, without_outputs(self._root, files_in(self._root)))
        if self._variant is None and not self._parameters:
            return digest
        return hashlib.sha256(repr((digest, self._variant, sorted(self._parameters.items()))).encode()).hexdigest()[:16]

    def standalone_source(self, op: "OpOverload | str") -> str:
        """Lines of Python that bind the operator's kernel to the name `kernel`, without this package."""
        if not (found := self._chosen(op)):
            raise UserError(f"{self._root} has no kernel for {op}.")
        if found.is_native:
            return _native_source(found)
        source = _python_source(self._root, found)
        if self._parameters and (taken := taken_by(self._load(found), self._parameters)):
            source += f"kernel = __import__('functools').partial(kernel, **{taken!r})\n"
        return source

    def _chosen(self, op: object) -> Implementation | None:
        """An operator that lacks the variant has no kernel. Another one would be timed under the wrong name."""
        found = variants.variants_of(self._root, op)
        if self._variant is None or not found:
            return next(iter(found.values()), None)
        if self._variant not in found:
            names = ", ".join(variants.names_in([found]))
            if self._variant == variants.ALL:
                raise Unsupported(f"backend.variant=all is for a sweep, and here it must be one of {names}")
            raise Unsupported(f"this operator has no variant {self._variant}, only {names}")
        return found[self._variant]

    def _load(self, implementation: Implementation) -> Any:
        if implementation.file.suffix == ".json":
            from orchestrator.backends.loading import solutions  # It imports torch, which the driver does without.

            return solutions.load(implementation.file)
        module = _build(implementation) if implementation.is_native else self._package.load(implementation.file)
        for function in implementation.functions:
            if callable(kernel := getattr(module, function, None)):
                return kernel
        raise ImportError(self._missing(implementation, module))

    def _missing(self, implementation: Implementation, module: Any) -> str:
        file = implementation.file.relative_to(self._root)
        near = [name for name in vars(module) if name.endswith("_impl") or name in ("kernel", "kernel_function")]
        advice = f": rename {near[0]}" if len(near) == 1 else ""
        return f"{file} defines no function {implementation.functions[0]}{advice}"


def _native_files(implementation: Implementation) -> dict[str, Path]:
    """The files of a C++ or CUDA kernel, by the argument of `load_inline` that takes the text of each."""
    pair = {"cpp_sources": ".cpp", "cuda_sources": ".cu"}
    return {name: file for name, suffix in pair.items() if (file := implementation.file.with_suffix(suffix)).is_file()}


def _native_options(implementation: Implementation) -> dict[str, Any]:
    files = _native_files(implementation)
    options: dict[str, Any] = {"name": f"kernel_{implementation.name}"}
    if any(b"TORCH_EXTENSION_NAME" in file.read_bytes() for file in files.values()):
        options["no_implicit_headers"] = True  # whoever binds a function has included what that takes
    else:
        options["functions"] = [implementation.function_in_text()]
    if "cpp_sources" not in files:
        options["cpp_sources"] = ""
    return options | {"extra_include_paths": [str(folder) for folder in implementation.file.parents[:2]]}


def _build(implementation: Implementation) -> ModuleType:
    import torch
    from torch.utils import cpp_extension

    files = _native_files(implementation)
    if "cuda_sources" in files and not torch.cuda.is_available():
        raise Unsupported(f"{files['cuda_sources'].name} is CUDA, so it needs a GPU")
    # With #line, the compiler's messages name the user's file and not the one that PyTorch makes of it.
    texts = {name: f'#line 1 "{file.name}"\n{file.read_text()}' for name, file in files.items()}
    return cpp_extension.load_inline(**_native_options(implementation) | texts)


def _native_source(implementation: Implementation) -> str:
    lines = [
        "from pathlib import Path",
        "",
        "from torch.utils.cpp_extension import load_inline",
        "",
        "module = load_inline(",
        *(f"    {name}={value!r}," for name, value in _native_options(implementation).items()),
        *(f"    {name}=Path({str(file)!r}).read_text()," for name, file in _native_files(implementation).items()),
        ")",
        f"kernel = module.{implementation.function_in_text()}",
    ]
    return "\n".join(lines) + "\n"


def _python_source(root: Path, implementation: Implementation) -> str:
    file = implementation.file
    name = ".".join(["user_kernels", *file.parent.relative_to(root).parts, file.stem.replace(".", "_")])
    folders = list(dict.fromkeys([file.parent, root]))
    helpers = {path.stem for folder in folders for path in folder.glob("*.py")}
    hidden = sorted(helpers & (sys.stdlib_module_names | {"numpy"}) - NEVER_HELPERS)
    lines = [
        "import importlib.util",
        "import sys",
        "import types",
        "",
        "# Load the kernel as part of its folder, so that it finds its helpers.",
        *(f"import {library}  # before {library}.py can hide it" for library in sorted(helpers & {"torch", "triton"})),
        "sys.dont_write_bytecode = True",
        f"sys.path[:0] = {[str(folder) for folder in folders]!r}",
        *(f"sys.modules.pop({helper!r}, None)  # a helper has this name" for helper in hidden),
        'sys.modules["user_kernels"] = types.ModuleType("user_kernels")',
        f'sys.modules["user_kernels"].__path__ = [{str(root)!r}]',
        f"spec = importlib.util.spec_from_file_location({name!r}, {str(file)!r})",
        "module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)",
        "spec.loader.exec_module(module)",
        f"kernel = module.{implementation.function_in_text()}",
    ]
    return "\n".join(lines) + "\n"
