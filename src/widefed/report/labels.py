"""Users' names as labels in figures. One that cannot be drawn, or be told from another, gets a number."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from rich.cells import cell_len, set_cell_size

from widefed.report.fonts import families_for


class NumberedNames:
    """A name keeps its number across all the figures of a page."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._used: set[str] = set()

    def label(self, name: str) -> str:
        self._used.add(name)
        return f"[{self._numbers.setdefault(name, len(self._numbers) + 1)}]"

    def take_used(self) -> dict[int, str]:
        """By number, the names that were labelled since the last call."""
        used, self._used = self._used, set()
        return {number: name for name, number in self._numbers.items() if name in used}


_current: ContextVar[NumberedNames] = ContextVar("numbered names")


@contextmanager
def numbering_names() -> Iterator[NumberedNames]:
    token = _current.set(names := NumberedNames())
    try:
        yield names
    finally:
        _current.reset(token)


def name_label(name: str, longest: int = 16) -> str:
    """Shorten a name to the width of `longest` Latin letters. Every name in a figure must go through this."""
    label = _shortened(name, longest)
    return label if families_for(label) else _current.get().label(name)


def name_labels(names: Sequence[str], longest: int = 16) -> list[str]:
    """Like `name_label`, but names that shortening would make the same are numbered."""
    uses = Counter(_shortened(name, longest) for name in set(names))
    return [
        name_label(name, longest) if uses[_shortened(name, longest)] == 1 else _current.get().label(name)
        for name in names
    ]


def _shortened(name: str, longest: int) -> str:
    """The middle is left out, because similar names mostly differ at one of their ends."""
    text = "".join(character if character.isprintable() else " " for character in name)
    if cell_len(text) <= longest:
        return text
    end = set_cell_size(text[::-1], longest // 3).rstrip()[::-1]
    return f"{set_cell_size(text, longest - 1 - cell_len(end)).rstrip()}…{end}"
