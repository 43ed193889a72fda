"""Paragraphs and tables in the terminal."""

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from widefed.errors import printable
from widefed.report.table import Table, cell_text

MAX_TABLE_WIDTH = 240  # Folding numbers to fit a narrow terminal would make them unreadable.


def print_paragraphs(*paragraphs: str, style: str = "") -> None:
    for paragraph in paragraphs:
        Console().print(Text(printable(paragraph), style=style), soft_wrap=True)


def print_table(source: Table, max_rows: int) -> None:
    table = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False)
    if len(source.rows) > max_rows:
        table.caption = f"and {len(source.rows) - max_rows:,} more"
    for position, heading in enumerate(source.header):
        text = Text(heading.replace(", ", ",\n"))
        table.add_column(
            text, justify="right" if position >= source.numeric_from else "left", overflow="fold"
        )
    for position, row in enumerate(source.rows[:max_rows]):
        style = "bold" if position in source.bold_rows else None
        table.add_row(*(Text(cell_text(cell)) for cell in row), style=style)
    Console(width=MAX_TABLE_WIDTH).print(table)
