"""What the import rules in pyproject.toml leave out: they order the folders, and not the modules within one."""

from graphlib import TopologicalSorter

import grimp


def test_no_modules_import_each_other_in_a_cycle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = grimp.build_graph("tuner", exclude_type_checking_imports=False, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert set(TopologicalSorter(imports).static_order()) == graph.modules  # a cycle raises, and names its modules


def test_no_test_module_is_imported():
    """What two of them share belongs in tests/support, or in a helper module."""
    graph = grimp.build_graph("tests", cache_dir=None)
    tests = [module for module in graph.modules if ".test_" in module]
    assert __name__ in tests
    assert {module: users for module in tests if (users := graph.find_modules_that_directly_import(module))} == {}
