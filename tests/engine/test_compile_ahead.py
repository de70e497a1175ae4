from dataclasses import replace

import pytest

from harness.helpers import kernels, rows, run, suite, vectors
from orchestrator.engine import compile_ahead
from orchestrator.records import Case, Environment

TUNED = """
import triton
import triton.language as tl


@triton.autotune([triton.Config({"BLOCK": 256}), triton.Config({"BLOCK": 512})], key=[])
@triton.jit
def negated(out, x, count, KIND: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + index, -tl.load(x + index, index < count), index < count)


def note(*, src, cache_hit, **_):
    if not cache_hit:
        with open(LOG, "a") as log:
            print("worker" if "ray" in sys.modules else "helper", file=log)


triton.knobs.compilation.listener = note
"""
BODY = """
out = torch.empty_like(x)
negated[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](out, x, len(x), len(x) % 3)
return out
"""


@pytest.mark.gpu
def test_every_build_of_a_users_kernel_is_made_once_and_before_any_timing(tmp_path):
    log = tmp_path / "builds"
    backend = kernels(tmp_path, f"LOG = '{log}'\n{TUNED}", neg=BODY)
    cases = suite(tmp_path, vectors("neg", range(1001, 1200, 2)))
    result = run(tmp_path, *backend, *cases, "cluster.gpus=1", env={"TRITON_CACHE_DIR": str(tmp_path / "cache")})
    assert (result.returncode, {row["status"] for row in rows(tmp_path)}) == (0, {"passed"}), result.stdout
    assert log.read_text().split() == ["helper"] * 6


def test_a_node_compiles_ahead_only_the_cases_that_it_has_not_tried_with_these_kernels(tmp_path, monkeypatch):
    tasks, cases = [], [Case(f"{at:016x}", "aten.neg.default", "", "pointwise") for at in range(300)]
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compile_ahead.os, "sched_getaffinity", lambda _: range(8))
    monkeypatch.setattr(compile_ahead, "_run", tasks.append)
    environment = Environment("host", "cuda", "first", {}, {})
    for chosen in (cases[:10], cases[:200], cases[:200], cases[100:200], cases):
        compile_ahead.once_for_this_node(None, chosen, environment, 1.0)
    compile_ahead.once_for_this_node(None, cases, replace(environment, backend_digest="edited"), 1.0)
    assert [task.cases for task in tasks] == [cases[:200], cases[200:], cases]
