"""Which installed fonts draw a text. matplotlib falls back only among the families that it is given."""

import unicodedata
from contextlib import suppress
from functools import cache

import numpy as np
from matplotlib.font_manager import FontEntry, findSystemFonts, fontManager
from matplotlib.ft2font import FT2Font
from numpy.typing import NDArray

DEFAULT_FAMILY = "DejaVu Sans"  # It comes with matplotlib.
# What FreeType and matplotlib raise for a font file that is gone, damaged or made of bitmaps.
BAD_FONT_ERRORS = (OSError, RuntimeError)


def families_for(text: str) -> list[str] | None:
    """A few families that together have every character, in the order to try them, or else None."""
    if any(map(_needs_shaping, text)) and not _shapes_text():
        return None
    codes = np.array([ord(each) for each in text if each != "\n"], np.int64)
    missing = codes[~np.isin(codes, _characters(fontManager.findfont(DEFAULT_FAMILY)))]
    families = []
    while len(missing):
        installed = _characters_by_family()
        best = max(installed, key=lambda name: (np.isin(missing, installed[name]).sum(), "Sans" in name))
        found = np.isin(missing, installed[best])
        if not found.any():
            return None
        families.append(best)
        missing = missing[~found]
    # The default comes last, since letters that join must all be from one font.
    return [*families, DEFAULT_FAMILY]


def _needs_shaping(character: str) -> bool:
    """Whether it runs from right to left, combines as Indic vowels do, or joins in Mongolian."""
    return (
        unicodedata.bidirectional(character) in ("R", "AL")
        or unicodedata.category(character).startswith("M")
        or "\u1800" <= character <= "\u18af"
    )


@cache
def _shapes_text() -> bool:
    """Whether Arabic lam and alef become one glyph. Before 3.11, matplotlib draws each character alone."""
    font = FT2Font(fontManager.findfont(DEFAULT_FAMILY))
    font.set_text("\u0644\u0627")
    return font.get_num_glyphs() == 1


@cache
def _characters(path: str, face_index: int = 0) -> NDArray[np.int64]:
    font = FT2Font(path, face_index=face_index) if face_index else FT2Font(path)
    return np.array(list(font.get_charmap()))


@cache
def _characters_by_family() -> dict[str, NDArray[np.int64]]:
    # matplotlib's list of fonts dates from its first use on this machine.
    for path in sorted(set(findSystemFonts()) - {each.fname for each in fontManager.ttflist}):
        with suppress(*BAD_FONT_ERRORS):
            fontManager.addfont(path)
    characters = {}
    for font in sorted(fontManager.ttflist, key=_distance_from_regular):
        # The Last Resort fonts have a box for every character.
        if font.name not in characters and "lastresort" not in font.name.lower().replace(" ", ""):
            with suppress(*BAD_FONT_ERRORS):
                # Before 3.11, matplotlib lists only the first font of a collection, without an index.
                characters[font.name] = _characters(font.fname, getattr(font, "index", 0))
    return characters


def _distance_from_regular(font: FontEntry) -> tuple[bool, bool, float, str]:
    weight = fontManager.score_weight("normal", font.weight)
    return font.style != "normal", font.stretch != "normal", weight, font.name
