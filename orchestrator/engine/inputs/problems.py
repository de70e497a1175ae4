"""From a problem's case to a prepared call. One call of the reference is observed, for what the problem leaves out."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator import notation
from orchestrator.engine.inputs.observation import Observation, changed_inputs, is_random, random_state
from orchestrator.engine.inputs.operands import Operands
from orchestrator.engine.inputs.prepared_call import PreparedCall, torch_value
from orchestrator.engine.inputs.problem_values import fill
from orchestrator.engine.inputs.rounds import first_round
from orchestrator.notation import Symbol, TensorSpec
from orchestrator.operators import cost, specs
from orchestrator.operators.call import Call, mapped
from orchestrator.operators.draw import GENERAL_ROUNDS, Round
from orchestrator.operators.function import COARSE_NEAR_ZERO, FunctionOperator, require_comparable
from orchestrator.operators.narrow import is_narrow
from orchestrator.operators.operator import Kernel, Parameter
from orchestrator.operators.problems import catalog, naming
from orchestrator.operators.problems.gradients import Differentiation, can_have_gradient, is_tracked
from orchestrator.operators.problems.problem import BrokenProblem, Instance, KernelFactory, Point, ProblemOp
from orchestrator.operators.problems.widening import Widened
from orchestrator.operators.rules import FusedSpec, Rule, always, general_rule
from orchestrator.records import Case

# A reference with one of these may read only a part of an input, so counting all of it may overstate the traffic.
_PARTIAL_READS = {"index", "index_select", "gather", "embedding", "_embedding_bag", "slice", "select", "take"}
_MASKS = {"where", "masked_fill", "tril", "triu", "nll_loss_forward", "nll_loss2d_forward"}
_PARTIAL_WRITES = {"index_put", "index_copy", "index_add", "scatter", "scatter_add"}
_ROUNDING = {"round", "floor", "ceil", "trunc"}


def prepare_problem(case: Case, device: torch.device) -> PreparedCall:
    """Nothing large is made until the result is `completed`."""
    positional, keywords = mapped(notation.parse(case.args), Symbol, lambda symbol: torch_value(symbol.name))
    op = catalog.find(case.op)
    axes = {axis: _as_tuples(value) for axis, value in keywords.items() if not axis.startswith("_")}
    point = Point(axes, keywords.get(naming.DIGEST, ""))
    if point.digest not in {known.digest for known in op.problem.points()}:
        raise BrokenProblem(f"{op.name} has changed since this case was planned, and its cases have new ids")

    def unobserved(on: torch.device) -> PreparedCall:
        instance = op.problem.instance(point, on)
        return _prepared(op, instance.reference, instance.parameters, positional, _first_rule(instance))

    def complete() -> PreparedCall:
        return _completed(op, op.problem.instance(point, device), positional, device)

    def sketch() -> Any:
        call = unobserved(torch.device("meta")).call.map(TensorSpec, specs.on_meta)
        return Observation.of(call.op, call.args, _every_gradient(call) if op.backward else None, costs=False).outputs

    return replace(_prepared(op, op, [], positional, Rule()), complete=complete, sketch=sketch)


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def _prepared(
    op: ProblemOp, reference: Kernel, names: Any, args: list[Any], rule: Rule, may_be_random: bool = True
) -> PreparedCall:
    names = [names[at] if at < len(names) else f"args[{at}]" for at in range(len(args))]
    parameters = {name: Parameter(at) for at, name in enumerate(names)}
    operator = FunctionOperator(reference, str(op), parameters, rule, may_be_random)
    return PreparedCall(Call(operator, args, {}), rule, frozenset(), None, reshapes_inputs=False)


def _first_rule(instance: Instance) -> Rule:
    return replace(general_rule(fill=partial(fill, instance)), users_recipe=bool(instance.own_inputs))


def _every_gradient(call: Call) -> Differentiation:
    return Differentiation(range(len(call.args)), range(len(call.args)))


def _completed(op: ProblemOp, instance: Instance, args: list[Any], device: torch.device) -> PreparedCall:
    rule = _first_rule(instance)
    unobserved = _prepared(op, instance.reference, instance.parameters, args, rule)
    operands = Operands.allocate(unobserved, device)
    operands.fill(first_round(0, str(op)))
    call, before = operands.bind(), operands.clone()
    names = list(call.operator.parameters)
    with_gradient = [
        (name, tensor)
        for name, tensor in call.leaves(Tensor)
        if can_have_gradient(tensor) and (instance.differentiated is None or name in instance.differentiated)
    ]
    places = sorted({names.index(name) for name, _ in with_gradient})
    state = random_state(device)
    seen = Observation.of(call.op, call.args, Differentiation(places, places) if op.backward else None)
    written = changed_inputs(before, operands)
    require_comparable(seen.outputs, written)
    may_be_random = is_random(seen, before, drew=not torch.equal(state, random_state(device)))
    scratch = {*instance.overwrites, *(written if instance.writes_are_scratch else ())}
    chain = _chain(instance, seen, call, written - scratch, op.backward)
    around: Callable[[Kernel], Kernel] = lambda kernel: kernel  # noqa: E731
    if op.backward:
        tracked = [at for at, output in enumerate(seen.outputs) if is_tracked(output)]
        around = Differentiation(places, [at for at in places if names[at] in {*written, *scratch}], tracked).around
        upstream = [f"gradient of output {at}" for at in tracked]
        args = [*args, *(_like(seen.outputs[at]) for at in tracked)]
        names, scratch = [*names, *upstream], {*scratch, *upstream}
        labels = [f"the gradient of {name}" for name, _ in with_gradient]
        chain = replace(chain, output_names=dict(enumerate(labels, len(seen.outputs))))
    rule = replace(rule, scratch=scratch, rounds=_rounds(instance, seen), chain=_with_wide(chain, instance, around))
    prepared = _prepared(op, around(instance.reference), names, args, rule, may_be_random)

    def adopt(kernel: Any) -> Kernel:
        if kernel == op:
            return prepared.call.op
        return around(instance.adopt(kernel.make(instance) if isinstance(kernel, KernelFactory) else kernel))

    return replace(prepared, written=frozenset(written | scratch), adopt=adopt)


def _like(output: Tensor) -> TensorSpec:
    return TensorSpec(tuple(output.shape), specs.described(output.dtype).name)


def _chain(instance: Instance, seen: Observation, call: Call, written: set[str], backward: bool) -> FusedSpec:
    results = {one.data_ptr(): one for one in (*seen.outputs, *seen.gradients) if isinstance(one, Tensor)}
    upstream = filter(is_tracked, seen.outputs) if backward else ()
    moved = sum(map(cost.distinct_bytes, (*results.values(), *upstream)))
    for name, tensor in call.leaves(Tensor):
        moved += cost.distinct_bytes(tensor) * (1 + (name in written and tensor.data_ptr() not in results))
    stated_bytes, stated_flops = (None, None) if backward else (instance.bytes, instance.flops)
    # Inputs of the problem's own making may have a structure, such as zeros, that a kernel need not read.
    may_need_less = seen.operators & (_PARTIAL_READS | _MASKS | _PARTIAL_WRITES) or written or instance.own_inputs
    return FusedSpec(
        bytes=moved if stated_bytes is None else stated_bytes,
        flops=seen.flops or None if stated_flops is None else stated_flops,
        bytes_are_least=stated_bytes is not None or not may_need_less,
        flops_are_least=stated_flops is not None,
        tolerance=instance.tolerance,
        rounds_to_integers=bool(seen.operators & _ROUNDING),
        narrow_outputs={
            "output" if seen.is_lone and not backward else f"output {at}": output.dtype
            for at, output in enumerate(seen.outputs)
            if isinstance(output, Tensor) and is_narrow(output.dtype)
        }
        | {f"input '{name}' after the call": one.dtype for name, one in call.leaves(Tensor) if is_narrow(one.dtype)},
    )


def _rounds(instance: Instance, seen: Observation) -> Any:
    if instance.rand_means_anything:  # Every input is the problem's own, so only its gain can vary.
        return always()
    if seen.operators & COARSE_NEAR_ZERO:
        return always(Round.SHIFTED, Round.HUGE, Round.OFFSET)
    return always(Round.SHIFTED, Round.FAINT, *GENERAL_ROUNDS)


def _with_wide(chain: FusedSpec, instance: Instance, around: Callable[[Kernel], Kernel]) -> FusedSpec:
    def wide(call: Call, dtype: torch.dtype) -> Any:
        reference = instance.reference
        if isinstance(reference, nn.Module):  # Its layers compare their own dtype with their input's.
            reference = copy.deepcopy(reference).to(dtype)
        with Widened(dtype):
            return call.run(around(reference))

    return replace(chain, wide=wide)
