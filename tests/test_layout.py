"""The shape of the package and of its tests. import-linter checks the layers."""

import graphlib
from pathlib import Path

import grimp
import pytest

TESTS = Path(__file__).parent


def test_no_modules_import_each_other_in_a_cycle():
    """Imports inside functions count, and so do those for type checking."""
    graph = grimp.build_graph("widefed", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        pytest.fail(f"An import cycle: {' -> '.join(reversed(error.args[1]))}", pytrace=False)


def test_make_quick_takes_tests_from_every_folder():
    """quick.txt lists what `make quick` runs: a file or a test function on each line."""
    lines = (TESTS / "quick.txt").read_text(encoding="utf-8").splitlines()
    for path, _, name in (line.partition("::") for line in lines):
        source = (TESTS.parent / path).read_text(encoding="utf-8")
        assert not name or f"def {name.partition('[')[0]}(" in source, f"{path} has no {name}."
    folders = {path.relative_to(TESTS).parts[0] for path in TESTS.glob("*/**/test_*.py")}
    assert folders - {Path(line).parts[1] for line in lines} == set()
