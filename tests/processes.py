"""Starting other processes from a test."""

import atexit
import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

ENVIRONMENT = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
# Only a process that hangs takes this long.
TIMEOUT_SECONDS = 900
# What a run imports. It takes several seconds, so one server imports it and forks the processes.
SLOW_IMPORTS = ["widefed.api.resuming", "widefed.cli.app", "widefed.cli.study_summary", "torch._dynamo"]


def torchrun():
    """The command, with its server on a free port."""
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", *rendezvous]


class Forked:
    """A real process that calls `function(*arguments)`, and that starts at once."""

    def __init__(self, function, arguments, folder, environment, log):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(SLOW_IMPORTS)
        self._log = log
        self._process = context.Process(target=_call, args=(function, arguments, folder, environment, log))
        self._process.start()

    @property
    def output(self):
        """What it has printed so far, on both streams."""
        return self._log.read_text(encoding="utf-8")

    def is_alive(self):
        return self._process.is_alive()

    def send_signal(self, number):
        if self.is_alive():
            os.kill(self._process.pid, number)

    def wait(self):
        """Its exit status."""
        self._process.join(TIMEOUT_SECONDS)
        assert not self.is_alive(), self.output
        return self._process.exitcode


@contextmanager
def forked(function, *arguments, folder, environment=ENVIRONMENT):
    """Start a `Forked` in `folder`, and kill it if it outlives the block."""
    with tempfile.NamedTemporaryFile() as log:
        process = Forked(function, arguments, folder, environment, Path(log.name))
        try:
            yield process
        finally:
            process.send_signal(signal.SIGKILL)
            process.wait()


def _call(function, arguments, folder, environment, log):
    import torch

    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.setsid()  # As a launcher's tasks do, it leaves the terminal of the tests.
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    # A shell that runs the tests in the background makes them ignore SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        function(*arguments)
    finally:
        atexit._run_exitfuncs()  # multiprocessing would skip them.


def widefed_command(*arguments):
    """Do what `python -m widefed` does, but leave the report empty."""
    from widefed.report import page

    page.write_page.__code__ = (lambda path, *_, **__: path.touch()).__code__
    sys.argv[1:] = map(str, arguments)
    runpy.run_module("widefed", run_name="__main__")
