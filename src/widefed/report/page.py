"""One self-contained HTML page, with its figures also saved as files."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from pathlib import Path

import jinja2
from matplotlib.figure import Figure

from widefed.io.folder import REPORT, make_private_folder, write_whole
from widefed.report.labels import numbering_names
from widefed.report.statements import Statement, typeset
from widefed.report.style import figure_style, render
from widefed.report.table import Table
from widefed.version import __version__

MAX_PANEL_INCHES = 7  # A broader figure gets a row of its own.


@dataclass(frozen=True)
class Section:
    heading: str
    text: str | Sequence[str]  # One paragraph or several.
    # By file name, a caption and the figure.
    figures: dict[str, tuple[str, Figure | None]] = field(default_factory=dict)
    table: Table | None = None
    wide: bool = False  # Whether the table gets a row of its own below the figures.
    # Like `figures`, for images that are already rendered. Their names end in .gif, .png or .svg, or
    # in .pdf for one that is saved but not shown.
    pictures: dict[str, tuple[str, bytes]] = field(default_factory=dict)
    # The theorems that the section uses. They are typeset above its text.
    statements: Sequence[Statement] = ()


def write_page(
    path: Path,
    title: str,
    subtitle: str | Sequence[str],
    sections: Iterator[Section],
    cautions: Sequence[str],
    headline: Mapping[str, str],
    owner_only: bool = False,
    finding: str = "",
) -> None:
    """`sections` is a generator, so that its figures are drawn in the shared style.

    `finding` is the sentence that the page opens with. With `owner_only`, no other user can read the page or
    its figures.
    """
    figure_folder = path.with_name("figures" if path.name == REPORT else f"{path.stem}-figures")
    if owner_only:
        make_private_folder(figure_folder)
    figure_folder.mkdir(exist_ok=True)
    images, broad = {}, set()
    with figure_style(), numbering_names() as names:
        built = [(section, names.take_used()) for section in sections]
        for section, _ in built:
            for name, (_, figure) in section.figures.items():
                if figure:
                    if figure.get_figwidth() > MAX_PANEL_INCHES:
                        broad.add(name)
                    formats = render(figure)
                    images[name] = _data_url("svg", formats["svg"])
                    for extension, content in formats.items():
                        write_whole(figure_folder / f"{name}.{extension}", content, owner_only)
            for name, (_, content) in section.pictures.items():
                write_whole(figure_folder / name, content, owner_only)
                if (extension := name.rpartition(".")[2]) != "pdf":
                    images[name] = _data_url(extension, content)
        statements = {each: typeset(each) for section, _ in built for each in section.statements}
    header = {"title": title, "subtitle": subtitle, "headline": headline, "cautions": cautions}
    page = _template().render(
        **header,
        finding=finding,
        sections=built,
        images=images,
        broad=broad,
        statements=statements,
        data_url=_data_url,
        version=__version__,
    )
    write_whole(path, page, owner_only)


@cache
def _template() -> jinja2.Template:
    text = files("widefed.report").joinpath("page.html").read_text(encoding="utf-8")
    return jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    ).from_string(text)


def _data_url(extension: str, content: bytes) -> str:
    return f"data:image/{extension.replace('svg', 'svg+xml')};base64,{base64.b64encode(content).decode()}"
