"""`plot`, `_repr_html_` and `repr` of runs, sweeps, comparisons, advice and audits."""

import gc
import html
import pickle
import re
import shutil
import sys
import weakref
from pathlib import Path

import matplotlib as mpl
import nbclient
import nbformat
import numpy as np
import pandas as pd
import pytest
from displayed import Fragment, curves, figure_names, listed_figures, pixels
from helpers import random_clients, run
from matplotlib import pyplot as plt
from matplotlib.figure import Figure
from torch import nn

import widefed

TESTS = Path(__file__).parents[1]
HOSTILE = '<script>"$_$"&'
CHEAP = {"model": "linear", "executor": "reference", "device": "cpu", "progress": False}
TENSORS = CHEAP | {"data": random_clients([12, 20, 16]), "test": random_clients([30], seed=1)[0]}


def patients():
    """The values of `code` appear nowhere else."""
    rng = np.random.default_rng(0)
    x, sites = rng.normal(size=150), np.repeat([HOSTILE, "north", "south"], [40, 50, 60])
    table = pd.DataFrame({"site": sites, "x": x, "code": rng.integers(7_310_000, 7_319_999, 150)})
    table["ill"] = np.where(x + rng.normal(size=150) > 0, "yes", "no")
    return CHEAP | {"data": table, "target": "ill", "client_column": "site", "numeric": "code", "rounds": 3}


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    return run(**TENSORS, rounds=4, out=tmp_path_factory.mktemp("run"))


@pytest.fixture
def created(monkeypatch):
    """The figures that the test has created."""
    figures, create = [], Figure.__init__
    monkeypatch.setattr(
        Figure, "__init__", lambda *call, **kw: figures.append(call[0]) or create(*call, **kw)
    )
    return figures


def test_a_runs_figures_show_its_metrics(result):
    figure = result.plot()
    assert isinstance(figure, Figure)
    assert figure.get_suptitle() == "linear on your data\nAccuracy by round"
    assert (figure.axes[0].get_xlabel(), figure.axes[0].get_ylabel()) == ("Round", "Accuracy")
    np.testing.assert_array_equal(curves(figure)["test"], result.metrics[["round", "test_accuracy"]].T)
    for name in ("loss", "loss.png"):
        np.testing.assert_array_equal(curves(result.plot(name))["train"][1], result.metrics["train_loss"])


def test_the_names_are_those_of_the_reports_files(result):
    with pytest.raises(widefed.InputError, match="no figure 'by_simulated_seconds'") as raised:
        result.plot("by_simulated_seconds")  # The report of another run has it.
    assert sorted(listed_figures(raised.value)) == figure_names(result.folder)


def test_the_html_has_the_reports_finding_and_draws_one_figure(result, created):
    shown = Fragment(result)
    page = (result.folder / "report.html").read_text(encoding="utf-8")
    finding = html.unescape(re.search(r'class="finding">([^<]+)', page)[1])
    assert finding in shown.text
    assert repr(result) == f"Result({f'linear on your data. {finding}'!r}, folder={str(result.folder)!r})"
    assert {row[0]: int(row[1]) for row in shown.rows[1:]} == {"0": 12, "1": 20, "2": 16}
    assert len(shown.images) == len(created) == 1


def test_scores_on_training_rows_say_so_outside_the_folded_details(result):
    assert "scored on training rows" in Fragment(result).html.partition("<details")[0]
    assert (
        "training rows"
        not in Fragment(run(**TENSORS, rounds=1, validation=0.3)).html.partition("<details")[0]
    )


def test_a_loaded_or_unpickled_run_shows_the_same(result):
    assert Fragment(widefed.load(result.folder)).html == Fragment(result).html
    assert repr(pickle.loads(pickle.dumps(result))) == repr(result)


