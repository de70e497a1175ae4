"""`check` and `benchmark`: a sweep's check and timer, in the caller's process."""

import contextlib
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import torch

from orchestrator.config import MeasureConfig, validate_measure
from orchestrator.engine.checking.guard import CandidateGuard, Hooks
from orchestrator.engine.checking.random_state import keeping_random_state
from orchestrator.engine.checking.verdict import ProcessDamaged, Skipped, Verdict
from orchestrator.engine.checking.wrong_map import describe_wrong_output
from orchestrator.engine.inputs.arguments import Arguments, Reference
from orchestrator.engine.inputs.constants import constants_of
from orchestrator.engine.inputs.neighbours import Neighbourhood
from orchestrator.engine.inputs.prepared_call import PreparedCall
from orchestrator.engine.inputs.search import Search
from orchestrator.engine.inputs.trials import Neighbour
from orchestrator.engine.pipeline import Engine, Result
from orchestrator.engine.runner import as_row
from orchestrator.errors import UserError, describe
from orchestrator.operators.call import flatten
from orchestrator.operators.operator import EAGER_REPLACED, Kernel
from orchestrator.operators.problems.integers import IntegerTypes
from orchestrator.operators.problems.parameters import with_drawn_parameters
from orchestrator.operators.recipes.sequence import NeedsGpu
from orchestrator.records import Case, Flag, Status

if TYPE_CHECKING:
    import pyarrow as pa

_BENCHMARK_COLUMNS = (
    "status speedup call_speedup reference_us candidate_us reference_call_us candidate_call_us reason flags "
    "speedup_low speedup_high call_speedup_low call_speedup_high capturable repeatable timer stop_reason "
    "max_abs_error max_rel_error bytes flops reference_samples_us candidate_samples_us traceback"
)
_ONE_AT_A_TIME = threading.RLock()  # The settings and generators that a check saves belong to the whole process.


@dataclass(frozen=True, repr=False, eq=False)
class CheckResult:
    """What `check` found. It is true only if the candidate passed.

    `inputs`, `kwargs`, `expected` and `got` are those of the round that failed, or of the first round if none did.
    With `edge`, `edges` describes the other calls that passed, and `declined` those that were declined.
    """

    status: str
    reason: str | None
    flags: tuple[str, ...]
    inputs: tuple[Any, ...] | None
    kwargs: dict[str, Any] | None
    expected: Any
    got: Any
    _verdict: Verdict
    edges: tuple[str, ...] = ()
    declined: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        return self.status == Status.PASSED

    def raise_for_status(self) -> None:
        """Raises AssertionError unless the candidate passed. A case that was skipped has not passed."""
        __tracebackhide__ = True  # So that pytest shows the caller's line.
        if not self.passed:
            failure = self._verdict.failure
            maps = [describe_wrong_output(wrong) for wrong in failure.wrong_outputs] if failure else []
            if failure and failure.traceback and self.status == Status.CHECK_FAILED:
                maps.append(failure.traceback)
            cause = failure.exception if failure else None
            raise AssertionError("\n\n".join([f"{self.status}: {self.reason}", *maps])) from cause

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        flags = f" [{', '.join(self.flags)}]" if self.flags else ""
        if self.passed and (error := self._verdict.max_abs_error) is not None:
            edges = f"; {len(self.edges)} edge cases passed" if self.edges else ""
            declined = f"; {len(self.declined)} declined, such as {self.declined[0]}" if self.declined else ""
            return f"<check passed{flags}: largest error {error:.2g}{edges}{declined}>"
        return f"<check {self.status}{flags}{f': {self.reason}' if self.reason else ''}>"


