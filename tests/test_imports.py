"""Rules on imports that `lint-imports` does not cover."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter

import grimp
import pytest

from harness.helpers import ROOT

FORBIDDEN = {
    "tests": {"benchmarks"},
    "benchmarks": {"tests"},
    "harness": {"benchmarks", "tests"},
    "orchestrator": {"benchmarks", "harness", "tests"},
}


def imported_packages(path):
    modules = []
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            modules.append(node.module)
    return {module.partition(".")[0] for module in modules}


@pytest.mark.parametrize("folder", FORBIDDEN)
def test_imports_between_the_top_folders_point_one_way(folder):
    paths = sorted((ROOT / folder).rglob("*.py"))
    assert paths
    assert [str(path.relative_to(ROOT)) for path in paths if imported_packages(path) & FORBIDDEN[folder]] == []


def test_no_imports_form_a_circle_through_a_packages_init():
    graph = grimp.build_graph("orchestrator", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert set(TopologicalSorter(imports).static_order()) == graph.modules  # A CycleError would list the modules.


def test_a_ray_actor_imports_no_torch():
    program = "import sys, orchestrator.actors.worker; sys.exit('torch' in sys.modules)"
    assert (
        subprocess.run([sys.executable, "-I", "-c", f"import sys; sys.path[:] = {sys.path!r}; {program}"]).returncode
        == 0
    )
