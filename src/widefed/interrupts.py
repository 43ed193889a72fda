"""Ctrl-C and SIGTERM as exceptions, so that a run can save its finished rounds. It imports no PyTorch."""

import _thread
import importlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from types import FrameType

# An interrupt that a finaliser dropped is raised again after this time, when the finaliser has returned.
SECONDS_BEFORE_RETRY = 0.05
RESULT_HINT = "widefed.interrupted_result() returns the result so far."


def _may_handle(number: signal.Signals) -> bool:
    """Only the main thread has signals, and a handler that was installed from C could not be put back."""
    return threading.current_thread() is threading.main_thread() and signal.getsignal(number) is not None


@contextmanager
def interruptible() -> Iterator[None]:
    """SIGTERM raises SystemExit unless the caller handles it, and no interrupt is lost in a finaliser.

    Python drops an exception that is raised in a finaliser, and PyTorch's tracing runs many.
    """
    if not _may_handle(signal.SIGTERM):
        yield
        return
    handler, hook = signal.getsignal(signal.SIGTERM), sys.unraisablehook
    dropped: list[BaseException] = []
    retries = ExitStack()

    def on_sigterm(number: int, frame: FrameType | None) -> None:
        if dropped:
            raise dropped.pop()
        if callable(handler):
            handler(number, frame)
        elif handler == signal.SIG_DFL:
            raise SystemExit(128 + number)

    def on_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
        if isinstance(unraisable.exc_value, KeyboardInterrupt | SystemExit):
            dropped.append(unraisable.exc_value)
            retry = threading.Timer(SECONDS_BEFORE_RETRY, _thread.interrupt_main, [signal.SIGTERM])
            retry.start()
            retries.callback(retry.join)
            retries.callback(retry.cancel)
        else:
            hook(unraisable)

    with ExitStack() as undo:
        undo.callback(signal.signal, signal.SIGTERM, handler)
        undo.push(retries)
        undo.callback(setattr, sys, "unraisablehook", hook)
        signal.signal(signal.SIGTERM, on_sigterm)
        sys.unraisablehook = on_unraisable
        try:
            yield
        except KeyboardInterrupt:
            _keep_exit_status()
            raise
    if dropped:
        raise dropped.pop()


def _keep_exit_status() -> None:
    """After an uncaught interrupt, Python exits with 1 and not 130 if an exit handler evaluates a string.

    PyTorch's does that by importing tabulate, once torch.optim has been used. So it is imported beforehand.
    """
    if "torch._dynamo" in sys.modules:
        with suppress(ImportError):
            importlib.import_module("tabulate")


@contextmanager
def _handled_by(handler: Callable[[int, FrameType | None], object] | signal.Handlers) -> Iterator[None]:
    with ExitStack() as undo:
        for number in filter(_may_handle, (signal.SIGINT, signal.SIGTERM)):
            undo.callback(signal.signal, number, signal.signal(number, handler))
        yield


def uninterruptible() -> AbstractContextManager[None]:
    """Ignore signals while a run stops, since a launcher may forward one that the ranks have already had."""
    return _handled_by(signal.SIG_IGN)


class PostponedSignals:
    def __init__(self) -> None:
        self.received: set[int] = set()
        self._undo = ExitStack()

    def postponing(self) -> ExitStack:
        """A context that records SIGINT and SIGTERM, and calls their usual handlers only at its end."""
        self._undo.callback(self._raise_received)
        self._undo.enter_context(_handled_by(lambda number, _: self.received.add(number)))
        return self._undo

    def deliver(self) -> None:
        """Call the usual handlers now. If they do not raise, later signals are postponed again."""
        self._undo.close()
        self.postponing()

    def _raise_received(self) -> None:
        with ExitStack() as handlers:  # Each one is called, even if another raises.
            while self.received:
                handlers.callback(signal.raise_signal, self.received.pop())