def check(
    candidate: Kernel,
    reference: Reference,
    args: Sequence[Any] | str,
    kwargs: Mapping[str, Any] | None = None,
    *,
    seed: int = 0,
    device: str | torch.device | None = None,
    tolerance: str = "strict",
    backward: bool | Collection[str] = False,
    overwrites: Collection[str] = (),
    edge: bool = False,
    integers: IntegerTypes | None = None,
) -> CheckResult:
    """Whether `candidate(*args, **kwargs)` computes what the reference does.

    `reference` is an operator of `torch.ops`, its name, or any function. `args` is a tuple of values, or a string such
    as `"T([8, 99], f16), 1"`. Real tensors are never changed: their values are copied for one round, and their shapes
    and strides serve for the rest. `device` is by default theirs, or else a GPU if there is one.
    `tolerance` is as `measure.tolerance`. With `backward`, gradients are checked too: those of every float tensor, or
    of the arguments that it names. `overwrites` names the arguments that the candidate may leave anything in.
    `integers` maps arguments to `Offsets`, `Counts` or `Indices`, or to None to keep their values.
    With `edge`, other shapes, layouts, dtypes and scalars are checked too, and the smallest that fails is reported.
    """
    config = MeasureConfig(timing=False, tolerance=tolerance)
    arguments = Arguments.of(args, kwargs, device)
    arguments = replace(arguments, backward=backward, overwrites=overwrites, integers=integers or {})
    result, prepared = _run(candidate, reference, arguments, seed, config, edge)
    own = _check_result(result)
    if not (edge and prepared and own.status in (Status.PASSED, Status.INCORRECT)):
        return own
    is_interpreted, is_strict = Flag.INTERPRETED in result.flags, tolerance == "strict"
    with _guarded(arguments.device, config):
        neighbourhood = Neighbourhood(arguments, reference, prepared, seed)
        waiting = neighbourhood.find(candidate, is_interpreted, is_strict)

    def run(neighbour: Neighbour) -> Result:
        settings = replace(config, tolerance=f"{neighbour.slack}x") if is_strict else config
        return _run(candidate, reference, neighbourhood.arguments_of(neighbour), seed, settings, edge)[0]

    found, passed, _ = _with_edges(own, neighbourhood.own, waiting, run)
    if not (found and neighbourhood.is_function):
        return found
    search = Search(neighbourhood, passed, constants_of(candidate), seed)
    samples, simplest = search.samples(is_strict and neighbourhood.is_fused, is_interpreted), None
    while True:  # A sample that fails loses its changes one by one, as long as it still fails.
        with _guarded(arguments.device, config):
            waiting = [[one] for one in samples]
        outcome, _, failed = _with_edges(found, neighbourhood.own, waiting, run)
        if not failed:
            return outcome if simplest is None else simplest
        samples, simplest = search.simpler(failed), outcome


def _with_edges(
    own: CheckResult, given: Neighbour, waiting: list[list[Neighbour]], run: Callable[[Neighbour], Result]
) -> tuple[CheckResult, list[Neighbour], Neighbour | None]:
    """Checks the neighbours from the smallest up. It gives `own` extended, those that passed, and the first to fail."""
    failed = None
    edges, passed, declined, seen = own.edges, list[Neighbour](), list(own.declined), set[Neighbour]()
    while waiting:
        waiting.sort(key=lambda alternatives: alternatives[0].elements)
        neighbour, *others = waiting.pop(0)
        if neighbour in seen or (not own and neighbour.elements >= given.elements):
            continue
        seen.add(neighbour)
        result = run(neighbour)
        status, reason = result.verdict.status, result.verdict.reason
        if status is Status.PASSED:
            passed.append(neighbour)
        elif _is_declined(result.verdict, neighbour):
            declined.append(f"{neighbour.description}: {reason}")
            if others:
                waiting.append(others)
        elif status in (Status.REFERENCE_FAILED, Status.SKIPPED):
            continue
        elif neighbour.easier and not run(neighbour.easier).verdict.passed:
            declined.append(f"{neighbour.description}: it fails with {neighbour.easier.description} too")
        else:
            also = "" if own else ". The given shapes fail too"
            own = replace(_check_result(result), reason=f"with {neighbour.description}: {reason}{also}")
            failed = neighbour
            break
    edges += tuple(one.description for one in passed)
    return replace(own, edges=edges, declined=tuple(declined)), passed, failed


def _is_declined(verdict: Verdict, neighbour: Neighbour) -> bool:
    """A loud refusal is no wrong answer. On a guess, so is any exception, and a result of another shape or dtype."""
    if verdict.status is Status.INCORRECT and neighbour.is_guess and (found := verdict.evidence):
        got, expected = (
            [(one.shape, one.dtype) if isinstance(one, torch.Tensor) else None for one in flatten(side)]
            for side in (found.got, found.expected)
        )
        return None not in got and got != expected
    return verdict.is_refusal or (verdict.status is Status.ERROR and neighbour.is_guess)


