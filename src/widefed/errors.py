"""The errors that users see. Each message stands alone and names its cause."""

import difflib
import importlib
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

# The packages of pyproject.toml's extras. Naming them to pip works wherever widefed was installed from.
EXTRAS = {
    "hdf5": "h5py",
    "mlflow": "alembic mlflow-skinny sqlalchemy",
    "pld": "dp-accounting",
    "pretrained": "peft timm transformers",
    "tensorboard": "tensorboard",
    "wandb": "wandb",
    "wide": "pot torchdiffeq",
}
MAX_NAMES_LISTED = 20
FROM_CALLBACK = "A callback raised this error."


class InputError(ValueError):
    """A setting, file or object cannot be used. Raised before training starts."""


class RunError(RuntimeError):
    """A run failed after it had started."""


class Diverged(RunError):
    """The weights or the loss became NaN or infinite, or the loss exploded.

    `result` holds the last finite model and the rounds before it.
    """

    result: Any = None


class RankLost(RunError):
    """The ranks of a job can no longer reach each other."""


class RunWarning(UserWarning):
    """The run continues, but not quite as asked."""


@contextmanager
def in_callback() -> Iterator[None]:
    """Mark an OSError as the callback's own, so that it is not taken for a failure to write the run."""
    try:
        yield
    except OSError as error:
        error.add_note(FROM_CALLBACK)
        raise


def unknown(
    kind: str, given: str, known: Iterable[str], descriptions: Mapping[str, str] | None = None
) -> InputError:
    """The error for a name that is not among `known`. It lists them all only if they are few.

    A name whose description has the given words comes first, so that learning_rate leads to lr.
    """
    names, words = list(known), " ".join(re.findall(r"[^\W_]+", given.lower()))
    described = [
        name for name, text in (descriptions or {}).items() if re.search(rf"\b{words}\b", text.lower())
    ]
    described.sort(key=lambda name: (words not in name, len(name)))
    if close := difflib.get_close_matches(given.lower(), names, n=1, cutoff=0.8 if described else 0.6):
        return InputError(f"Unknown {kind} {given!r}. Did you mean {close[0]!r}?")
    if described or len(names) > MAX_NAMES_LISTED:
        nearest = described[:3] or difflib.get_close_matches(given.lower(), names, n=3, cutoff=0)
        return InputError(f"Unknown {kind} {given!r}. The nearest names are: {', '.join(nearest)}.")
    return InputError(f"Unknown {kind} {given!r}. Choose from: {', '.join(names) or '(there are none)'}.")


def import_optional(module: str, purpose: str, extra: str) -> Any:
    """A library that only some jobs need, and that comes with one of the `EXTRAS`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{purpose} needs {error.name}, which is not installed. It comes with widefed's extra {extra!r}. "
            f"To add it, run: pip install {EXTRAS[extra]}"
        ) from None


def one_line(error: BaseException) -> str:
    """Another library's error, short enough to quote in a message."""
    lines = [line.strip() for line in str(error).strip().splitlines()]
    text = " ".join(lines[:2] if lines and lines[0].endswith(":") else lines[:1])
    return f"{type(error).__name__}: {text[:300].rstrip('.')}" if text else type(error).__name__


def printable(text: str) -> str:
    """With control characters spelled out, so that a name from the data cannot drive the terminal."""
    return "".join(each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in text)
