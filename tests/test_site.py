"""The site's own extensions, in docs/site/. `make docs` checks the whole site."""

import importlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture
def extension(monkeypatch):
    pytest.importorskip("myst_nb")
    monkeypatch.syspath_prepend(ROOT / "docs/site")
    return importlib.import_module


def test_the_navigation_has_every_page_once(extension):
    trees = extension("site_pages").navigation((ROOT / "README.md").read_text(encoding="utf-8"))
    counts = {page.name: trees.count(f"</docs/{page.stem}>") for page in ROOT.glob("docs/*.md")}
    assert {name: count for name, count in counts.items() if count != 1} == {}


@pytest.mark.parametrize(
    ("written", "on_site"),
    [
        ("[a](../README.md#limits)", "[a](../index.md#limits)"),
        ("[a](../examples/gallery/4_privacy.py)", "[a](../gallery/4_privacy.rst)"),
        ("[a](../src/widefed/wide/__init__.py)", "[a](../reference/wide.rst)"),
        ("[a](data.md#inputs) [b](https://flower.ai/docs/) [c](#here)", None),
        ("```py\nhooks[0](../README.md)\n```\n", None),
        ("`hooks[0](../README.md)`", None),
    ],
)
def test_a_link_leads_to_the_page_that_is_made_from_its_file(extension, tmp_path, written, on_site):
    assert extension("site_pages").with_site_links(written, "docs/a.md", tmp_path) == (on_site or written)


def test_a_linked_example_is_copied_for_download(extension, tmp_path):
    extension("site_pages").with_site_links("[`net.py`](../examples/net.py)", "docs/a.md", tmp_path)
    assert (tmp_path / "examples/net.py").read_bytes() == (ROOT / "examples/net.py").read_bytes()


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("Σp_kQ_k", "Σp<subscript>k</subscript>Q<subscript>k</subscript>"),
        ("Σ_{j<τ} W_ij", "Σ<subscript>j<τ</subscript> W<subscript>ij</subscript>"),
        ("e^(p/τ) + 2^bits", "e<superscript>p/τ</superscript> + 2<superscript>bits</superscript>"),
        ("server_lr, x_train and max_k", "server_lr, x_train and max_k"),
    ],
)
def test_equations_get_their_scripts_and_names_keep_their_underscores(extension, written, shown):
    assert "".join(map(str, extension("site_typesetting").typeset(written))) == shown
