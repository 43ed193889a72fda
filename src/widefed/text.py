"""Phrases that many messages need."""

from collections.abc import Iterable


def count(number: int, noun: str, plural: str = "") -> str:
    """As in "1 run" and "1,024 runs"."""
    return f"1 {noun}" if number == 1 else f"{number:,} {plural or noun + 's'}"


def listed(names: Iterable[str], most: int = 8) -> str:
    everything = list(names)
    more = f" and {len(everything) - most:,} more" if len(everything) > most else ""
    return ", ".join(quoted(name) for name in everything[:most]) + more


def quoted(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:59] + "…")
