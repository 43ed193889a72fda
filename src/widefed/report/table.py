"""A table of text, as Markdown and as LaTeX. Any markup in its cells is escaped."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from rich.cells import cell_len

from widefed.errors import printable
from widefed.report.digits import SIGN_AND_DIGITS, SUPERSCRIPTS

LATEX_SPELLING = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "[": "{[}",
    "*": "{*}",
    "<": "$<$",
    ">": "$>$",
    "|": "$|$",
    "±": r"$\pm$",
    "–": "--",
    "−": "$-$",
    "×": r"$\times$",
    "∞": r"$\infty$",
    "ε": r"$\varepsilon$",
}
LATEX_ESCAPES = str.maketrans(LATEX_SPELLING)


def cell_text(cell: Any) -> str:
    """The cell on one line, without control characters."""
    return printable(" ".join(str(cell).split()))


def _latex_text(cell: Any) -> str:
    text = cell_text(cell).translate(LATEX_ESCAPES)
    plain = str.maketrans(SUPERSCRIPTS, SIGN_AND_DIGITS)
    return re.sub(f"[{SUPERSCRIPTS}]+", lambda power: f"$^{{{power[0].translate(plain)}}}$", text)


@dataclass(frozen=True)
class Table:
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    numeric_from: int = 1  # Columns from this one on are aligned right.
    bold_rows: Collection[int] = ()
    has_sentences: bool = False  # On a narrow page, such a table shows each row's cells one below another.
    is_list: bool = False  # A page sets such pairs of a name and a value in columns, without the header.

    def longest_cells(self) -> list[int]:
        """Each column's greatest length, in Latin letters."""
        columns = range(len(self.header))
        return [max((cell_len(cell_text(row[each])) for row in self.rows), default=0) for each in columns]

    def markdown(self) -> str:
        def line(cells: Sequence[Any], bold: bool = False) -> str:
            texts = (re.sub(r"([\\`*_\[\]<>|])", r"\\\1", cell_text(cell)) for cell in cells)
            return "| " + " | ".join(f"**{text}**" if bold else text for text in texts) + " |"

        rule = ["---:" if column >= self.numeric_from else "---" for column in range(len(self.header))]
        body = [line(row, position in self.bold_rows) for position, row in enumerate(self.rows)]
        return "\n".join([line(self.header), line(rule), *body, "", self.caption, ""])

    def latex(self) -> str:
        """The result needs the booktabs package."""

        def line(cells: Sequence[Any], bold: bool = False) -> str:
            texts = map(_latex_text, cells)
            return " & ".join(rf"\textbf{{{text}}}" if bold else text for text in texts) + r" \\"

        caption = _latex_text(self.caption)
        alignment = ("l" * self.numeric_from).ljust(len(self.header), "r")
        opening = [r"\begin{table}", r"\centering", rf"\caption{{{caption}}}"]
        header = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", line(self.header), r"\midrule"]
        body = [line(row, position in self.bold_rows) for position, row in enumerate(self.rows)]
        return "\n".join([*opening, *header, *body, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])
