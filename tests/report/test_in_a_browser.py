"""Each kind of report as Chromium lays it out, on a laptop and on a phone, with 2 clients and with 1,000."""

import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import widefed
from widefed.cli.app import execute
from widefed.report.page import Report, Section, write_page

sync_api = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")

LAPTOP, PHONE = 1280, 375
LIMITS = {"leastPixels": 11, "leastContrast": 4.5}
FIND_FAULTS = Path(__file__).with_name("page_faults.js").read_text(encoding="utf-8")
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]
MAX_HEIGHT = {LAPTOP: 8_000, PHONE: 12_000}
MAX_BYTES = 800_000

LONG_NAME = "St_Bartholomew's_Hospital_Department_of_Cardiothoracic_Surgery_and_Intensive_Care"
MARKUP_NAME = "<script>alert(1)</script> & <b>$x^2$</b>"
ODD_NAMES = [LONG_NAME, MARKUP_NAME, "東京大学医学部附属病院", "مستشفى الملك"]
LONG_COLUMN = "<i>systolic_blood_pressure_at_admission_in_mmHg</i>"
KINDS = ["personal", "watched", "private", "several", "sweep", "compare", "advise", "audit"]
PAGES = [
    *((kind, clients) for kind in KINDS for clients in (2, 1000)),
    ("personal", 20),  # The most that a figure names.
    ("flow", 0),
    ("reproduce", 0),
]


def hospitals(clients, seed=0):
    rng = np.random.default_rng(seed)
    names = [*ODD_NAMES, *(f"Regional hospital {number:04}" for number in range(clients))][:clients]
    rows = max(12, 200 // clients)
    owners = np.repeat(range(clients), rng.integers(rows, 2 * rows, clients))
    age, pressure, noise = rng.normal(size=(3, len(owners)))
    stay = age - pressure + noise + rng.normal(size=clients)[owners]
    outcome = np.where(stay > 0, "readmitted within thirty days", "home")
    site = np.array(names)[owners]
    return pd.DataFrame({"site": site, "age": age, LONG_COLUMN: pressure, "stay": stay, "outcome": outcome})


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """A function that gives the page of a kind, and makes it the first time."""

    @cache
    def made(kind, clients):
        folder = tmp_path_factory.mktemp(f"{kind}-with-a-folder-whose-name-is-too-long-for-one-line")
        own = {"out": folder, "progress": False}
        job = own | {"data": hospitals(clients or 2), "client_column": "site", "model": "linear", "rounds": 3}
        job |= {"target": "outcome", "drop": "stay", "local_steps": 2}
        match kind:
            case "personal":
                widefed.run(**job, finetune=1)
            case "watched":
                widefed.run(**job | {"target": "stay", "drop": "outcome"}, watch=True)
            case "private":
                widefed.run(**job, privacy="dp-sgd:noise=2,clip=1", public=hospitals(2, seed=1))
            case "several":
                runs = [str(made(each, clients).parent) for each in ("personal", "private")]
                assert execute(["report", *runs, "--out", str(folder)]) == 0
            case "sweep":
                widefed.sweep(**job, vary={"algorithm": ["fedavg", "fedprox:mu=0.1"], "seed": [0, 1]})
            case "compare":
                widefed.compare(**job, seeds=2, tune=False)
            case "advise":
                widefed.advise(**job)
            case "audit":
                widefed.audit(**job, references=0, examples=3, iterations=5, restarts=1)
            case "flow":
                widefed.flow("trajectories", teacher=3, widths=[4], steps=20, **own)
            case "reproduce":
                widefed.reproduce("lecture", quick=True, only="two-clients", **own)
        return folder / "report.html"

    return made


class Tab:
    """It notes whatever the page does besides showing itself, and lets no request out."""

    def __init__(self, browser):
        self.page, self.events, self._address = browser.new_page(), [], None
        self.page.on("console", lambda message: self.events.append(f"The console says: {message.text}"))
        self.page.on("pageerror", lambda error: self.events.append(f"A script failed: {error}"))
        self.page.route(lambda url: url != self._address, self._refuse)

    def open(self, path):
        self._address, self.events = path.as_uri(), []
        self.page.goto(self._address)

    def faults(self, width):
        self.page.set_viewport_size({"width": width, "height": 800})
        return self.page.evaluate(FIND_FAULTS, LIMITS) + self.events

    def _refuse(self, route):
        self.events.append(f"The page requests {route.request.url}.")
        route.abort()


@pytest.fixture(scope="module")
def tab():
    program = shutil.which("chromium") or pytest.skip("chromium is not on PATH")
    with sync_api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=OFFLINE)
        yield Tab(browser)
        browser.close()


