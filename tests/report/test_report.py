import csv
import re
import shutil

import pytest
import torch
from helpers import random_clients, run

import widefed
from widefed.cli.app import execute
from widefed.federated.metrics import METRICS_COLUMNS
from widefed.io import folder as files
from widefed.report import figures, run_text

NAMES = [
    "<script>alert(1)</script>",
    "=1+1",
    "007",
    "7",
    "NA",
    "$x^{$",
    "'quoted",
    "北京",
    "two\nlines",
    "a\rb",
    "",
]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    data = dict(zip(NAMES, random_clients(range(1, 12)), strict=True))
    return run(
        model="linear", data=data, test=data["7"], rounds=3, out=tmp_path_factory.mktemp("runs") / "first"
    )


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished.folder, tmp_path / "copy")


def test_the_page_is_self_contained_and_its_figures_are_saved_beside_it(finished):
    page = (finished.folder / "report.html").read_text()
    links = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert all(link.startswith("data:") for link in links)
    assert page.count("<img") == 6
    assert f"{finished.summary['test_accuracy']:.1%}" in page
    saved = {path.name for path in (finished.folder / "figures").iterdir()}
    assert saved == {
        f"{n}.{e}"
        for n in ("accuracy", "loss", "by_bytes", "labels", "sizes", "clients")
        for e in ("png", "svg", "pdf")
    }


def test_names_stay_text_in_the_page_and_in_spreadsheets_and_come_back_unchanged(finished):
    page = (finished.folder / "report.html").read_text()
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
    with (finished.folder / "clients.csv").open(newline="", encoding="utf-8") as file:
        assert [row["client"] for row in csv.DictReader(file)][:3] == [NAMES[0], "'=1+1", "007"]
    loaded = widefed.load(finished.folder)
    assert loaded.clients["client"].tolist() == NAMES
    assert loaded.labels.equals(finished.labels)


def test_a_table_whose_booleans_a_spreadsheet_has_respelled_is_still_reported(tmp_path):
    result = run(model="linear", clients=3, rounds=1, faults="sign-flip:share=0.34", out=tmp_path)
    path = tmp_path / "clients.csv"
    path.write_bytes(path.read_bytes().replace(b"True", b"TRUE").replace(b"False", b"FALSE"))
    loaded = widefed.load(tmp_path)
    assert loaded.clients["faulty"].equals(result.clients["faulty"])
    assert loaded._repr_html_().count("(faulty)") == 1


def test_the_label_picture_shows_each_clients_shares():
    data = {
        "b": (torch.zeros(4, 1), torch.tensor([2, 2, 2, 0])),
        "a": (torch.zeros(2, 1), torch.tensor([0, 0])),
    }
    axes = figures.label_shares(run(model="linear", data=data).labels).axes[0]
    assert [tick.get_text() for tick in (*axes.get_yticklabels(), *axes.get_xticklabels())] == [
        "a",
        "b",
        "0",
        "2",
    ]
    assert axes.images[0].get_array().tolist() == [[1, 0], [0.25, 0.75]]


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        (
            {"local_steps": 1},
            "2 of them each round, with 1 local step at batch size 10 and learning rate 0.05.",
        ),
        ({"local_epochs": 2, "aggregate": "median"}, "learning rate 0.05. With aggregate median."),
        ({"algorithm": "fedbuff:buffer=2", "speed": 10}, "2 of them training at any one time"),
        ({"privacy": "gaussian:noise=1,clip=1"}, "2 of them each round on average"),
    ],
)
def test_the_method_is_described_in_a_sentence(settings, text):
    result = run(model="linear", per_round=2, executor="reference", **settings)
    assert text in run_text.method(result)


def test_several_runs_share_a_page_that_shows_how_they_differ(finished, tmp_path, capsys):
    inputs = torch.randn(8, 2)
    other = run(model="linear", data=[(inputs, inputs.sum(1))], lr=0.0123, out=tmp_path / "other")
    both = [str(finished.folder), str(other.folder)]
    assert execute(["report", *both, "--out", str(tmp_path / "both.html")]) == 0
    page = (tmp_path / "both.html").read_text()
    assert all(cell in page for cell in ("<td>first</td>", "<td>other</td>", "<td>0.0123</td>"))
    assert execute(["report", *both, "--out", str(other.folder)]) == 2
    assert "with its own report" in capsys.readouterr().err


def test_an_unfinished_run_is_reported_as_such_without_its_torn_row(folder, capsys):
    summary = folder / files.SUMMARY
    summary.write_text(summary.read_text().replace('"finished"', '"unfinished"'))
    (folder / files.METRICS).write_bytes((folder / files.METRICS).read_bytes()[:-30])
    with files.sole_writer(folder):
        assert execute(["report", str(folder)]) == 2
    assert "Another process is writing" in capsys.readouterr().err
    assert execute(["report", str(folder)]) == 0
    assert "unfinished: 2 of 3 rounds" in (folder / files.REPORT).read_text()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (files.SUMMARY, "{", "damaged"),
        (files.SUMMARY, '{"format": 2}', "format 2"),
        (files.SUMMARY, '{"format": 1, "status": "finished"}', "damaged at 'rounds'"),
        (files.CONFIG, "", "settings are missing"),
        (
            files.METRICS,
            ",".join(METRICS_COLUMNS) + "\n" + ",".join("1" * len(METRICS_COLUMNS)),
            "rounds are missing",
        ),
        (files.LABELS, "client,label,examples\n7,0,1\n", "do not add up"),
        (files.METRICS, "", "damaged"),
        (files.METRICS, "round\n1\n", "no column 'train_loss'"),
        (files.CLIENTS, "client,examples,loss,accuracy\na,1,oops,1\n", "damaged"),
        (files.MODEL, "oops", "Cannot load"),
    ],
)
def test_a_damaged_folder_is_named(folder, name, content, message):
    (folder / name).write_text(content)
    with pytest.raises(widefed.InputError, match=message):
        widefed.load(folder)
