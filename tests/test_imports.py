"""`lint-imports` finds circles among siblings. This also finds those that pass through a package's `__init__.py`."""

from graphlib import TopologicalSorter

import grimp


def test_no_imports_form_a_circle():
    graph = grimp.build_graph("orchestrator", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    TopologicalSorter(imports).prepare()  # It raises a CycleError that lists the modules.
