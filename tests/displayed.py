"""Reading what a result displays: its HTML, and the curves of its figures."""

import base64
import io
from html.parser import HTMLParser

import numpy as np
from PIL import Image

SAFE_TAGS = {"div", "b", "img", "table", "tr", "th", "td", "details", "summary"}
MAX_BYTES = 100_000


class Fragment(HTMLParser):
    """A result's HTML, which must be small, run nothing, load nothing and style nothing but itself."""

    def __init__(self, result):
        super().__init__()
        self.text, self.rows, self.images, self._in_cell = "", [], [], False
        self.html = result._repr_html_()
        assert len(self.html.encode()) < MAX_BYTES
        self.feed(self.html)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        assert tag in SAFE_TAGS
        assert attributes.keys() <= {"class", "style", "alt", "width", "src"}
        self._in_cell = tag in ("th", "td")
        if self._in_cell:
            self.rows[-1].append("")
        elif tag == "tr":
            self.rows.append([])
        elif tag == "img":
            kind, content = attributes["src"].split(",")
            assert kind == "data:image/png;base64"
            self.images.append(Image.open(io.BytesIO(base64.b64decode(content))))

    def handle_endtag(self, tag):
        self._in_cell = False

    def handle_data(self, data):
        self.text += data
        if self._in_cell:
            self.rows[-1][-1] += data


def curves(figure):
    """By its name in the legend, each line's x and y."""
    names = [text.get_text() for text in figure.legends[0].get_texts()]
    return {name: line.get_data() for name, line in zip(names, figure.axes[0].lines, strict=False)}


def pixels(figure):
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=60)
    return np.asarray(Image.open(file))


def listed_figures(error):
    return str(error).partition("Choose from: ")[2].rstrip(".").split(", ")


def figure_names(folder):
    return sorted(path.stem for path in folder.glob("figures/*.svg"))
