"""Runs the check on wrong and honest kernels, and counts those that it catches and rejects.

A mutant counts if, on inputs that the check never sees, anything it returns or writes differs from eager at all. A
careless formula always differs by its roundings, so it counts only where it errs plainly. One that raises is left out:
catching it proves nothing.
"""

import contextlib
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import torch

from harness import formulas, mutants
from orchestrator import suites
from orchestrator.config import MeasureConfig, OperatorsConfig, SuiteConfig
from orchestrator.engine.checking import error_bound, structure, values
from orchestrator.engine.checking.verdict import Incorrect
from orchestrator.engine.inputs.operands import Operands
from orchestrator.engine.inputs.prepare import prepare
from orchestrator.engine.inputs.rounds import InputRound, first_round, later_rounds, seed_of
from orchestrator.engine.runner import CaseRunner
from orchestrator.operators.draw import Round
from orchestrator.operators.recipes.sequence import NeedsGpu

CPU = torch.device("cpu")
_PLAINLY = 8  # How many times the bound a careless formula must err by to count.


@dataclass
class Tally:
    caught: Counter = field(default_factory=Counter)
    honest: Counter = field(default_factory=Counter)
    harmless: int = 0
    survivors: list = field(default_factory=list)
    rejected: list = field(default_factory=list)


class Switch:
    """A backend whose one kernel can be swapped between cases."""

    current = None

    def kernel(self, op):
        return lambda *args, **kwargs: self.current(*args, **kwargs)

    def digest(self):
        return "mutants"


def pick(path, count, include=(), limit=2**18):
    """For each operator, the real cases nearest 10,000 elements, and one each of four kinds of edge case.

    Cases past `limit` elements are left out, but for an operator's smallest if it has no other.
    """
    by_op = defaultdict(lambda: defaultdict(list))
    for name in ("file", "edge"):
        for case in suites.load(SuiteConfig(name, path), OperatorsConfig(include=list(include))).cases:
            kind = case.models[0].removeprefix("edge/") if name == "edge" else "real"
            with contextlib.suppress(NeedsGpu):
                if kind in ("real", "odd", "tiny", "f32", "transposed") and (size := prepare(case, CPU).elements):
                    by_op[case.op][kind].append((max(size / 1e4, 1e4 / size), size, case.id, case))
    picked = []
    for kinds in by_op.values():
        nearest = [item for kind, found in kinds.items() for item in sorted(found)[: count if kind == "real" else 1]]
        picked += [case for _, size, _, case in nearest if size <= limit] or [min(nearest)[3]]
    return picked


def changes_result(prepared, device, kernel, rounds_its_own_way=False):
    """None if the mutant raises."""
    operands, rule = Operands.allocate(prepared, device), prepared.rule
    first = first_round(0, "unseen")
    kinds = [Round.ORDINARY, Round.ORDINARY, Round.LARGE, Round.SMALL, Round.SPECIAL, Round.ORDINARY]
    rounds = [InputRound(kind, number, seed_of(kind.value, "unseen", number)) for number, kind in enumerate(kinds)]
    rounds += [round for round in later_rounds(prepared, 0, 0, "unseen", first) if round.kind not in kinds]
    for number, round in enumerate(rounds):
        operands.fill(round)
        if number == 5:  # with no recipe, so that a blind spot of the recipe is not one of this oracle too
            for _, tensor in operands.bind().leaves(torch.Tensor):
                if tensor.is_floating_point() and 0 not in tensor.stride():
                    tensor.copy_(torch.randn(tensor.shape) * 10)
        sides = []
        for function in (prepared.call.op, kernel):
            torch.default_generator.manual_seed(number)  # torch.manual_seed takes milliseconds without a GPU.
            if operands.frozen.is_cuda:
                torch.cuda.manual_seed(number)
            side = operands.clone()
            call = side.bind()
            try:
                sides.append(structure.FinishedCall(side, call, call.run(function)))
            except Exception:
                return None
        try:
            outputs = structure.match(*sides)
            structure.require_untouched(sides[0].operands, sides[1].operands, writable=False)
        except Incorrect:
            return True
        if rule.check != "uninitialised":
            expected, actual = (values.observed(s.operands, s.call, o) for s, o in zip(sides, outputs, strict=True))
            check = "summed" if rounds_its_own_way else "exact"
            if any(error_bound.compare(actual[at], expected[at], check, multiple=_PLAINLY).count for at in expected):
                return True
    return False


def run(cases, device):
    tally, switch = Tally(), Switch()
    runner = CaseRunner(lambda: switch, device, MeasureConfig(timing=False))
    for case in cases:
        prepared = prepare(case, runner.device)
        switch.current = prepared.call.op
        plain = runner.measure(case)
        assert plain.status == "passed", (case, plain.reason)
        operands = Operands.allocate(prepared, runner.device)
        call = operands.bind()
        for name, make in mutants.wrong(call, prepared.written).items():
            if not changes_result(prepared, runner.device, make(), name in formulas.CARELESS[call.op]):
                tally.harmless += 1
                continue
            switch.current = make()
            if runner.measure(case).status in ("incorrect", "error"):
                tally.caught[name.partition(":")[0]] += 1
            else:
                tally.survivors.append((name, case))
        for name, switch.current in mutants.honest(call, plain.check).items():
            row = runner.measure(case)
            tally.honest[name.partition(":")[0]] += 1
            if row.status != "passed":
                tally.rejected.append((name, case, row.reason))
    return tally
