"""A table of text, as Markdown and as LaTeX. Whatever its cells hold stays text."""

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


@dataclass(frozen=True)
class Table:
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    numeric_from: int = 1  # Columns from this one on are aligned right.
    bold_rows: Collection[int] = ()

    def markdown(self) -> str:
        def line(cells: Sequence[Any], mark: str = "") -> str:
            texts = (
                re.sub(r"([\\`*_\[\]<>|])", r"\\\1", printable(" ".join(str(cell).split()))) for cell in cells
            )
            return "| " + " | ".join(f"{mark}{text}{mark}" for text in texts) + " |"

        rule = ["---:" if column >= self.numeric_from else "---" for column in range(len(self.header))]
        body = [line(row, "**" * (position in self.bold_rows)) for position, row in enumerate(self.rows)]
        return "\n".join([line(self.header), line(rule), *body, "", self.caption, ""])

    def latex(self) -> str:
        """It needs the booktabs package."""

        def spell(cell: Any) -> str:
            return printable(" ".join(str(cell).split())).translate(str.maketrans(LATEX_SPELLING))

        def line(cells: Sequence[Any], bold: bool = False) -> str:
            return (
                " & ".join(rf"\textbf{{{spell(cell)}}}" if bold else spell(cell) for cell in cells) + r" \\"
            )

        alignment = ("l" * self.numeric_from).ljust(len(self.header), "r")
        body = [line(row, position in self.bold_rows) for position, row in enumerate(self.rows)]
        opening = [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{spell(self.caption)}}}",
            rf"\begin{{tabular}}{{{alignment}}}",
        ]
        closing = [r"\bottomrule", r"\end{tabular}", r"\end{table}", ""]
        return "\n".join([*opening, r"\toprule", line(self.header), r"\midrule", *body, *closing])
