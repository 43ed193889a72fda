"""Every public name has a docstring of its own, and the examples in the package's docstrings run."""

import doctest
import importlib
import inspect
import shutil
from pathlib import Path

import pytest
from helpers import replace_page_writer

import widefed

SOURCE = Path(widefed.__file__).parent
WITH_EXAMPLES = sorted(
    ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in SOURCE.rglob("*.py")
    if ">>> " in path.read_text(encoding="utf-8")
)


@pytest.mark.parametrize("module", ["widefed", "widefed.algorithms", "widefed.theory", "widefed.wide"])
def test_every_public_name_has_a_docstring(module):
    """A dataclass without one is given its signature, which does not count."""
    package = importlib.import_module(module)
    objects = {name: getattr(package, name) for name in package.__all__ if name != "__version__"}
    assert [name for name, each in objects.items() if not each.__doc__] == []
    classes = {name: each for name, each in objects.items() if inspect.isclass(each)}
    assert [name for name, each in classes.items() if each.__doc__.startswith(f"{name}(")] == []


@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_the_examples_give_what_they_show(module, tmp_path, monkeypatch):
    """Each starts without any names, as it does when a reader pastes it in a clone."""
    shutil.copytree(Path(__file__).parents[1] / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    replace_page_writer(monkeypatch, lambda path, *_, **__: path.touch())
    failed, attempted = doctest.testmod(importlib.import_module(module), globs={}, verbose=False)
    assert attempted
    assert not failed