@pytest.mark.parametrize("name", sorted(path.name for path in TESTS.glob("format-*")))
def test_stored_folders_are_displayed_and_nothing_is_written(name, tmp_path, monkeypatch):
    folder = shutil.copytree(TESTS / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    before = set(tmp_path.rglob("*"))
    loaded = widefed.load(folder)
    assert loaded.plot().axes[0].lines
    shown = Fragment(loaded)
    assert (len(shown.images), bool(shown.rows)) == (1, True)
    assert all(isinstance(each, widefed.Result) for each in getattr(loaded, "results", [loaded]))
    assert set(tmp_path.rglob("*")) == before


def test_a_figure_ignores_the_users_style_and_leaves_it_alone(result):
    expected = pixels(result.plot("clients"))
    style = {"font.size": 20, "grid.color": "red", "axes.facecolor": "black", "xtick.color": "green"}
    with mpl.rc_context(style):
        before = dict(mpl.rcParams.copy())
        figure = result.plot("clients")
        Fragment(result)
        assert dict(mpl.rcParams.copy()) == before
        np.testing.assert_array_equal(pixels(figure), expected)


def test_labels_that_the_user_adds_may_be_mathematics(result):
    axes = result.plot("loss").axes[0]
    axes.set(yscale="log", xlabel=r"$\eta$")
    assert all(text.get_parse_math() for text in (axes.xaxis.label, *axes.get_yticklabels(which="both")))


def test_nothing_keeps_a_figure_unless_it_is_shown(result, monkeypatch):
    dropped = weakref.ref(result.plot())
    gc.collect()
    assert dropped() is None
    shown, figure = [], result.plot()
    monkeypatch.setattr(plt, "show", lambda: shown.append([plt.figure(each) for each in plt.get_fignums()]))
    for _ in range(2):
        figure.show()
        figure.show()
        plt.close(figure)
    assert shown == [[figure]] * 4


def test_a_notebook_shows_a_figure_once_with_or_without_pyplot(result, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent))
    cells = [
        f"import sys, widefed\nresult = widefed.load({str(result.folder)!r})\nresult.plot()",
        "assert 'matplotlib.pyplot' not in sys.modules\nresult",
        "result.plot().show()",
        "assert 'matplotlib.pyplot' in sys.modules\nresult.plot()",
        "figure = result.plot()",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.execute(notebook)
    outputs = [[each.data for each in cell.outputs if "data" in each] for cell in notebook.cells]
    shown = [[set(data) - {"text/plain"} for data in cell] for cell in outputs]
    assert shown == [[{"image/png"}], [{"text/html"}], [{"image/png"}], [{"image/png"}], []]


def test_regression_without_a_test_set_plots_the_train_loss():
    result = run(**CHEAP, data=[(x, x.sum(1, keepdim=True)) for x, _ in TENSORS["data"]], rounds=3)
    np.testing.assert_array_equal(curves(result.plot())["train"][1], result.metrics["train_loss"])
    assert "train loss is" in Fragment(result).text


def test_a_run_that_diverged_at_once_says_so():
    with pytest.raises(widefed.Diverged) as raised:
        run(**CHEAP, data=[(x, x.sum(1, keepdim=True)) for x, _ in random_clients([40, 40])], lr=1e30)
    result = raised.value.result
    assert result.summary["failure"] in Fragment(result).text
    assert "diverged" in result.plot().get_suptitle()


def test_an_unfinished_run_shows_its_rounds_so_far(tmp_path):
    def interrupt(row):
        if row["round"] == 2:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        run(**TENSORS | {"progress": interrupt}, rounds=5, out=tmp_path)
    result = widefed.load(tmp_path)
    assert list(curves(result.plot())["test"][0]) == [1, 2]
    shown = Fragment(result)
    assert "The run is unfinished: 2 of 5 rounds are done." in shown.text
    assert shown.rows == []


def test_a_private_run_shows_nothing_of_its_training_rows():
    result = run(
        **TENSORS | {"test": None, "model": nn.Linear(6, 3)}, rounds=2, privacy="dp-sgd:noise=1,clip=1"
    )
    np.testing.assert_array_equal(result.plot().axes[0].lines[0].get_ydata(), result.metrics["epsilon"])
    with pytest.raises(widefed.InputError, match=r"Choose from: epsilon, sizes\.$"):
        result.plot("labels")
    shown = Fragment(result)
    assert result.summary["privacy_statement"] in shown.text
    assert shown.rows[0] == ["Client", "Examples", "Sampling rate", "Steps", "ε"]


def test_a_sweep_plots_the_mean_over_seeds():
    sweep = widefed.sweep(**TENSORS, rounds=3, vary={"lr": [0.1, 1.0], "seed": [0, 1]})
    plotted, title = curves(sweep.plot()), sweep.plot().get_suptitle()
    assert title == "linear on your data, by lr\nTest accuracy by round: each seed, and their mean"
    for lr, runs in sweep.runs.groupby("lr"):
        mean = np.mean([sweep.results[each].metrics["test_accuracy"] for each in runs.index], axis=0)
        np.testing.assert_allclose(plotted[f"lr={lr}"], [[1, 2, 3], mean])
    assert re.fullmatch(r"SweepResult\('Across 2 settings, test accuracy .*'\)", repr(sweep))


def test_a_sweep_that_was_interrupted_before_any_run_finished_plots_its_rounds_so_far():
    def interrupt(run):
        if run.round == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as raised:
        widefed.sweep(**TENSORS, rounds=5, vary={"lr": [0.1, 1.0]}, callbacks=[interrupt])
    sweep = raised.value.result
    figure = sweep.plot()
    assert figure.get_suptitle().endswith("Test accuracy by round so far")
    for lr, result in zip((0.1, 1.0), sweep.results, strict=True):
        np.testing.assert_array_equal(curves(figure)[f"lr={lr}"], [[1, 2], result.metrics["test_accuracy"]])


def test_a_long_table_is_cut_short_but_keeps_the_best_setting(created):
    rates = [1e-4 * 1.5**power for power in range(16)]
    sweep = widefed.sweep(**patients() | {"rounds": 1}, validation=0.3, vary={"lr": rates})
    assert sweep.best.index[0] >= 10
    shown = Fragment(sweep)
    assert [float(row[0]) for row in shown.rows[1:]] == [*rates[:9], sweep.best["lr"].item()]
    assert "These are 10 of the 16 rows." in shown.text
    assert len(created) == 1


def test_a_comparison_plots_each_sites_scores_and_names_stay_text():
    comparison = widefed.compare(**patients(), seeds=1, tune=False)
    figure, metric = comparison.plot(), comparison.shown_metrics[0]
    pixels(figure)  # As mathematics, the name could not be drawn.
    names = [label.get_text() for label in figure.axes[0].get_yticklabels()]
    assert names == [HOSTILE, "north", "south"]
    scores = comparison.scores.query(f"rows == 'own' and metric == {metric!r}").set_index(["way", "client"])
    for way, bars in zip(("federated", "pooled", "local"), figure.axes[0].containers, strict=True):
        assert list(bars.lines[0].get_xdata()) == [scores["value"][way, name] for name in names]
    assert [row[0] for row in Fragment(comparison).rows[1:4]] == ["Federated", "Pooled", "Each alone"]
    assert HOSTILE in [row[0] for row in Fragment(comparison.results[0]).rows]


def test_advice_plots_its_pilot():
    advice = widefed.advise(data="quadratic", rounds=8, local_steps=2, algorithm="fedavg", progress=False)
    pilot = advice.pilot.dropna(subset="loss")
    lines = curves(advice.plot())
    lines.pop("diverged", None)
    plotted = {point for x, y in lines.values() for point in zip(x, y, strict=True)}
    assert plotted == set(zip(pilot["lr"], pilot["loss"], strict=True))
    assert f"at the learning rate {advice.recommended['lr']:g}." in Fragment(advice).text


def test_displaying_an_audit_shows_no_example(tmp_path):
    audit = widefed.audit(**patients(), references=0, examples=1, iterations=2, out=tmp_path / "audit")
    code = r"7\.?31\d{3,4}"
    assert re.search(code, (audit.folder / "report.html").read_text(encoding="utf-8"))
    shown, loaded = Fragment(audit), widefed.load(audit.folder)
    assert not re.search(code, shown.text + repr(audit))
    assert "A failed attack proves no privacy" in shown.html.partition("<details")[0]
    assert loaded.reconstructions is None
    assert Fragment(loaded).html == shown.html
    np.testing.assert_array_equal(curves(audit.plot())["This run"][0], audit.membership.roc.fpr)
    for each in (audit, loaded):
        bars = each.plot("inversion").axes[0].containers[0]
        assert list(bars.datavalues) == [case["psnr"] for case in audit.inversion.cases]
