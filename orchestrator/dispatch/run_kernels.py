"""A stored run's kernels, loaded into this process once they are known to be trusted and unchanged."""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from orchestrator.backends import Backend
from orchestrator.backends.loading import folder_layout, loaded_files
from orchestrator.backends.loading.import_hooks import hooks_for
from orchestrator.backends.loading.source_bundle import collect_sources
from orchestrator.config import DIRECTORY_BACKEND, INDUCTOR_BACKEND, flattened
from orchestrator.engine.checking import settings
from orchestrator.engine.checking.random_state import keeping_random_state
from orchestrator.errors import UserError, describe
from orchestrator.lake import trust
from orchestrator.lake.loaded import loaded_by
from orchestrator.lake.reader import Reader
from orchestrator.lake.redaction import require_secrets
from orchestrator.lake.runs import Run
from orchestrator.operators.operator import Kernel
from orchestrator.platform import torch_compat
from orchestrator.platform.torch_compat import OpOverload

_HOW_TO_NAME = "give apply the folder as kernels=, the class as backend=, and the plugins as plugins="
# For each library of a run that has been imported: its spec, which a reload replaces, and the hash that it had then.
_imported: dict[str, tuple[object, str]] = {}


class RunKernels:
    """Raises `UserError` for code that this user has not named, or that has changed since the run checked it.

    `kernels` names a run's kernel folder, and `plugins` its plugins. `backend` names its class, or gives any of its
    `backend` settings. Each is ignored for a run that has no such thing, so the same ones can serve several runs.
    """

    backend: Backend

    def __init__(
        self,
        reader: Reader,
        run: Run,
        kernels: str | os.PathLike[str] | None = None,
        backend: str | Mapping[str, Any] | None = None,
        plugins: Sequence[str | os.PathLike[str]] = (),
    ) -> None:
        self._run = run
        config = _trusted_config(run, kernels, backend, plugins)
        try:
            code = collect_sources(config["backend"], config["plugins"])
        except UserError as error:
            advice = f"{error} If they moved, give kernels=."
            raise UserError(f"The kernels of run {run.id} cannot be found. {advice}") from None
        self._folder = code.origins.get("kernels") and folder_layout.kernel_root(code.origins["kernels"])
        if not run.backend_digest.endswith(code.module_digest):
            raise self._changed("the files of its class, its plugins or its backend.tuned differ")
        self._require_same(loaded := loaded_by(reader, run))
        self._not_imported = loaded_files.module_entries(loaded)
        self._check_imported_modules()
        self._hooks = hooks_for((code.backend["_target_"], *code.plugins, *code.origins.values(), code.module_digest))
        if code.origins:
            self._hooks.manage_user_code()
        with self._importing():
            self.backend = code.load_as_guest()
            digest = f"{self.backend.digest()}{code.module_digest}"
        if digest != run.backend_digest:
            raise self._changed(f"their digest is {digest}, and was {run.backend_digest}")

    def kernel(self, op: OpOverload) -> Kernel | None:
        """Imports the operator's kernel. Call what it returns only inside `import_hooks`."""
        with self._importing():
            return self.backend.kernel(op)

    def import_hooks(self) -> AbstractContextManager[None]:
        """Inside this block, the kernels can import their helpers and build their extensions."""
        return self._hooks.installed()

    @contextlib.contextmanager
    def _importing(self) -> Iterator[None]:
        """As in a sweep, the constants that an import makes depend on no mode, and what it changes is put back."""
        before = settings.in_effect()
        try:
            settings.write({"default_dtype": torch.float32})
            with (
                self._hooks.recording(),
                torch.inference_mode(False),
                torch.no_grad(),
                torch_compat.without_modes_and_autocast(),
                torch_compat.without_torch_function(),
                keeping_random_state(),
            ):
                yield
        except Exception as error:
            raise UserError(f"The kernels of run {self._run.id} would not import: {describe(error)}") from error
        finally:
            settings.write(before)
        self._check_imported_modules()

    def _check_imported_modules(self) -> None:
        """Only once a library is imported is it certain which copy the kernels get, and an edit no longer counts."""
        imported = [(name, entry) for name, entry in self._not_imported if name in sys.modules]
        self._require_same([entry for _, entry in imported])
        for name, entry in imported:
            spec, version = getattr(sys.modules[name], "__spec__", None), entry.partition(" ")[0]
            if name in _imported and _imported[name][0] is spec and _imported[name][1] != version:
                why = f"This process imported {name} before the edit that run {self._run.id} checked"
                raise UserError(f"{why}. Reload that module, or start Python again.")
            _imported[name] = spec, version
        self._not_imported = [(name, entry) for name, entry in self._not_imported if name not in sys.modules]

    def _require_same(self, record: list[str]) -> None:
        if changed := loaded_files.changes(record, self._folder):
            raise self._changed(changed)

    def _changed(self, how: str) -> UserError:
        return UserError(f"The kernels have changed since run {self._run.id} checked them: {how}. Sweep them again.")


def _trusted_config(
    run: Run,
    kernels: str | os.PathLike[str] | None,
    backend: str | Mapping[str, Any] | None,
    plugins: Sequence[str | os.PathLike[str]],
) -> dict[str, Any]:
    """The run's backend and plugins, with what the user has named in place of what is stored."""
    stored = run.config["backend"]
    if stored["_target_"] == INDUCTOR_BACKEND:
        raise UserError(f"Run {run.id} compiled each operator alone. To use Inductor in a model, call torch.compile.")
    if isinstance(plugins, str | os.PathLike):
        raise UserError(f'plugins= takes a list, as in plugins=["{plugins}"].')
    named = {"_target_": backend} if isinstance(backend, str) else dict(backend or {})
    if named.get("_target_", stored["_target_"]) != stored["_target_"]:
        named = {}  # It is meant for another run.
    if kernels is not None and (stored["_target_"] == DIRECTORY_BACKEND or "path" in stored):
        named["path"] = os.fspath(kernels)
    config, given = {"backend": stored | named, "plugins": run.config["plugins"]}, set(flattened(named, "backend."))
    if plugins and config["plugins"]:
        config["plugins"] = [os.fspath(plugin) for plugin in plugins]
        given.add("plugins")
    require_secrets(run.id, config["backend"], "Give it again, as in backend={KEY: VALUE}.")
    trust.require_named(run, config, given, _HOW_TO_NAME)
    return config
