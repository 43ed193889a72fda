"""What all tests share: threads, the order of the files, and common fixtures.

PyTorch is imported only inside functions, so that the process that directs a parallel run never loads it.
"""

import gc
import math
import os
from pathlib import Path

import pytest
from hypothesis import settings

TESTS = Path(__file__).parent
# Each worker takes about 1 GB, and beyond this many the longest file decides the time.
MAX_WORKERS = 8
# These start first, so that no long file is left to run alone at the end. The Flower network mostly waits.
SLOWEST_FIRST = [
    "deployment/test_flower.py",
    "federated/test_ranks.py",
    "test_manual.py",
    "research",
    "convergence",
    "engine",
    "studies",
    "federated",
    "compiler",
    "deployment",
    "io",
]
# A worker has one thread. The tests of these folders get more, because the kernels share work among threads.
MULTITHREADED = ["compiler", "engine"]

settings.register_profile("widefed", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("widefed")


def pytest_configure():
    for name in (*SLOWEST_FIRST, *MULTITHREADED):
        if not (TESTS / name).exists():
            raise pytest.UsageError(f"tests/conftest.py names tests/{name}, which does not exist.")
    # By default OpenMP's idle threads spin, which takes the cores from the other processes.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # Some libraries that the tests use would report to their makers.
    os.environ |= {"FLWR_TELEMETRY_ENABLED": "0", "HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "offline"}
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, [os.getenv("PYTHONPATH"), str(TESTS / "startup")])
    )


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One for each core, and one more to use the time in which others wait for their subprocesses."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores + 1, MAX_WORKERS)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    os.environ["OMP_NUM_THREADS"] = "1"


@pytest.hookimpl(wrapper=True)
def pytest_collection(session):
    """Imports create many objects that are never freed, which the garbage collector need not scan."""
    if session.config.pluginmanager.has_plugin("dsession"):  # This process only directs the workers.
        return (yield)
    gc.disable()
    import torch

    if not torch.cuda.is_available():  # Triton then runs its kernels in NumPy, so they are tested everywhere.
        os.environ["TRITON_INTERPRET"] = "1"
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(10_000)
        gc.enable()


def pytest_collection_modifyitems(config, items):
    def position(item):
        places = (place for place, name in enumerate(SLOWEST_FIRST) if item.path.is_relative_to(TESTS / name))
        return next(places, len(SLOWEST_FIRST))

    if hasattr(config, "workerinput"):
        items.sort(key=position)


def _on_several_threads():
    import torch
    from helpers import thread_count

    with thread_count(max(2, torch.get_num_threads())):
        yield


@pytest.fixture
def several_threads():
    yield from _on_several_threads()


@pytest.fixture(scope="module", autouse=True)
def _threads_by_folder(request):
    if any(request.path.is_relative_to(TESTS / name) for name in MULTITHREADED):
        yield from _on_several_threads()
    else:
        yield


@pytest.fixture(scope="session", autouse=True)
def _without_waiting_for_the_disk():
    """A run syncs a dozen files, which matters only if the power fails. A closed file is still an error."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", os.fstat)
        yield


@pytest.fixture
def engines(monkeypatch):
    """The engines that the test's runs have used, in order."""
    from widefed.engine.choice import Engine

    made, create = [], Engine.__init__
    monkeypatch.setattr(Engine, "__init__", lambda *call, **kw: made.append(call[0]) or create(*call, **kw))
    return made


@pytest.fixture
def compiler():
    """The processor for which steps are compiled."""
    from widefed.compiler.cpu.targets import native_target

    return native_target() or pytest.skip("widefed has no kernels for this processor")


@pytest.fixture
def on_pytorchs_kernels(monkeypatch):
    """As on a machine for which widefed has no kernels."""
    monkeypatch.setattr("widefed.engine.choice.should_have_kernels", lambda device: False)


@pytest.fixture
def stacking(monkeypatch, on_pytorchs_kernels):
    """Runs take the stacked path, as on a GPU, even if their models are heavy enough for threads."""
    monkeypatch.setattr("widefed.engine.builder.HEAVY_STEP_BYTES", math.inf)


@pytest.fixture(params=["reference", "compiled", "stacked"])
def executor(request):
    """The setting, for each way of training."""
    if request.param == "reference":
        return "reference"
    request.getfixturevalue("compiler" if request.param == "compiled" else "stacking")
    return "auto"


@pytest.fixture(params=["compiled", "stacked"])
def level(request, engines):
    """Both forms of the batched executor. A run that gets another than it should fails the test."""
    request.getfixturevalue("compiler" if request.param == "compiled" else "stacking")
    yield request.param
    expected = "widefed-kernels" if request.param == "compiled" else "pytorch-kernels"
    assert {each.ladder.level.value for each in engines} <= {expected, "reference"}


@pytest.fixture
def compiled_evaluation(monkeypatch, compiler):
    """Even a few rows are evaluated by a compiled forward pass. The list gets an entry for each use."""
    from widefed.engine.compiled.outputs import CompiledOutputs

    calls, outputs = [], CompiledOutputs.__call__
    monkeypatch.setattr(CompiledOutputs, "__call__", lambda *call: calls.append(1) or outputs(*call))
    monkeypatch.setattr("widefed.engine.evaluation.BYTES_TO_REPAY_COMPILING", 0)
    monkeypatch.setattr("widefed.engine.evaluation.MAX_COMPILED_ROWS", 8)
    return calls


@pytest.fixture
def mnist_folder():
    folder = Path(os.environ.get("WIDEFED_DATA", "nowhere")) / "mnist"
    if len(list(folder.glob("*-ubyte*"))) < 4:
        pytest.skip("WIDEFED_DATA does not hold mnist/")
    return folder


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    """The federation that the made-up table gives, read from a plain CSV file."""
    from tables import CLEAN, COLUMNS, federation_of

    path = tmp_path_factory.mktemp("clean") / "clean.csv"
    path.write_text(CLEAN, encoding="utf-8")
    return federation_of(path, **COLUMNS)


@pytest.fixture
def without_reports(monkeypatch):
    """Drawing takes longer than a tiny run, so tests of other things leave it out."""
    from helpers import replace_page_writer

    replace_page_writer(monkeypatch, lambda *_, **__: None)
