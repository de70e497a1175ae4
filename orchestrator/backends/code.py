"""Carries a user's code from the driver to workers that share no disk with it.

The files are read once, so every worker of a run gets the same code, even if it is edited while the run goes on.
"""

import hashlib
import importlib
import importlib.util
import logging
import sys
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orchestrator.backends import Backend
from orchestrator.backends.directory import implementations
from orchestrator.errors import UserError, suggestion

log = logging.getLogger(__name__)

MAX_BYTES = 256 << 20
_BUILT_IN = "orchestrator.backends."
_DIRECTORY = "orchestrator.backends.directory.DirectoryBackend"


@dataclass
class Code:
    backend: dict[str, Any]
    plugins: list[str] = field(default_factory=list)  # module names
    files: dict[str, bytes] = field(default_factory=dict)  # under kernels/ and modules/

    @property
    def module_digest(self) -> str:
        """A suffix for the backend's digest, which does not know of plugins, and may forget a helper module."""
        modules = sorted((name, content) for name, content in self.files.items() if name.startswith("modules/"))
        return "+" + hashlib.sha256(repr(modules).encode()).hexdigest()[:8] if modules else ""

    def load(self, folder: Path) -> Backend:
        """On a worker: unpack into a folder of its own, import the plugins and build the backend."""
        from hydra.errors import InstantiationException
        from hydra.utils import instantiate

        for name, content in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        sys.path.insert(0, str(folder / "modules"))
        for plugin in self.plugins:
            importlib.import_module(plugin)
        config = {key: value for key, value in self.backend.items() if key != "name"}
        if config["_target_"] == _DIRECTORY:
            config["path"] = str(folder / "kernels")
        try:
            return instantiate(config, _convert_="all")
        except InstantiationException as error:  # it only repeats its cause, less readably
            raise error.__cause__ or error from None


def backend_name(backend: dict[str, Any]) -> str:
    module, _, name = str(backend["_target_"]).rpartition(".")
    return str(backend.get("name") or (module.removeprefix(_BUILT_IN) if module.startswith(_BUILT_IN) else name))


def gather(backend: dict[str, Any], plugins: list[str]) -> Code:
    """On the driver: read the code, without importing any of it."""
    code = Code(backend)
    if backend["_target_"] == _DIRECTORY:
        code.files |= _kernel_folder(Path(str(backend["path"])).expanduser())
    elif not backend["_target_"].startswith(_BUILT_IN):
        code.files |= _module("backend._target_", backend["_target_"])
    for plugin in plugins:
        if plugin.endswith(".py"):
            file = Path(plugin).expanduser()
            if not file.is_file():
                raise UserError(f"plugins names {plugin}, and there is no such file.")
            code.files |= _read(file, f"modules/{file.name}")
            code.plugins.append(file.stem)
        else:
            code.files |= _module("plugins", plugin)
            code.plugins.append(plugin)
    return code


def _kernel_folder(root: Path) -> dict[str, bytes]:
    if not root.is_dir():
        siblings = [str(path) for path in root.parent.glob("*") if path.is_dir()]
        raise UserError(f"backend.path={root} is not a folder.{suggestion(str(root), siblings)}")
    found = [files for folder in sorted(root.iterdir()) if (files := implementations(folder))]
    if not found:
        example = "relu__default/relu__default_implementation_v1.py"
        raise UserError(f"backend.path={root} holds no kernels. They are laid out like {root / example}.")
    for files in found:
        if len(files) > 1:
            log.warning(
                "%s has %d implementations; the first by name runs: %s", files[0].parent, len(files), files[0].name
            )
    return _read(root, "kernels")


def _module(key: str, dotted: str) -> dict[str, bytes]:
    """The files of a module or package, unless it is installed: then the workers are expected to have it too."""
    top = dotted.partition(".")[0]
    spec = importlib.util.find_spec(top) if top.isidentifier() else None
    if spec is None:
        raise UserError(f"{key} names {dotted}, and there is no module {top} in this folder or on PYTHONPATH.")
    source = Path(next(iter(spec.submodule_search_locations or []), None) or spec.origin or "")
    installed = "site-packages" in source.parts or source.is_relative_to(sysconfig.get_path("stdlib"))
    return (
        {}
        if installed or top == "orchestrator" or not source.is_absolute()
        else _read(source, f"modules/{source.name}")
    )


def _read(source: Path, name: str) -> dict[str, bytes]:
    try:
        files = dict(_walk(source, name))
        if sum(file.stat().st_size for file in files.values()) > MAX_BYTES:
            raise UserError(f"{source} holds more than {MAX_BYTES >> 20} MiB, too much to send to each worker.")
        return {name: file.read_bytes() for name, file in files.items()}
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from None


def _walk(source: Path, name: str) -> list[tuple[str, Path]]:
    if not source.is_dir():
        return [(name, source)]
    wanted = [path for path in sorted(source.iterdir()) if not path.name.startswith(".") and path.name != "__pycache__"]
    return [found for path in wanted for found in _walk(path, f"{name}/{path.name}")]
