"""A folder of kernels in BackendBench's layout: `add__Tensor/add__Tensor_implementation_v1.py`."""

import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from orchestrator.backends import digest_files
from orchestrator.backends.kernel_package import NEVER_HELPERS, KernelPackage
from orchestrator.backends.layout import Implementation, implementations_of, kernel_root
from orchestrator.contents import files_in, without_outputs
from orchestrator.errors import Unsupported, UserError

if TYPE_CHECKING:
    from orchestrator.compat import OpOverload


class DirectoryBackend:
    def __init__(self, path: str) -> None:
        self._root = kernel_root(Path(path).expanduser().absolute())
        self._package = KernelPackage(self._root)

    def kernel(self, op: "OpOverload") -> Callable[..., Any] | None:
        found = implementations_of(self._root, op)
        return self._load(found[0]) if found else None

    def digest(self) -> str:
        return digest_files(self._root, without_outputs(self._root, files_in(self._root)))

    def standalone_source(self, op: "OpOverload | str") -> str:
        """Lines of Python that bind the operator's kernel to the name `kernel`, without this package."""
        if not (found := implementations_of(self._root, str(op))):
            raise UserError(f"{self._root} has no kernel for {op}.")
        return _native_source(found[0]) if found[0].is_native else _python_source(self._root, found[0])

    def _load(self, implementation: Implementation) -> Any:
        if implementation.file.suffix == ".json":
            from orchestrator.backends import solutions  # It imports torch, which the driver does without.

            return solutions.load(implementation.file)
        module = _build(implementation) if implementation.is_native else self._package.load(implementation.file)
        for function in implementation.functions:
            if callable(kernel := getattr(module, function, None)):
                return kernel
        file = implementation.file.relative_to(self._root)
        near = [name for name in vars(module) if name.endswith("_impl") or name in ("kernel", "kernel_function")]
        advice = f": rename {near[0]}" if len(near) == 1 else ""
        raise ImportError(f"{file} defines no function {implementation.functions[0]}{advice}")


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
