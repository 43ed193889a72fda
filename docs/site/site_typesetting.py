"""Equations, without MathJax and so without the network.

The manual and the docstrings write them in Unicode, which is legible in `help`, in an editor and on GitHub.
Here their w_k and e^(p/τ) become subscripts and superscripts. The notebooks' LaTeX becomes MathML.
"""

import re

from docutils import nodes
from docutils.utils.math.latex2mathml import tex2mathml
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.writers.html5 import HTML5Translator

# An underscore after two letters of a word, or before a word, is part of a name such as local_steps.
SCRIPT = re.compile(
    r"(?<=\S)(?<![a-z]{2})_(?:\{(?P<sub_group>[^{}]+)\}|(?P<sub>start|end|best|[ijk]{2}|[a-zS])(?![a-z]))"
    r"|(?<=\S)\^(?:\((?P<sup_group>[^()]+)\)|(?P<sup>⌊[^⌋]+⌋|−?(?:[a-z]+|\d+(?:\.\d+)?|[α-ωA-Z½⅓⅔])))"
)
VERBATIM = (nodes.literal, nodes.math, nodes.FixedTextElement, nodes.reference, addnodes.not_smartquotable)


def typeset(text: str) -> list[nodes.Node]:
    pieces: list[nodes.Node] = []
    end = 0
    for match in SCRIPT.finditer(text):
        kind = str(match.lastgroup)
        script = nodes.subscript if kind.startswith("sub") else nodes.superscript
        pieces += [nodes.Text(text[end : match.start()]), script("", match[kind])]
        end = match.end()
    return [*pieces, nodes.Text(text[end:])]


def is_prose(text: nodes.Text) -> bool:
    node, in_paragraph = text.parent, False
    while node is not None and not isinstance(node, VERBATIM):
        in_paragraph |= isinstance(node, nodes.paragraph)
        node = node.parent
    return in_paragraph and node is None


def typeset_page(_app: Sphinx, page: nodes.document, _name: str) -> None:
    for text in list(page.findall(nodes.Text)):
        if SCRIPT.search(text) and is_prose(text):
            text.parent.replace(text, typeset(text.astext()))


def write_mathml(translator: HTML5Translator, node: nodes.Element) -> None:
    translator.body.append(tex2mathml(node.astext(), as_block=isinstance(node, nodes.math_block)))
    raise nodes.SkipNode


def setup(app: Sphinx) -> None:
    app.add_html_math_renderer("mathml", (write_mathml, None), (write_mathml, None))
    app.connect("doctree-resolved", typeset_page)
