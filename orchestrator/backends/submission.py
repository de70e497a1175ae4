"""One generated solution, which serves whichever problem or operator it was submitted for."""

from dataclasses import dataclass
from typing import Any

from orchestrator.backends.directory import DirectoryBackend
from orchestrator.backends.loading.folder_layout import Implementation, folder_names


@dataclass(frozen=True)
class _Submitted(Implementation):
    names: tuple[str, ...] = ()  # The operator, with its overload and without.

    @property
    def functions(self) -> list[str]:
        named = [f"{name}_kernel_impl" for name in self.names]
        return [*self.names, *named] if self.is_native else [*named, "ModelNew", "kernel_function"]


class SubmissionBackend(DirectoryBackend):
    def __init__(self, /, path: str, entry: str) -> None:
        super().__init__(path)
        self._entry = self._root / entry

    def _chosen(self, op: object) -> Implementation:
        names = folder_names(str(op))
        return _Submitted(names[0], self._entry, names=tuple(names))

    def _missing(self, implementation: Implementation, module: Any) -> str:
        name = implementation.name
        return f"{self._entry.name} defines neither a class ModelNew nor a function {name}_kernel_impl"
