"""What a job imports, which is most of the time that a short one takes."""

import gc
import subprocess
import sys

import pytest
import torch

import widefed
from widefed.compiler.torch_internals import Intercept, aten
from widefed.imports import importing

SLOW = {"torch._dynamo", "sympy", "sklearn", "scipy", "h5py", "openpyxl", "triton", "dp_accounting"}
STUDIES = {"widefed.studies.advise", "widefed.studies.compare", "widefed.deployment", "widefed.wide"}
TWO_RUNS = """
import gc, pathlib, sys
import torch, widefed

settings = gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()
widefed.run(rounds=1, device="cpu")
tokens = torch.arange(24).view(6, 4)
widefed.run(model="lstm:hidden=4", data=[(tokens, tokens[:, 0] % 3)], rounds=1, device="cpu")
assert (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()) == settings
pathlib.Path("python").write_text(" ".join(sys.modules))

from widefed.cli.app import execute

assert execute(["run", "--rounds=1", "--device=cpu"]) == 0
pathlib.Path("command").write_text(" ".join(sys.modules))
"""


def test_a_plain_run_leaves_the_slow_modules_unimported(tmp_path):
    subprocess.run([sys.executable, "-c", TWO_RUNS], cwd=tmp_path, check=True)
    python, command = (set((tmp_path / name).read_text().split()) for name in ("python", "command"))
    assert "matplotlib" in command - python  # Only a report needs it.
    assert command & (SLOW | STUDIES) == set()


def test_every_public_name_can_be_imported():
    for name in set(widefed.__all__) - {"__version__"}:
        assert getattr(widefed, name).__name__.rpartition(".")[2] == name


@pytest.mark.parametrize("enabled", [False, True])
def test_a_failed_import_leaves_the_collector_as_it_was(enabled):
    def fail():
        with importing():
            assert not gc.isenabled()
            raise ImportError

    (gc.enable if enabled else gc.disable)()
    try:
        with pytest.raises(ImportError):
            fail()
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


def test_overlapping_imports_leave_the_collector_on(monkeypatch):
    first = importing()
    first.__enter__()

    def still_paused():
        first.__exit__(None, None, None)  # As another thread could, just after the answer.
        return False

    with monkeypatch.context() as patch:
        patch.setattr(gc, "isenabled", still_paused)
        with importing():
            pass
    is_enabled = gc.isenabled()
    gc.enable()
    assert is_enabled


def test_what_the_caller_froze_stays_frozen(monkeypatch):
    gc.freeze()
    with importing():
        monkeypatch.setitem(sys.modules, "newly_imported", sys)
    assert gc.get_freeze_count() > 0


def test_torch_compile_leaves_an_intercepting_handler_alone():
    graphs, seen = [], []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    def doubled(op, args, kwargs):
        seen.append(op)
        return 2 * op(*args, **kwargs)

    ones = torch.ones(3)
    with Intercept(doubled):
        result = torch.compile(lambda x: x + x, backend=backend)(ones)
    assert (result.tolist(), seen, graphs) == ([4, 4, 4], [aten.add.Tensor], [])
