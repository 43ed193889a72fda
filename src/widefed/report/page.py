"""One self-contained HTML page, with its figures also saved as files."""

import base64
from collections.abc import Callable, Iterable, Mapping, Sequence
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

FIGURES = "figures"

# It returns None if there is nothing to show. It is called only if the figure is wanted.
Drawing = Callable[[], Figure | None]


@dataclass(frozen=True)
class Section:
    heading: str
    text: str | Sequence[str]  # One paragraph or several.
    # By file name, a caption and what draws the figure.
    figures: Mapping[str, tuple[str, Drawing]] = field(default_factory=dict)
    table: Table | None = None
    wide: bool = False  # Whether the table gets a row of its own below the figures.
    # Like `figures`, for image files. A .gif or an .svg is shown, and a .png or a .pdf is only saved.
    pictures: Mapping[str, tuple[str, Callable[[], bytes]]] = field(default_factory=dict)
    # The theorems that the section uses. They are typeset above its text.
    statements: Sequence[Statement] = ()
    is_result: bool = True  # Otherwise a notebook never takes the table for the main one.


@dataclass(frozen=True)
class Report:
    """What a page says. A notebook shows its opening, its first figure and its first table."""

    title: str
    finding: str  # The sentence that the page opens with.
    subtitle: str | Sequence[str]
    sections: Callable[[], Iterable[Section]]
    cautions: Sequence[str] = ()
    headline: Mapping[str, str] = field(default_factory=dict)


def write_page(path: Path, report: Report, owner_only: bool = False) -> None:
    """With `owner_only`, no other user can read the page or its figures."""
    figure_folder = path.with_name(FIGURES if path.name == REPORT else f"{path.stem}-figures")
    if owner_only:
        make_private_folder(figure_folder)
    figure_folder.mkdir(exist_ok=True)
    built, images = [], {}
    with figure_style(), numbering_names() as names:
        for section in report.sections():
            for name, (_, draw) in section.figures.items():
                if figure := draw():
                    formats = render(figure)
                    images[name] = data_url("svg", formats["svg"])
                    for extension, content in formats.items():
                        write_whole(figure_folder / f"{name}.{extension}", content, owner_only)
            for name, (_, read) in section.pictures.items():
                write_whole(figure_folder / name, content := read(), owner_only)
                if (extension := name.rpartition(".")[2]) in ("gif", "svg"):
                    images[name] = data_url(extension, content)
            built.append((section, names.take_used()))
        statements = {each: typeset(each) for section, _ in built for each in section.statements}
    page = template("page.html").render(
        title=report.title,
        finding=report.finding,
        subtitle=report.subtitle,
        cautions=report.cautions,
        headline=report.headline,
        sections=built,
        images=images,
        statements=statements,
        data_url=data_url,
        version=__version__,
    )
    write_whole(path, page, owner_only)


@cache
def template(name: str) -> jinja2.Template:
    text = files("widefed.report").joinpath(name).read_text(encoding="utf-8")
    return jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    ).from_string(text)


def data_url(extension: str, content: bytes) -> str:
    return f"data:image/{extension.replace('svg', 'svg+xml')};base64,{base64.b64encode(content).decode()}"