@pytest.mark.parametrize(("kind", "clients"), PAGES)
def test_a_report_can_be_read_on_a_laptop_and_on_a_phone(tab, report, kind, clients):
    tab.open(report(kind, clients))
    assert tab.page.locator("figure img").count() > 0
    for width in (LAPTOP, PHONE):
        assert tab.faults(width) == []
        assert tab.page.evaluate("document.documentElement.scrollHeight") <= MAX_HEIGHT[width]
    assert report(kind, clients).stat().st_size <= MAX_BYTES
    assert tab.page.inner_text("body").count("Regional hospital") <= 50


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("personal", [LONG_NAME, MARKUP_NAME]),
        ("private", [LONG_NAME, MARKUP_NAME]),
        ("compare", [LONG_NAME, MARKUP_NAME]),
        ("audit", [LONG_COLUMN]),
    ],
)
def test_users_names_are_shown_whole_and_as_text(tab, report, kind, names):
    tab.open(report(kind, 2))
    assert set(names) <= set(tab.page.locator("td").all_inner_texts())
    assert tab.page.locator("script, b, i").count() == 0


def test_the_sentences_suit_two_clients(tab, report):
    page = report("personal", 2)
    tab.open(page)
    text = tab.page.inner_text("body")
    fewer, more = sorted(pd.read_csv(page.with_name("clients.csv"))["examples"])
    assert "over 2 clients, both of them each round" in text
    assert f"one has {more} and the other {fewer}. Every client has every label." in text


def test_a_comparison_of_many_clients_lists_the_extremes(tab, report):
    page = report("compare", 1000)
    tab.open(page)
    section = tab.page.locator("section", has_text="Each site's AUROC on everyone's test rows")
    shown = section.locator("td:first-child").all_inner_texts()
    scores = pd.read_csv(page.with_name("scores.csv")).dropna(subset="client")
    gains = scores.query("way == 'federated_minus_local' and rows == 'everyone' and metric == 'auroc'")
    ranked = gains["value"].sort_values(ascending=False).tolist()
    assert gains.set_index("client")["value"][shown].tolist() == ranked[:5] + ranked[-5:]
    assert "among 100 sites" in section.inner_text()


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("</style>", "p { white-space: nowrap; }</style>", "The page scrolls sideways"),
        ("</style>", "td { overflow-wrap: normal; }</style>", "hides the rest of its table"),
        ("</style>", "footer { font-size: 9px; }</style>", "is too small: 9 px"),
        ("</style>", "figure img { max-width: 300px; }</style>", 'in "Loss by round" is too small'),
        ("</style>", "dt { color: #999; }</style>", "too little contrast"),
        ("base64,", "base64,AAAA", "cannot be decoded"),
        ("</body>", "<script>alert(1)</script></body>", "The console says"),
        (
            '<meta http-equiv="Content-Security-Policy"',
            '<img src="figures/loss.png"><meta',
            "The page requests",
        ),
    ],
)
def test_a_fault_that_is_put_into_a_page_is_found(tab, report, tmp_path, old, new, fault):
    page = tmp_path / "report.html"
    page.write_text(report("personal", 2).read_text(encoding="utf-8").replace(old, new), encoding="utf-8")
    tab.open(page)
    assert fault in " ".join(tab.faults(PHONE))


def test_a_figure_with_crowded_and_clipped_labels_is_found(tab, tmp_path):
    def crowded():
        figure = Figure(figsize=(5.4, 2), layout="constrained")
        figure.add_subplot(ylabel="A label that is much longer than its axis").set_xticks(range(1000, 1020))
        figure.axes[0].set_xlim(1000, 1020)
        return figure

    sections = [Section("", "", {"crowded": ("Crowded", crowded)})]
    write_page(tmp_path / "report.html", Report("Title", "", "", lambda: sections))
    tab.open(tmp_path / "report.html")
    faults = " ".join(tab.faults(LAPTOP))
    assert '"1001" in "Crowded" overlaps "1000"' in faults
    assert 'in "Crowded" is clipped' in faults
