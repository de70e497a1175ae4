"""The file of `tune --out`, and how `backend.tuned` gives its settings to a backend's kernels."""

import ast
import dataclasses
import functools
import inspect
import json
import math
import pprint
from collections.abc import Callable, Hashable
from typing import Any

from orchestrator.backends import Backend
from orchestrator.backends.loading.parameters import bound
from orchestrator.backends.loading.tuning import choices, lookup
from orchestrator.errors import UserError, describe
from orchestrator.platform.paths import user_path

FORMAT = 1
SUFFIXES = (".py", ".json")
_EMPTY = '{"operators": {}}'
_MAX_LAYOUTS = 4096
_BUILT_IN_REACH = 2.5  # Further from any tuned case, as with three sizes doubled, a built-in kernel keeps its rule.

Kernel = Callable[..., Any]


def table_text(table: dict[str, Any], suffix: str) -> str:
    text = json.dumps(table, indent=1) + "\n"
    if suffix == ".json":
        return text
    literal = pprint.pformat(json.loads(text), width=120, compact=True, sort_dicts=False)
    return inspect.getsource(lookup).replace(_EMPTY, f"\\\n{literal}", 1)


def read_table(file: object) -> dict[str, Any]:
    """A module is read as data, and never run."""
    path = user_path(str(file))
    content = path.read_bytes()
    try:
        if path.suffix == ".py":
            assignments = [node for node in ast.parse(content).body if isinstance(node, ast.AnnAssign)]
            (literal,) = (node.value for node in assignments if ast.unparse(node.target) == "TABLE")
        table = ast.literal_eval(literal or "") if path.suffix == ".py" else json.loads(content)
        if table["format"] != FORMAT or "gpu_name" not in table:
            raise ValueError(f"its format is {table['format']}")
        for tuned in table["operators"].values():
            for case in tuned["cases"] or [{}]:  # Each must be able to serve a call.
                lookup.plain(lookup.nearest(tuned | {"cases": [case]}, [(*one[:2], None) for one in case["arguments"]]))
    except (ValueError, SyntaxError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(f"backend.tuned={path} is not a table that `tune --out` wrote ({describe(error)}).") from None
    return table


def use_table(backend: Backend, table: dict[str, Any]) -> None:
    """The backend keeps its class, by which others know what it can do."""
    from orchestrator.operators.migration import current_name

    untuned, operators = backend.kernel, {current_name(op): tuned for op, tuned in table["operators"].items()}

    def kernel(op: Any) -> Kernel | None:
        found, tuned = untuned(op), operators.get(str(op))
        if found is None or not tuned:
            return found
        reach = _BUILT_IN_REACH if hasattr(found, "replanned") else math.inf
        return around(found, functools.partial(_looking_up, tuned, reach, getattr(op, "backward", False)))

    object.__setattr__(backend, "kernel", kernel)
    if any("." in name for tuned in operators.values() for config in tuned["configs"] for name in config):
        choices.watch_autotuners()


def around(kernel: Any, decorate: Callable[[Kernel], Kernel]) -> Any:
    """Decorates what a backend gave. A built-in kernel gets launch plans of its own, so its launches cost no more."""
    from orchestrator.operators.problems.outputs import DestinationPassing
    from orchestrator.operators.problems.problem import KernelFactory

    if isinstance(kernel, KernelFactory):
        return KernelFactory(lambda instance: around(kernel.make(instance), decorate))
    if isinstance(kernel, DestinationPassing):
        return dataclasses.replace(kernel, kernel=decorate(kernel.kernel))
    if isinstance(kernel, type):
        return KernelFactory(lambda instance: decorate(_built_on_demand(kernel, instance.adopt)))
    return kernel.replanned(decorate) if hasattr(kernel, "replanned") else decorate(kernel)


def _built_on_demand(model_class: type, build: Callable[[type], Kernel]) -> Kernel:
    """A class takes its keywords as it is built, and they are known only once it is called."""
    models: dict[str, Kernel] = {}

    def call(*args: Any, **keywords: Any) -> Any:
        if (key := repr(keywords)) not in models:
            models[key] = build(bound(model_class, keywords))
        return models[key](*args)

    return call


def _looking_up(tuned: dict[str, Any], reach: float, has_backward: bool, kernel: Kernel) -> Kernel:
    from orchestrator.backends.call_key import call_key

    known: dict[Hashable, tuple[dict[str, Any], choices.Pins]] = {}
    others = [config for at, config in enumerate(tuned["configs"]) if at not in tuned["failed_elsewhere"]]

    @functools.wraps(kernel, updated=())
    def tuned_kernel(*args: Any, **kwargs: Any) -> Any:
        if not (found := known.get(key := call_key(args))):
            if len(known) >= _MAX_LAYOUTS:
                known.clear()
            arguments = lookup.describe(args)
            is_near = any(lookup.distance(case["arguments"], arguments) <= reach for case in tuned["cases"])
            setting = lookup.nearest(tuned, arguments) if is_near else {}
            keywords = {name: value for name, value in setting.items() if "." not in name}
            found = known[key] = keywords, choices.Pins(setting, *others)
        before, choices.ACTIVE.pins = choices.ACTIVE.pins, found[1]
        try:
            return kernel(*args, **kwargs, **found[0])
        finally:  # A backward pass is launched after this has returned.
            choices.ACTIVE.pins = found[1] if has_backward else before

    return tuned_kernel
