"""Backends with a known fault of speed, to see whether the timer and the regression rule find it."""

import time
from fnmatch import fnmatch

import pyarrow.dataset as ds
import torch
from torch.utils._pytree import tree_leaves

from orchestrator.engine.inputs.prepare import prepare
from orchestrator.engine.timing.lead_in import elapsed_us
from orchestrator.notation import TensorSpec
from orchestrator.platform.gpu_lease import LEASE
from orchestrator.records import Case


def _signature(op, args, kwargs):
    def leaf(value):
        if isinstance(value, TensorSpec):
            return value.shape, value.strides, value.itemsize
        if isinstance(value, torch.Tensor):
            return tuple(value.shape), value.stride(), value.element_size()
        return value

    return op, *map(leaf, tree_leaves((args, kwargs)))


class Slowed:
    """Eager, followed by a kernel that idles for a share of the time that eager took in an earlier run.

    The idle kernel is calibrated over a long graph of itself alone, and so not by the timer under test.
    """

    def __init__(self, lake, run, ops="*", share=0.1):
        self.ops = ops
        at_0, at_20000 = LEASE.calibrated(
            "idle_kernel", lambda: [min(self._cost_us(cycles) for _ in range(3)) for cycles in (1000, 21000)]
        )
        per_cycle = (at_20000 - at_0) / 20000
        parts = ds.dataset(f"{lake}/measurements")
        wanted = (ds.field("run_id") == run) & ds.field("speedup").is_valid()
        self.cycles = {}
        for row in parts.to_table(["op", "args", "reference_us"], filter=wanted).to_pylist():
            call = prepare(Case("", row["op"], row["args"], ""), torch.device("cuda", 0)).call
            cycles = 1000 + (share * row["reference_us"] - at_0) / per_cycle
            self.cycles[_signature(call.op, call.args, call.kwargs)] = round(cycles)

    @staticmethod
    def _cost_us(cycles):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(100):
                torch.cuda._sleep(cycles)
        graph.replay()
        return elapsed_us(graph.replay) / 100

    def kernel(self, op):
        def slowed(*args, **kwargs):
            cycles = self.cycles.get(_signature(op, args, kwargs), 0)
            result = op(*args, **kwargs)
            if cycles > 0:  # The shortest idle kernel takes about a microsecond, which is too much for a short case.
                torch.cuda._sleep(cycles)
            return result

        return slowed if fnmatch(str(op), self.ops) else op

    def digest(self):
        return f"slowed {self.ops}"


class SlowHost:
    """Eager, after a busy wait on the host that the device never sees."""

    def __init__(self, ops="*", microseconds=20):
        self.ops, self.seconds = ops, microseconds / 1e6

    def kernel(self, op):
        def delayed(*args, **kwargs):
            until = time.perf_counter() + self.seconds
            while time.perf_counter() < until:
                pass
            return op(*args, **kwargs)

        return delayed if fnmatch(str(op), self.ops) else op

    def digest(self):
        return f"slow host {self.ops}"
