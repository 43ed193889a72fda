"""A table of text, as Markdown and as LaTeX. Any markup in its cells is escaped."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from widefed.errors import printable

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
}
LATEX_ESCAPES = str.maketrans(LATEX_SPELLING)


def cell_text(cell: Any) -> str:
    """The cell on one line, without control characters."""
    return printable(" ".join(str(cell).split()))


@dataclass(frozen=True)
class Table:
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    numeric_from: int = 1  # Columns from this one on are aligned right.
    bold_rows: Collection[int] = ()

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
            texts = (cell_text(cell).translate(LATEX_ESCAPES) for cell in cells)
            return " & ".join(rf"\textbf{{{text}}}" if bold else text for text in texts) + r" \\"

        caption = cell_text(self.caption).translate(LATEX_ESCAPES)
        alignment = ("l" * self.numeric_from).ljust(len(self.header), "r")
        opening = [r"\begin{table}", r"\centering", rf"\caption{{{caption}}}"]
        header = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", line(self.header), r"\midrule"]
        body = [line(row, position in self.bold_rows) for position, row in enumerate(self.rows)]
        return "\n".join([*opening, *header, *body, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])
