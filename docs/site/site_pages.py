"""Copy the repository's pages into Sphinx's source folder, and give them their navigation.

The pages are written for GitHub, so they hold nothing of Sphinx's. The navigation is the README's section
"Manual": each of its headings is a group, and each link in a table's first column is a page. Sphinx warns of
a page that is in no group.
"""

import posixpath
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

import nbformat
from sphinx.application import Sphinx
from sphinx.config import Config

ROOT = Path(__file__).parents[2]
LINK = re.compile(r"\[(?P<title>[^\]]*)\]\((?!\w+:)(?P<target>[^)#\s]+)(?P<anchor>#[^)]*)?\)")
CODE_OR_LINK = re.compile(rf"(?ms:^```.*?^```)|`[^`\n]+`|{LINK.pattern}")
# On the site, a link to one of these files leads to the page that is made from it.
PAGE_OF_FILE = {
    r"README\.md": "index.md",
    r"examples/gallery/README\.rst": "gallery/index.rst",
    r"examples/gallery/(\w+)\.py": r"gallery/\1.rst",
    r"src/(widefed)/__init__\.py": r"reference/\1.rst",
    r"src/widefed/(algorithms|theory|wide)/__init__\.py": r"reference/\1.rst",
}
# In the navigation, each of these has below it the pages that it links to in that folder.
PARENTS = {"docs/api.md": "reference/", "docs/notebooks.md": "notebooks/"}


def on_site(path: str) -> str:
    for pattern, page in PAGE_OF_FILE.items():
        if match := re.fullmatch(pattern, path):
            return match.expand(page)
    return path


def target_of(link: re.Match[str], page: str) -> str:
    """The link's file on the site, as a path from the root."""
    return on_site(posixpath.normpath(posixpath.join(posixpath.dirname(page), link["target"])))


def toctree(links: Iterable[re.Match[str]], page: str, caption: str = "") -> str:
    titles = {target_of(link, page): link["title"] for link in links}
    entries = [f"{title.replace('`', '')} </{path.rpartition('.')[0]}>" for path, title in titles.items()]
    options = [":hidden:", *([f":caption: {caption}"] if caption else [])]
    return "\n".join(["", "```{toctree}", *options, "", *entries, "```", ""])


def navigation(readme: str) -> str:
    manual = readme.partition("\n## Manual\n")[2].partition("\n## ")[0]
    trees = []
    for group in manual.split("\n### ")[1:]:
        first_column = " ".join(re.findall(r"^\|([^|]*)\|", group, re.MULTILINE))
        trees.append(toctree(LINK.finditer(first_column), "README.md", caption=group.partition("\n")[0]))
    return "".join(trees)


def copy(path: str, source: Path) -> None:
    (source / path).parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(ROOT / path, source / path)


def with_site_links(text: str, page: str, source: Path) -> str:
    """A linked file that is not a page is copied, so that Sphinx shows it or offers it for download."""

    def relink(link: re.Match[str]) -> str:
        target = target_of(link, page)
        if (ROOT / target).is_file() and not target.endswith((".md", ".ipynb")):
            copy(target, source)
        relative = posixpath.relpath(target, posixpath.dirname(page) or ".")
        return f"[{link['title']}]({relative}{link['anchor'] or ''})"

    return CODE_OR_LINK.sub(lambda found: relink(found) if found["target"] else found[0], text)


def markdown_page(page: str, source: Path) -> str:
    text = (ROOT / page).read_text(encoding="utf-8")
    tree = navigation(text) if page == "README.md" else ""
    if page in PARENTS:
        children = [link for link in LINK.finditer(text) if target_of(link, page).startswith(PARENTS[page])]
        tree = toctree(children, page)
    return with_site_links(text, page, source) + tree


def notebook_page(page: str, source: Path) -> str:
    notebook = nbformat.read(ROOT / page, as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "markdown"]
    for cell in cells:
        cell.source = with_site_links(cell.source, page, source)
    # The download is the repository's file, which has no outputs.
    original = posixpath.relpath(ROOT / page, (source / page).parent)
    title, _, rest = cells[0].source.partition("\n")
    cells[0].source = f"{title}\n\n{{download}}`Download this notebook <{original}>`\n{rest}"
    return nbformat.writes(notebook)


def gather(app: Sphinx, _config: Config) -> None:
    source = Path(app.srcdir)
    for folder in ("docs", "examples", "notebooks", "reference"):  # The gallery is its own cache.
        shutil.rmtree(source / folder, ignore_errors=True)
    shutil.copytree(Path(app.confdir) / "reference", source / "reference")
    for pattern in ("README.md", "CHANGELOG.md", "docs/*.md", "notebooks/*.ipynb"):
        for path in ROOT.glob(pattern):
            page = path.relative_to(ROOT).as_posix()
            convert = notebook_page if path.suffix == ".ipynb" else markdown_page
            written = source / on_site(page)
            written.parent.mkdir(exist_ok=True)
            written.write_text(convert(page, source), encoding="utf-8")


def setup(app: Sphinx) -> None:
    app.connect("config-inited", gather)
