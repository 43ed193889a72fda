"""The opening of a report, with its main figure and table, as HTML for a notebook's cell."""

import io
from dataclasses import replace

from matplotlib.figure import Figure
from PIL import Image

from widefed.report.labels import numbering_names
from widefed.report.page import Report, data_url, template
from widefed.report.plotting import main_figure
from widefed.report.style import figure_style, png
from widefed.report.table import Table

MAX_ROWS = 10
CSS_PIXELS_PER_INCH = 82  # A figure's text is then as large as the table's.


def fragment(report: Report) -> str:
    with figure_style(), numbering_names() as names:
        drawn = main_figure(report)
        image = drawn and _image(drawn.figure)
        tabled = next((each for each in report.sections() if each.table and each.is_result), None)
    return template("fragment.html").render(
        report=report,
        drawn=drawn,
        image=image,
        width=drawn and round(CSS_PIXELS_PER_INCH * drawn.figure.get_figwidth()),
        numbered=names.take_used(),
        tabled=tabled,
        table=tabled and tabled.table and _shortened(tabled.table),
    )


def _image(figure: Figure) -> str:
    """A PNG, since some notebooks refuse SVG. With a palette it takes a third of the bytes."""
    file = io.BytesIO()
    with Image.open(io.BytesIO(png(figure))) as image:
        image.convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE).save(file, "PNG")
    return data_url("png", file.getvalue())


def _shortened(table: Table) -> Table:
    """Bold rows are kept before any other, because they are the finding."""
    by_importance = sorted(range(len(table.rows)), key=lambda row: row not in table.bold_rows)
    kept = sorted(by_importance[:MAX_ROWS])
    bold = [position for position, row in enumerate(kept) if row in table.bold_rows]
    return replace(table, rows=[table.rows[row] for row in kept], bold_rows=bold)
