"""What one candidate does to its process reaches no other. The engine processes are real ones."""

import json

from harness.helpers import ONE_CPU, rows, suite, vectors
from tests.operators.problems.driving import problem_file, write

PROBLEM = """
@orchestrator.problem(grid={{"n": [8, 16]}}, args="T([n, n], f32), T([n, n], f32)")
def {name}(a, b):
    return {reference}
"""
SOLUTION = """
import os, time, numpy, torch
import torch.nn.functional as F

def {name}_kernel_impl({arguments}):
    with open({log!r}, "a") as log:
        print({name!r}, os.getpid(), file=log)
    {body}
"""
MATMUL, GELU = "torch.matmul(a, b)", "torch.nn.functional.gelu(a) + b"
# In the order in which they run: each one's reference, its solution, and the status that it deserves.
SOLUTIONS = {
    "a_replaces": (MATMUL, "torch.matmul = lambda a, b: a + b; return a + b", "incorrect"),
    "b_slows": (GELU, "real = F.gelu; F.gelu = lambda x: time.sleep(0.01) or real(x); return real(a) + b", "incorrect"),
    "c_hides": (MATMUL, "os.environ['SPOILT'] = '1'; numpy.seterr(all='raise'); return a @ b", "passed"),
    "d_right": (MATMUL, "numpy.float64(1) / 0; return a @ b + ('SPOILT' in os.environ)", "passed"),
    "e_right": (GELU, "return F.gelu(a) + b", "passed"),
}


def test_each_solution_of_a_sweep_of_problems_has_its_own_process_and_its_own_verdict(tmp_path, sweep):
    problem_file(tmp_path, "".join(PROBLEM.format(name=name, reference=one[0]) for name, one in SOLUTIONS.items()))
    for name, (_, body, _) in SOLUTIONS.items():
        text = SOLUTION.format(name=name, arguments="a, b", body=body, log=str(tmp_path / "log"))
        write(tmp_path / "kernels", {f"{name}/{name}_implementation_v1.py": text})
    job = "suite=problems", "suite.path=problems.py", "backend=directory", "backend.path=kernels", "measure=quick"
    result = sweep(*job, *ONE_CPU)

    assert result.returncode == 5, result.stderr
    found = sorted((row["op"].split(".")[1], row["status"], bool(row["speedup"])) for row in rows(tmp_path))
    assert found == sorted([(name, one[2], one[2] == "passed") for name, one in SOLUTIONS.items()] * 2)
    calls = {tuple(line.split()) for line in (tmp_path / "log").read_text().splitlines()}
    assert len(calls) == len({pid for _, pid in calls}) == len(SOLUTIONS)


def test_a_variant_that_changes_numpy_and_writes_beside_itself_changes_no_other(tmp_path, sweep):
    cache = "os.path.dirname(__file__) + '/cache'"
    bodies = {
        "v1": f"numpy.seterr(all='raise'); open({cache}, 'w').close(); return 0 - x",
        "v2": f"return 0 - x if os.path.exists({cache}) else x + 1",
        "v3": "numpy.float64(1) / 0; return 0 - x",
    }
    for variant, body in bodies.items():
        text = SOLUTION.format(name="neg", arguments="x", body=body, log=str(tmp_path / "log"))
        write(tmp_path / "kernels", {f"neg/neg_implementation_{variant}.py": text})
    job = "backend=directory", "backend.path=kernels", "backend.variant=all", *suite(tmp_path, vectors("neg", [8]))
    result = sweep(*job, *ONE_CPU, "measure=check", "--json")

    statuses = {row["run_id"]: row["status"] for row in rows(tmp_path)}
    assert [statuses[run["run_id"]] for run in json.loads(result.stdout)] == ["passed", "incorrect", "passed"]
    assert not list((tmp_path / "kernels").rglob("cache"))
