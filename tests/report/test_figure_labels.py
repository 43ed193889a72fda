"""Names in any script are drawn with a font that has them, or else as numbers that the page explains."""

import base64
import re

import matplotlib
import numpy as np
import pandas as pd
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager, get_data_path

import widefed

SITES = ["北京医院", "さくら病院", "서울병원", "अस्पताल", "مستشفى", "Zürich"]
CLASSES = ["阳性", "阴性"]
# matplotlib's own font has Arabic letters, but earlier versions would draw them apart and in reverse.
SHAPES_TEXT = matplotlib.__version_info__ >= (3, 11)
WITHOUT_FONT = SITES[:4] if SHAPES_TEXT else SITES[:5]


def write_font(path, characters):
    """Each is a triangle. The font has no regular weight, at which matplotlib would log a warning."""
    glyphs = {ord(each): f"uni{ord(each):04X}" for each in set(characters)}
    names, pen = [".notdef", *glyphs.values()], TTGlyphPen(None)
    pen.moveTo((100, 0))
    pen.lineTo((500, 800))
    pen.lineTo((900, 0))
    pen.closePath()
    builder = FontBuilder(1000)
    builder.setupGlyphOrder(names)
    builder.setupCharacterMap(glyphs)
    builder.setupGlyf(dict.fromkeys(names, pen.glyph()))
    builder.setupHorizontalMetrics(dict.fromkeys(names, (1000, 100)))
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": "Triangles", "styleName": "Medium", "psName": "Triangles"})
    builder.setupOS2(usWeightClass=500)
    builder.setupPost()
    builder.save(path)
    return str(path)


@pytest.fixture
def installed(monkeypatch):
    """The machine's font files, which are none until a test adds one. matplotlib has not yet listed them."""
    from widefed.report import fonts

    paths, manager = [], font_manager.fontManager
    monkeypatch.setattr(
        manager, "ttflist", [f for f in manager.ttflist if f.fname.startswith(get_data_path())]
    )
    monkeypatch.setattr(fonts, "findSystemFonts", lambda: paths)
    fonts._characters_by_family.cache_clear()
    yield paths
    fonts._characters_by_family.cache_clear()


def job():
    rng = np.random.default_rng(0)
    sites = np.repeat(SITES, [20, 25, 30, 35, 40, 45])
    x = rng.normal(size=len(sites))
    table = pd.DataFrame({"site": sites, "x": x, "result": np.where(x > 0, *CLASSES)})
    return {"data": table, "target": "result", "client_column": "site", "rounds": 2, "progress": False}


def drawn(folder):
    """The page, the fonts of all its figures' glyphs, and its explanation of numbers."""
    page = (folder / "report.html").read_text(encoding="utf-8")
    pictures = "".join(base64.b64decode(each).decode() for each in re.findall(r'base64,([^"]+)"', page))
    fonts = set(re.findall(r'<path id="([A-Za-z]+)', pictures)) - {"m"}
    return pictures, fonts, set(re.findall(r"<td>(\[\d+\])</td><td>([^<]*)</td>", page))


@pytest.mark.parametrize("command", ["run", "compare"])
def test_no_name_is_drawn_as_boxes_with_whatever_fonts_this_machine_has(command, tmp_path):
    getattr(widefed, command)(**job(), **({"seeds": 1} if command == "compare" else {}), out=tmp_path)
    pictures, fonts, numbers = drawn(tmp_path)
    assert not any("LastResort" in font for font in fonts)
    labels = {name: name for name in SITES} | {name: number for number, name in numbers}
    assert all(f"<!-- {labels[name]} -->" in pictures for name in SITES)


def test_without_a_font_each_name_has_one_number_that_the_page_explains(installed, tmp_path):
    widefed.run(**job(), out=tmp_path)
    pictures, _, numbers = drawn(tmp_path)
    assert sorted(name for _, name in numbers) == sorted([*WITHOUT_FONT, *CLASSES])
    assert sorted(number for number, _ in numbers) == [f"[{k}]" for k in range(1, len(numbers) + 1)]
    assert all(f"<!-- {number} -->" in pictures and name not in pictures for number, name in numbers)


def test_a_displayed_result_and_its_figure_explain_their_numbers(installed):
    comparison = widefed.compare(**job(), seeds=1, tune=False, model="linear")
    with pytest.warns(widefed.RunWarning, match="numbers them") as caught:
        ticks = [label.get_text() for label in comparison.plot().axes[0].get_yticklabels()]
    shown = comparison._repr_html_()
    number = ticks[[each.client for each in comparison.record.clients].index(SITES[0])]
    assert f"{number} is {SITES[0]!r}" in str(caught[0].message)
    assert f"{number} {SITES[0]}<" in shown


def test_an_installed_font_draws_what_it_covers_and_nothing_is_logged(installed, tmp_path, caplog):
    installed.append(write_font(tmp_path / "font.ttf", "北京医院阳阴性さくら"))
    (tmp_path / "broken.ttf").write_bytes(b"no font")
    installed.append(str(tmp_path / "broken.ttf"))
    widefed.run(**job(), out=tmp_path / "run")
    pictures, fonts, numbers = drawn(tmp_path / "run")
    assert {name for _, name in numbers} == set(WITHOUT_FONT[1:])
    assert all(f"<!-- {name} -->" in pictures for name in (SITES[0], *CLASSES))
    assert "Triangles" in fonts
    assert not caplog.records


@pytest.mark.parametrize("name", ["अस्पताल", "בית חולים", "مستشفى", "ที่นี่", "ᠮᠣᠩ"])
def test_a_font_is_not_enough_for_letters_that_join_or_change_places(name, installed, tmp_path):
    from widefed.report.fonts import families_for

    installed.append(write_font(tmp_path / "font.ttf", name))
    assert bool(families_for(name)) == SHAPES_TEXT


def test_a_sweeps_legend_is_explained_too(installed, tmp_path):
    settings = job()
    settings["data"] = settings["data"].assign(
        年龄=settings["data"]["x"] ** 2, 体重=settings["data"]["x"] ** 3
    )
    widefed.sweep(**settings, vary={"drop": ["年龄", "体重"]}, out=tmp_path)
    _, fonts, numbers = drawn(tmp_path)
    assert not any("LastResort" in font for font in fonts)
    assert {name for _, name in numbers} == {"drop=年龄", "drop=体重"}
