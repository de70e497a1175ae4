"""What aten operators and functions have in common, and a problem overrides."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from orchestrator.notation import TensorSpec
from orchestrator.operators import cost, specs
from orchestrator.operators.call import Call
from orchestrator.operators.operator import Cost, Kernel
from orchestrator.operators.rules import Rule


class PlainOperator(ABC):
    """The methods of an `Operator` that is known in full before it runs, and whose kernels are called as they are."""

    is_pending = False
    reference_source: str | None = None

    @abstractmethod
    def rule(self) -> Rule: ...

    def complete(self, call: Call) -> Call:
        return call

    def adopt(self, kernel: Kernel) -> Kernel:
        return kernel

    def run_on_meta(self, call: Call) -> Any:
        call = call.map(TensorSpec, specs.on_meta)
        if "device" in call:
            call["device"] = torch.device("meta")
        return call.run(call.op)

    def run_wide(self, call: Call, dtype: torch.dtype) -> Any:
        return call.run(call.op)

    def cost(self, call: Call, outputs: list[Tensor], created: list[Tensor], written: Collection[str]) -> Cost:
        rule = self.rule()
        flops = rule.flops(call, outputs) if rule.flops else None
        moved, results = cost.bytes_moved(call, rule, created, written), sum(map(cost.distinct_bytes, created))
        return Cost(moved, flops, min(cost.avoidable_bytes(call, rule, written), max(moved - results, 0)))
