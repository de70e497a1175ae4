"""The masks and branches of a reference, and which ways each has gone."""

import contextlib
import linecache
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from orchestrator.operators.call import flatten
from orchestrator.platform import torch_compat

Site = tuple[str, int, int]  # A file, a line, and the instruction that makes the call.

_SELECTING = re.compile(r"where|masked_(fill|select|scatter)_?|nonzero|mul_?|__([gs]etitem|bool|[ir]?mul)__")
_NOT_THE_REFERENCE = tuple(f"{Path(file).parent}{os.sep}" for file in (torch.__file__, __file__))
_CHECKS_ITS_INPUT = re.compile(r"\b(assert|raise)\b")


class ConditionMonitor(torch.overrides.TorchFunctionMode):
    """`constant` has the conditions that have had only one value, with that value.

    With `depends_on_inputs` it finds them. Without, it only follows those that it is given.
    """

    def __init__(
        self, constant: Mapping[Site, bool], depends_on_inputs: Callable[[Tensor], bool] | None = None
    ) -> None:
        super().__init__()
        self.constant, self._varied, self._depends_on_inputs = dict(constant), set[Site](), depends_on_inputs

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _SELECTING.fullmatch(name := getattr(function, "__name__", "")):
            operands = flatten([args[1] if name.endswith("etitem__") else args, *(kwargs or {}).values()])
            masks = [one for one in operands if isinstance(one, Tensor) and one.dtype is torch.bool]
            if len(masks) == 1 and masks[0].numel():
                self._note(masks[0], name == "__bool__")
        return function(*args, **(kwargs or {}))

    def _note(self, mask: Tensor, is_branch: bool) -> None:
        if (site := _caller()) not in self.constant:
            if site in self._varied or not (self._depends_on_inputs and self._depends_on_inputs(mask)):
                return
            if is_branch and _is_assertion(site):
                return
        value = bool(mask.any())
        if value != bool(mask.all()) or value != self.constant.setdefault(site, value):
            self.constant.pop(site, None)
            self._varied.add(site)


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """A compiled reference would hide its operators, and Dynamo would trace the modes that watch it."""
    with torch.compiler.set_stance("force_eager") if torch_compat.dynamo_is_loaded() else contextlib.nullcontext():
        yield


def _caller() -> Site:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_THE_REFERENCE):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno, frame.f_lasti


def _is_assertion(site: Site) -> bool:
    """Valid inputs take an assertion only one way. Where there is no source, any branch may be one."""
    file, line, _ = site
    source = linecache.getline(file, line) + linecache.getline(file, line + 1)
    return not source or bool(_CHECKS_ITS_INPUT.search(source))
