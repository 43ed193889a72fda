"""Phrases that many messages need."""


def count(number: int, noun: str, plural: str = "") -> str:
    """As in "1 run" and "1,024 runs"."""
    return f"1 {noun}" if number == 1 else f"{number:,} {plural or noun + 's'}"
