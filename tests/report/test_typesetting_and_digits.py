"""What makes a page fit for a paper: deserved digits, typeset formulas, and figures as PDF."""

import math
import re

import numpy as np
import pytest

import widefed
from widefed.report.digits import share, significant, with_margin
from widefed.report.page import Report, Section, write_page
from widefed.report.statements import Statement
from widefed.report.style import new_axes
from widefed.report.table import Table


@pytest.mark.parametrize(
    ("value", "margin", "options", "text"),
    [
        (-0.51837, 0.0312, {}, "−0.52 ± 0.03"),
        (0.51837, 0.0123, {"signed": True}, "+0.518 ± 0.012"),
        (0.97412, 0.0034, {"percent": True}, "97.4 ± 0.3%"),
        (1468.2, 96, {}, "1,470 ± 100"),
        (-0.001, 0.5, {}, "0.0 ± 0.5"),
        (4.4321e-7, 5.2e-9, {}, "(4.43 ± 0.05)×10⁻⁷"),
        (0.861, 0.52, {"percent": True}, "86 ± 52%"),
        (0.43, 3.1, {"is_score": True}, "0.4 ± 3.1"),
        (0.4321, 0.031, {"is_score": True}, "0.43 ± 0.03"),
        (0.12345, math.nan, {}, "0.123"),
        (0.12345, None, {"percent": True}, "12.3%"),
        (math.nan, 0.1, {"percent": True}, "undefined"),
    ],
)
def test_a_value_ends_where_its_margin_does(value, margin, options, text):
    assert with_margin(value, margin, **options) == text


def test_rounding_moves_a_value_and_its_margin_by_a_small_part_of_the_margin():
    rng = np.random.default_rng(0)
    for value, margin in zip(rng.normal(0, 100, 500), 10 ** rng.uniform(-3, 3, 500), strict=True):
        shown = [
            float(each) for each in with_margin(value, margin).replace("−", "-").replace(",", "").split("±")
        ]
        assert shown == pytest.approx([value, margin], abs=margin / 5.8)


def test_a_number_without_a_margin_keeps_its_significant_digits():
    values = 384.2, 0.0996, 0.00044, 4.44e-7, 9.99e6, 0, math.inf
    assert [significant(each) for each in values] == [
        "380",
        "0.10",
        "0.00044",
        "4.4×10⁻⁷",
        "1.0×10⁷",
        "0",
        "∞",
    ]


def test_a_share_near_one_keeps_two_digits_of_what_it_lacks():
    values = 0, 0.86389, 0.99, 0.998, 0.99827, 0.99996, 1
    shown = [share(each, percent=True) for each in values]
    assert shown == ["0.0%", "86.4%", "99.0%", "99.80%", "99.83%", "99.9960%", "100.0%"]


def test_latex_gets_only_ascii_from_a_number():
    latex = Table("", ["ε"], [[with_margin(-4.4321e-12, 5.2e-14)], [significant(math.inf)]]).latex()
    assert latex.isascii()
    assert r"($-$4.43 $\pm$ 0.05)$\times$10$^{-12}$" in latex


def test_a_page_typesets_offline_and_writes_the_same_pdf_without_fonts(tmp_path):
    def sections():
        figure, axes = new_axes("Round", "‖∇F‖²")
        axes.plot([1, 2])
        statement = Statement("Lemma", r"If $\eta < 1$, <then> $$\frac{D^2}{2\eta}.$$")
        yield Section(
            "Bound", "It costs $1 or $2.", {"curve": ("Curve", lambda: figure)}, statements=[statement]
        )

    for name in "ab":
        write_page(tmp_path / f"{name}.html", Report("Title", "It holds.", "Details.", sections))
    page = (tmp_path / "a.html").read_text(encoding="utf-8")
    assert re.findall(r'class="formula" alt="([^"]*)"', page) == [r"\eta &lt; 1", r"\frac{D^2}{2\eta}."]
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)"', page))
    assert "&lt;then&gt;" in page
    assert "$1 or $2" in page
    assert page.index("It holds.") < page.index("Details.")
    first, second = ((tmp_path / f"{name}-figures/curve.pdf").read_bytes() for name in "ab")
    assert first == second
    assert first.startswith(b"%PDF")
    assert b"/BaseFont" not in first


@pytest.mark.parametrize(
    ("rounds", "ending"), [(2, "neither bound promises"), (40, "bounds its expectation by 1.3")]
)
def test_a_watched_run_opens_with_its_gap_beside_the_bound(rounds, ending, tmp_path):
    # At 40 rounds the terms of Theorem 4.2.5 are 45/40 + 0.001 + 0.004 + 0.18.
    settings = {"data": "quadratic", "lr": 0.01, "rounds": rounds, "device": "cpu", "progress": False}
    gap = widefed.run(**settings, watch=True, out=tmp_path).metrics["shadow_loss"].mean()
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    (finding,) = re.findall('<p class="finding">(.*)</p>', page)
    assert f"mean gap is {gap:.2g}" in finding
    assert ending in finding
    assert "<strong>Theorem 4.2.5.</strong>" in page
