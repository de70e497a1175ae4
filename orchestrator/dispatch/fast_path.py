"""Tells fast_path.cpp where the calls of a layout go, once the router has decided."""

import contextlib
import ctypes
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from orchestrator.dispatch.eligibility import Eligibility, ordinary_dispatch_keys
from orchestrator.operators.aten import AtenOperator
from orchestrator.platform import torch_compat

if TYPE_CHECKING:
    from orchestrator.backends.triton.launch.driver_launch import Parameter
    from orchestrator.backends.triton.launch.plan import Buffer, LaunchPlan

_NO_TENSOR = -1, -1, -1
# The numbers of c10::ScalarType, which saved models depend on, so that they never change.
_DTYPES = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.float32, torch.float64]
_DTYPES += [torch.complex32, torch.complex64, torch.complex128, torch.bool]
_DTYPE_NUMBERS = {dtype: number for number, dtype in enumerate(_DTYPES)} | {torch.bfloat16: 15}


class CachedRoute:
    """A route in C++, which counts the calls that take it there."""

    def __init__(self, library: ctypes.CDLL, handle: int) -> None:
        self.handle, self.calls = handle, partial(library.calls_of, handle)


class FastPath:
    """The cache of one router."""

    def __init__(self, library: ctypes.CDLL, operator: AtenOperator, eligibility: Eligibility, max_keys: int) -> None:
        self._library, self._operator, schema = library, operator, torch_compat.schema_of(operator.overload)
        self._returns_tensors = all(str(result.type) == "Tensor" for result in schema.returns)
        self._result_count = len(schema.returns)
        written = tuple(operator.parameters[name].position for name in eligibility.written)
        key_sets, positions = _arrays(tuple(ordinary_dispatch_keys()), written)
        self._handle = library.new_fast_path(
            *(schema.name.encode(), schema.overload_name.encode()),
            *(len(key_sets), key_sets, len(positions), positions, eligibility.has_no_derivative, max_keys),
        )
        weakref.finalize(self, library.delete_fast_path, self._handle).atexit = False
        # The calls that it sends to eager by itself: those that it has no key for, and new ones once it is full.
        self.without_key = CachedRoute(library, library.route_without_key(self._handle))
        self.overflow = CachedRoute(library, library.overflow_route(self._handle))
        self.pause: Callable[[bool], None] = library.set_paused

    @contextlib.contextmanager
    def attached(self, device_key: str, registration_key: str, router_op: str) -> Iterator[None]:
        self._library.attach(self._handle, device_key.encode(), registration_key.encode(), router_op.encode())
        try:
            yield
        finally:
            self._library.detach(self._handle)

    def forget(self) -> None:
        self._library.forget(self._handle)

    def remember(self, route: CachedRoute | None) -> None:
        """Stores the route for calls like this thread's current one. With None they keep coming to the router."""
        self._library.remember(self._handle, route and route.handle)

    def route_to_eager(self) -> CachedRoute:
        return CachedRoute(self._library, self._library.new_route(self._handle))

    def route_to_plan(self, plan: "LaunchPlan", device: torch.device) -> CachedRoute | None:
        """Makes a route, or None if only Python can run the plan. The caller must keep the plan alive."""
        from orchestrator.backends.triton.launch.driver_launch import driver_launch

        results = plan.result if isinstance(plan.result, tuple) else (plan.result,)
        known_dtypes = all(made.dtype in _DTYPE_NUMBERS for made in plan.allocations)
        if not (self._returns_tensors and len(results) == self._result_count and known_dtypes):
            return None
        launches = [driver_launch(launch, device.index) for launch in plan.launches]
        library = self._library
        route = library.new_route(self._handle)
        library.run_on_gpu(route, device.index)
        for made in plan.allocations:
            layout = _arrays(made.shape, made.strides)
            library.add_allocation(route, len(made.shape), *layout, _DTYPE_NUMBERS[made.dtype])
        for launch in launches:
            library.add_launch(
                route, launch.function, *launch.grid, launch.threads, launch.shared_bytes, launch.overlaps
            )
            for parameter in launch.parameters:
                self._add_parameter(route, parameter)
        for result in results:
            library.add_result(route, *self._source(result))
        return CachedRoute(library, route)

    def _add_parameter(self, route: Any, parameter: "Parameter") -> None:
        from orchestrator.backends.triton.launch.driver_launch import TensorMap

        if isinstance(parameter, int):
            self._library.add_parameter(route, *_NO_TENSOR, parameter)
        elif isinstance(parameter, TensorMap):
            self._add_parameter(route, parameter.base)
            sizes = _arrays(parameter.shape, parameter.strides, parameter.box)
            options = parameter.dtype, parameter.swizzle, parameter.needs_repair
            self._library.map_parameter(route, *options, len(parameter.shape), *sizes)
        else:
            self._library.add_parameter(route, *self._source(parameter.buffer), parameter.offset)

    def _source(self, buffer: "Buffer | None") -> tuple[int, int, int]:
        """An argument's position, the place in it if it is a list, and an allocation's number."""
        if buffer is None:
            return _NO_TENSOR
        if isinstance(buffer.source, int):
            return -1, -1, buffer.source
        argument, *item = buffer.source
        position = self._operator.parameters[argument].position if isinstance(argument, str) else argument
        return position, int(item[0]) if item else -1, -1


def _arrays(*tuples: tuple[int, ...]) -> list[Any]:
    return [(ctypes.c_int64 * len(numbers))(*numbers) for numbers in tuples]