def _check_result(result: Result) -> CheckResult:
    verdict, evidence = result.verdict, result.verdict.evidence
    call = evidence.inputs.bind() if evidence else None
    return CheckResult(
        status=str(verdict.status),
        reason=verdict.reason,
        flags=tuple(map(str, result.flags)),
        inputs=tuple(call.args) if call else None,
        kwargs=call.kwargs if call else None,
        expected=evidence.expected if evidence else None,
        got=evidence.got if evidence else None,
        declined=verdict.declined,
        _verdict=verdict,
    )


def benchmark(
    candidates: Mapping[str, Kernel],
    reference: Reference,
    args: Sequence[Any] | str,
    kwargs: Mapping[str, Any] | None = None,
    *,
    seed: int = 0,
    device: str | torch.device | None = None,
    tolerance: str = "strict",
    cache: str = "steady",
    backward: bool | Collection[str] = False,
    overwrites: Collection[str] = (),
    integers: IntegerTypes | None = None,
) -> "pa.Table":
    """Checks each candidate as `check` does, and times it beside the reference.

    The table has a row for each, with its `name` and some of the lake's columns. One that fails has no speedup.
    `cache` is as `measure.cache`. With `backward`, the time is that of both passes together.
    """
    import pyarrow as pa

    from orchestrator.lake.schema import SCHEMAS

    if not (isinstance(candidates, Mapping) and candidates):
        raise UserError('candidates must name at least one kernel, as in {"v1": kernel}.')
    arguments = Arguments.of(args, kwargs, device)
    arguments = replace(arguments, backward=backward, overwrites=overwrites, integers=integers or {})
    config, columns, rows = MeasureConfig(tolerance=tolerance, cache=cache), _BENCHMARK_COLUMNS.split(), []
    for name, candidate in candidates.items():
        row = as_row(Case("", "", "", ""), _run(candidate, reference, arguments, seed, config)[0])
        rows.append({"name": str(name)} | {column: getattr(row, column) for column in columns})
    return pa.Table.from_pylist(rows, pa.schema([("name", pa.string()), *map(SCHEMAS["measurements"].field, columns)]))


def _run(
    candidate: Kernel, reference: Reference, arguments: Arguments, seed: int, config: MeasureConfig, edge: bool = False
) -> tuple[Result, PreparedCall | None]:
    if not callable(candidate):
        raise UserError(f"The candidate is a {type(candidate).__name__}, and has to be a function.")
    with _guarded(arguments.device, config) as (engine, guard):
        try:
            candidate, reference = with_drawn_parameters(candidate, reference)
            prepared, case_id = arguments.prepare(reference, seed, engine.require_room)
        except UserError:
            raise
        except (NeedsGpu, Skipped, torch.OutOfMemoryError) as error:
            return Result(Verdict(Status.SKIPPED, str(error))), None
        except Exception as error:  # The reference raised, or a rule has read arguments that do not fit.
            return Result(Verdict(Status.REFERENCE_FAILED, describe(error))), None
        try:
            kernel = prepared.call.operator.adopt(candidate)
            case = replace(prepared, turn=arguments.turn, may_decline=edge and bool(prepared.rule.fused))
            return engine.run(guard, case, kernel, case_id, seed, given=arguments.given), prepared
        except ProcessDamaged as error:
            return Result(
                Verdict(Status.CRASHED, f"the call {error}. Restart this process before you check again")
            ), None


@contextlib.contextmanager
def _guarded(device: torch.device, config: MeasureConfig) -> Iterator[tuple[Engine, CandidateGuard]]:
    if EAGER_REPLACED.locked():
        raise UserError("Call this outside the apply block. Inside it, the reference would be the routed kernels.")
    if device.type == "cuda":
        torch.cuda.init()
    with _ONE_AT_A_TIME, keeping_random_state(), (engine := _engine(device, config)).guarded() as guard:
        yield engine, guard


@lru_cache(maxsize=8)
def _engine(device: torch.device, config: MeasureConfig) -> Engine:
    """Starts an engine and keeps it, since one that times measures its GPU's rates as it starts."""
    validate_measure(config)
    with keeping_random_state():
        return Engine(device, config, hooks=Hooks(keep_evidence=not config.timing))
