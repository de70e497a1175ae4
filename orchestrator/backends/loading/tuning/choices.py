"""The places where a running kernel picks one of several configs: `@triton.autotune`, and the built-in kernels' tiles.

A setting pins them. There, the parameter NAME of the choice KERNEL is called KERNEL.NAME. A name without a dot is a
keyword argument.
"""

import contextlib
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from orchestrator.backends.loading.after_import import after_import
from orchestrator.platform import triton_compat
from orchestrator.records import Setting


class Pins:
    """Makes each choice as a setting says. Where that config does not suit a call, it tries those of `others`."""

    launches = True

    def __init__(self, setting: Setting, *others: Setting) -> None:
        self._settings, self._autotuners = (setting, *others), dict[Any, Any]()

    def config_of(self, name: str, at: int = 0) -> Setting | None:
        return {key: value for key, value in self._settings[at].items() if key.startswith(f"{name}.")} or None

    def choose(self, name: str, options: list[Setting], is_first_default: bool) -> int | None:
        """A place among the options, or None to leave the choice to the kernel."""
        count = 1 if is_first_default else len(self._settings)  # A kernel's own rule knows better than another size.
        named, wanted = _named(name, options), (self.config_of(name, at) for at in range(count))
        return next((named.index(config) for config in wanted if config in named), None)

    def in_place_of(self, autotuner: Any) -> Any:
        if autotuner not in self._autotuners:
            name, configs = triton_compat.kernel_name(autotuner), triton_compat.configs_of(autotuner)
            if (pinned := self.config_of(name)) and pinned not in _named(name, configs):
                raise LookupError(f"@triton.autotune no longer lists the tuned config {pinned}. Run `tune` again")
            self._autotuners[autotuner] = autotuner
            if pinned is not None and len(configs) > 1:
                self._autotuners[autotuner] = triton_compat.without_benchmarks(
                    autotuner, lambda options: self.choose(name, options, False), self.launches
                )
        return self._autotuners[autotuner]


class Survey(Pins):
    """Lists the choices that a call makes. Autotuned kernels are not launched, since any config may be a bad one."""

    launches = False

    def __init__(self) -> None:
        super().__init__({})
        self.axes: dict[str, list[Setting]] = {}
        self.default: Setting = {}

    def config_of(self, name: str, at: int = 0) -> Setting:
        return {}

    def choose(self, name: str, options: list[Setting], is_first_default: bool) -> int:
        axis = self.axes.setdefault(name, _named(name, options))
        self.default |= axis[0] if is_first_default else {}
        return 0


class _Active(threading.local):
    pins: Pins | None = None


ACTIVE = _Active()


def choose(name: str, options: list[Setting]) -> int:
    """For a kernel that has a rule of its own, whose answer is the first option. Call it only with `ACTIVE.pins`."""
    assert ACTIVE.pins
    return ACTIVE.pins.choose(name, options, True) or 0


@contextlib.contextmanager
def pinning(pins: Pins) -> Iterator[None]:
    watch_autotuners()
    before, ACTIVE.pins = ACTIVE.pins, pins
    try:
        yield
    finally:
        ACTIVE.pins = before


def watch_autotuners() -> None:
    """While no pins are active, they work as ever."""
    after_import(triton_compat.AUTOTUNER, _redirect)


def _redirect(module: ModuleType) -> None:
    triton_compat.redirect_autotuners(module, lambda one: ACTIVE.pins.in_place_of(one) if ACTIVE.pins else one)


def _named(name: str, options: list[Setting]) -> list[Setting]:
    """A value that JSON lacks, such as a dtype, goes by its text."""
    return [
        {f"{name}.{key}": value if isinstance(value, int | float | None) else str(value) for key, value in one.items()}
        for one in options
    ]
