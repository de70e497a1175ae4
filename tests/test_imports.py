"""The tests and the benchmarks share code only through harness/, and the product uses none of the three."""

import ast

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
