"""import-linter checks the order of the folders. This checks what it cannot: single modules."""

from graphlib import TopologicalSorter

import pytest

grimp = pytest.importorskip("grimp")


def test_no_module_imports_itself_by_way_of_others():
    graph = grimp.build_graph("result_backends", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(graph.modules) > 100
