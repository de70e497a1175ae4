"""Random small programs give eager's results and errors, and the Python and C++ paths route them alike.

On a CPU the kernels read and write raw memory. On a GPU they are the built-in ones.
"""

import contextlib
import os
import random
from collections import Counter

import pytest
import torch
import torch.nn.functional as F

from harness.helpers import case
from orchestrator import capture, dispatch
from orchestrator.dispatch.eligibility import Miss
from tests.dispatch.runs import Runs, cases_in

BATCHES, PROGRAMS, STEPS = int(os.environ.get("ORCHESTRATOR_TEST_BATCHES", "1")), 150, 12
LARGEST = 500  # Products and sums of whole numbers up to this are exact in f32, in any order.

RAW = "*map(raw, args), **kwargs"
KERNELS = {
    **{name: f"return torch.{name}({RAW})" for name in ("add", "mul", "neg", "relu", "clone", "mm")},
    **{name: f"return torch.ops.aten.{name}({RAW})" for name in ("_to_copy", "threshold_backward", "sum", "linear")},
    "cat": "return torch.cat([raw(one) for one in args[0]], *args[1:])",
    "copy_": "return store(args[0], raw(args[1]))",
    "mul_": "return store(args[0], raw(args[0]) * raw(args[1]))",
    "add_": "for _ in range(kwargs.get('alpha', 1)): store(args[0], raw(args[0]) + raw(args[1]))\n    return args[0]",
    "add__out": "out = store(kwargs['out'], raw(args[0]))\n    return store(out, raw(out) + raw(args[1]))",
}
# Each takes two 4 x 4 tensors, and gives another.
OPERATIONS = [
    lambda a, b: a.t(),
    lambda a, b: a[:1].expand(4, 4),
    lambda a, b: a.conj(),
    lambda a, b: torch._neg_view(a),
    lambda a, b: a.conj().imag if a.is_complex() else torch.view_as_complex(torch.stack([a, b.real], -1)),
    lambda a, b: a.real,
    lambda a, b: a.detach(),
    lambda a, b: a + b,
    lambda a, b: a * b,
    lambda a, b: a.conj() * b,
    lambda a, b: a * 2,
    lambda a, b: a.real * 2**63 * 2.0**-63,
    lambda a, b: -a,
    lambda a, b: a.real.relu(),
    lambda a, b: a.clone(),
    lambda a, b: a.contiguous(),
    lambda a, b: a.real.half().float(),
    lambda a, b: a.real @ b.real,
    lambda a, b: F.linear(a.real, b.real),
    lambda a, b: a.sum(0, keepdim=True).expand(4, 4),
    lambda a, b: torch.cat([a[:2], b[2:]]),
    lambda a, b: a.add_(b),
    lambda a, b: a.add_(b.t()),
    lambda a, b: a.add_(b, alpha=2),
    lambda a, b: a.mul_(b),
    lambda a, b: a.copy_(b.real),
    lambda a, b: a.copy_(b.real.t()),
    lambda a, b: a[1:].copy_(b.real[:3])[:1].expand(4, 4),
    lambda a, b: torch.add(a, b, out=b),
    lambda a, b: torch.add(a, b, out=torch.empty_like(a + b)),
]
MODES = [contextlib.nullcontext] * 6 + [torch.no_grad, torch.inference_mode]


def values_of(tensor):
    with torch.no_grad():
        return tensor.data.tolist()


def run_program(seed, device, backward=True):
    """Gives its errors, and every tensor and gradient that it ends with."""
    draw, errors = random.Random(seed), []

    def whole_numbers(*shape):
        values = [draw.randint(-3, 3) for _ in range(torch.Size(shape).numel())]
        return torch.tensor(values, dtype=torch.float32, device=device).view(shape)

    tall, pairs, weight = whole_numbers(8, 4), whole_numbers(4, 4, 2), whole_numbers(4, 4).requires_grad_()
    pairs.requires_grad_(draw.random() < 0.5)
    pool = [tall[:4], tall[2:6], tall[4:], whole_numbers(4, 4), torch.view_as_complex(pairs), weight]

    @contextlib.contextmanager
    def noting_errors():
        try:
            yield
        except RuntimeError as error:
            errors.append(str(error).splitlines()[0])

    for _ in range(STEPS):
        operation, a, b = draw.choice(OPERATIONS), draw.choice(pool), draw.choice(pool)
        # Eager notices no overlap of tensors with gaps or repeats, and its own result then depends on a race.
        has_gaps = not all(one.is_contiguous() or one.data.t().is_contiguous() for one in (a, b))
        if has_gaps and a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr():
            b = whole_numbers(4, 4)
        with draw.choice(MODES)(), noting_errors():
            pool.append(operation(a, b))
        if max(abs(value) for row in values_of(pool[-1]) for value in row) > LARGEST:
            break
    if backward:
        with noting_errors():
            sum(one.real.sum() for one in pool if one.requires_grad).backward()
    return errors, [values_of(one) for one in (*pool, weight.grad, pairs.grad) if one is not None]


def with_twins(cases):
    """A capture misses the copies that PyTorch makes inside its own kernels, and sees only the parts of `linear`."""
    layouts = ["", ", stride=(1, 4)", ", stride=(8, 2)", ", stride=(8, 2), offset=1"]
    tensors = [[f"T([4, 4], {dtype}{layout})" for layout in layouts] for dtype in ("f32", "c64")]
    tensors[1] = tensors[1][:2]
    pairs = [f"{a}, {b}" for same_dtype in tensors for a in same_dtype for b in same_dtype]
    twins = [case(op, pair) for op in ("copy_", "linear") for pair in pairs]
    return list({one.id: one for one in (*cases, *twins)}.values())


def calls_by_route(applied):
    calls = Counter()
    for route in applied._routes():
        calls[route.op, route.args, route.miss] += route.calls
    return +calls


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("batch", range(BATCHES))
def test_random_programs_equal_eager_on_both_paths(tmp_path, device, monkeypatch, batch):
    runs, seeds = Runs(tmp_path, device), range(batch * PROGRAMS, (batch + 1) * PROGRAMS)
    wanted = [run_program(seed, device) for seed in seeds]
    with capture(tmp_path / "calls.csv"):
        for seed in seeds:
            run_program(seed, device)
    runs.add(
        with_twins(cases_in(tmp_path / "calls.csv")),
        KERNELS,
        backend=device == "cuda",
        change=lambda _: {"reference_us": 1e5},
    )
    with_cpp = runs.apply()
    monkeypatch.setattr(dispatch, "fast_path_library", lambda device_type: None)
    in_python = runs.apply()

    # Autograd adds gradients in place or not by their reference counts, so only the forward calls must be the same.
    for applied in (with_cpp, in_python):
        with applied:
            for seed in seeds:
                run_program(seed, device, backward=False)
    assert calls_by_route(with_cpp) == calls_by_route(in_python)

    for applied in (with_cpp, in_python):
        with applied:
            for seed, expected in zip(seeds, wanted, strict=True):
                assert run_program(seed, device) == expected, f"program {seed}"
    misses = {miss for *_, miss in calls_by_route(with_cpp)}
    assert with_cpp.hits > 3 * PROGRAMS and {Miss.OVERLAP, Miss.UNUSUAL_ARGUMENT} <= misses
    cached = [route for route in with_cpp._routes() if route.cached and route.cached.calls()]
    assert any(route.miss is Miss.OVERLAP for route in cached)
    assert device == "cpu" or any(route.winner for route in cached)
