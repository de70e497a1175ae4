"""KernelBench's problems: a file with `Model`, `get_init_inputs` and `get_inputs`. A solution defines `ModelNew`."""

import contextlib
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.operators.function import positional_names
from orchestrator.operators.operator import Kernel
from orchestrator.operators.problems import digests, modules
from orchestrator.operators.problems.parameters import DrawnParameters
from orchestrator.operators.problems.problem import Axes, Instance, Point, Problem
from orchestrator.operators.problems.slicing import UserCode
from orchestrator.platform.gpu_lease import LEASE

_SEED = 42  # Both models are built from it, which is how they come to have the same weights.
_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_MOST_HOST_WEIGHTS = 2**28  # One core takes about three seconds to draw these.


class _ManyWeights(Exception):
    pass


class KernelBenchProblem(Problem):
    def __init__(self, path: Path, name: str, precision: str = "fp32") -> None:
        self.name = name
        self._axes = {} if precision == "fp32" else {"dtype": _DTYPES[precision]}
        self._module = modules.run_file(path)
        self._digest = digests.digest(*digests.essence_of_file(UserCode(path)))

    def points(self) -> list[Point]:
        return [Point(self._axes, self._digest)]

    def free_axes(self, point: Point) -> Axes:
        """The file's constants that `get_inputs` reads, and that the model is not built from.

        Beside integer inputs, which may index any other dimension, only their batch is free.
        """
        constants, functions = vars(self._module), (self._module.get_inputs, self._module.get_init_inputs)
        read, built_from = (function.__code__.co_names for function in functions)
        free = {name: constants[name] for name in read if name in constants and name not in built_from} | {**point.axes}
        free = {name: size for name, size in free.items() if type(size) in (int, tuple)}
        tensors = [one for one in self.arguments(point) if isinstance(one, Tensor)]
        batches = [one.shape[:1] for one in tensors if one.dtype in (torch.int32, torch.int64)]
        return {name: size for name, size in free.items() if all(batch == (size,) for batch in batches)}

    def _inputs_at(self, point: Point) -> Any:
        constants = vars(self._module)
        sizes = {name: size for name, size in point.axes.items() if not isinstance(size, torch.dtype)}
        own = {name: constants[name] for name in sizes}
        constants.update(sizes)
        try:
            return self._module.get_inputs()
        finally:
            constants.update(own)

    def arguments(self, point: Point) -> list[Any]:
        return _cast(self._inputs_at(point), point)

    def instance(self, point: Point, device: torch.device) -> Instance:
        drawn, where = DrawnParameters(), torch.device("meta" if device.type == "meta" else "cpu")
        try:
            with _limited_weights(_MOST_HOST_WEIGHTS if device.type == "cuda" else math.inf), drawn.building():
                model = self._built(self._module.Model, point, where, device)
        except _ManyWeights:
            with drawn.building():
                model = self._built(self._module.Model, point, where := device, device)
        parameters = positional_names(model.forward, 64)

        def adopt(kernel: Any) -> Kernel:
            with drawn.building():
                return self._built(kernel, point, where, device) if isinstance(kernel, type) else kernel

        return Instance(
            model,
            parameters,
            own_inputs=lambda: dict(zip(parameters, self.arguments(point), strict=False)),
            rand_means_anything=True,
            writes_are_scratch=True,
            adopt=adopt,
        )

    def _built(self, model_class: type, point: Point, where: torch.device, device: torch.device) -> nn.Module:
        """Built on `where` and moved to `device`. KernelBench builds on the host, and leaves it in training mode."""
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(_SEED)
            with where, contextlib.nullcontext() if where.type == "cuda" else LEASE.released():
                arguments = _cast(self._module.get_init_inputs(), point)
                torch.manual_seed(_SEED)
                model = model_class(*(one.to(device) if isinstance(one, Tensor) else one for one in arguments))
            model = model.to(device=device, dtype=point.axes.get("dtype"))
            if any(map(nn.parameter.is_lazy, model.parameters())):  # Their weights come from the first call's seed.
                with device, torch.no_grad():
                    model(*self.arguments(point))
        return model


def _limited_weights(most: float) -> contextlib.AbstractContextManager[Any]:
    """Inside it, modules raise `_ManyWeights` once they have registered so many."""
    counts = []

    def count(module: nn.Module, name: str, parameter: Tensor | None) -> None:
        counts.append(0 if parameter is None or nn.parameter.is_lazy(parameter) else parameter.numel())
        if sum(counts) > most:
            raise _ManyWeights

    return nn.modules.module.register_module_parameter_registration_hook(count)


def _cast(values: Iterable[Any], point: Point) -> list[Any]:
    """To the case's precision, if it has one. KernelBench casts integers too, which would break indices."""
    dtype = point.axes.get("dtype")
    return [one.to(dtype) if dtype and isinstance(one, Tensor) and one.is_floating_point() else one for one in values]
