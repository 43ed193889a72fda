"""Sweeps over ε, and what compare and advise do under DP-SGD."""

import pytest
from helpers import assert_same_model, random_clients, run
from tables import COLUMNS, patients

import widefed
from widefed.config.settings import read_settings
from widefed.reporter import Reporter, SilentReporter
from widefed.setup.data_provider import DataProvider
from widefed.setup.prepare import prepare
from widefed.studies.compare.baselines import apart
from widefed.studies.sweep import study
from widefed.studies.sweep.conclusions import cautions
from widefed.studies.sweep.privacy_curves import privacy_section

pytestmark = pytest.mark.usefixtures("without_reports")
JOB = {"data": random_clients([12, 16], classes=2), "test_share": 0.25, "model": "linear", "rounds": 2}
JOB |= {"executor": "reference", "progress": False}


def plotted(sweep):
    """The axes of the score by ε, and the names in their legend."""
    (section,) = privacy_section(sweep)
    figure = section.figures["test_accuracy_by_epsilon"][1]()
    return figure.axes[0], [text.get_text() for text in figure.legends[0].get_texts()]


def test_runs_that_differ_in_epsilon_share_a_stack_and_are_plotted_against_it(monkeypatch):
    stacks, engine_for = [], study.engine_for
    monkeypatch.setattr(
        study, "engine_for", lambda runs, *rest: stacks.append(len(runs)) or engine_for(runs, *rest)
    )
    kinds = ["dp-sgd:epsilon=8,seeded=true", "none", "dp-sgd:epsilon=1,seeded=true"]
    sweep = widefed.sweep(**JOB, batch_size=4, local_epochs=1, vary={"privacy": kinds, "seed": [0, 1]})
    assert sorted(stacks) == [2, 4]
    assert_same_model(sweep.results[4].model, run(**JOB, batch_size=4, privacy=kinds[2]).model)
    axes, names = plotted(sweep)
    assert names == ["dp-sgd", "without privacy"]
    (points, _, (bars,)), table = axes.containers[0], sweep.table
    assert points.get_xdata().tolist() == pytest.approx([1, 8], rel=0.002)
    assert points.get_ydata().tolist() == table["test_accuracy"][[2, 0]].tolist()
    lengths = [high - low for (_, low), (_, high) in bars.get_segments()]
    assert lengths == pytest.approx((2 * table["test_accuracy_margin"][[2, 0]]).tolist())
    assert axes.lines[-1].get_ydata()[0] == table["test_accuracy"][1]


def test_each_value_of_another_parameter_gets_a_curve():
    vary = {"privacy.noise": [0, 2, 4], "privacy.clip": [1, 2]}
    names = plotted(widefed.sweep(**JOB, privacy="gaussian", vary=vary))[1]
    assert names == ["clip=1, without noise", "clip=2, without noise", "clip=1", "clip=2"]
    assert not list(privacy_section(widefed.sweep(**JOB, privacy="gaussian:noise=1", vary={"lr": [1, 2]})))


def test_a_sweep_describes_its_table_once_and_says_why_it_has_no_scores():
    told, reporter = [], Reporter()
    reporter.info = told.append
    table = {"data": patients(30), "public": patients(12, seed=1).drop(columns="site"), "test_share": 0}
    vary = {"privacy": ["none", "dp-sgd:noise=1"]}
    sweep = widefed.sweep(**JOB | COLUMNS | table | {"progress": reporter}, vary=vary)
    assert "".join(told).count("Read 30 rows") == 1
    assert "dp-sgd scores no training rows" in " ".join(cautions(sweep))


def test_a_sweep_whose_budget_is_spent_resumes_without_spending_more(tmp_path):
    first = widefed.sweep(**JOB, privacy="dp-sgd:epsilon=1", vary={"seed": [0]}, out=tmp_path)
    longer = widefed.resume(tmp_path, rounds=4, data=JOB["data"], progress=False)
    assert longer.runs[["status", "rounds_done"]].to_numpy().tolist() == [["finished", 2]]
    assert longer.runs["epsilon"][0] == pytest.approx(first.runs["epsilon"][0])


@pytest.mark.parametrize(
    ("given", "batch_size", "lr"),
    [
        ({}, 256, 0.5),
        ({"batch_size": 64, "optimizer": "sgd:momentum=0.9"}, 64, 0.025),
        ({"privacy": "dp-sgd:epsilon=0.75"}, 256, 0.25),
        ({"optimizer": "adam"}, 256, 0.001),
    ],
)
def test_dp_sgd_has_its_own_defaults(given, batch_size, lr):
    settings = run(**JOB | {"privacy": "dp-sgd:epsilon=3"} | given).settings
    assert (settings["batch_size"], settings["lr"], settings["local_epochs"]) == (batch_size, lr, 1)


def test_the_baselines_of_a_comparison_get_neither_noise_nor_its_defaults():
    shared = JOB | {"seeds": 1, "test_share": 0.4}
    strict, lax = (
        widefed.compare(**shared, privacy=f"dp-sgd:epsilon={each},seeded=true").summary for each in (0.01, 8)
    )
    assert (strict["pooled"], strict["local"]) == (lax["pooled"], lax["local"])
    assert strict["federated"] != lax["federated"]
    assert {each["way"] for each in lax["tuning"]} == {"pooled", "local"}
    assert "was not tuned" in " ".join(lax["cautions"])
    given = read_settings({"data": "<python>", "privacy": "dp-sgd:epsilon=8"})
    provider = DataProvider(objects := {"data": JOB["data"]}, SilentReporter())
    plain = apart(prepare(given, objects, provider), provider.factory).settings
    assert (plain.privacy, plain.lr, plain.batch_size) == ("none", 0.05, 10)


def test_advise_is_refused():
    with pytest.raises(widefed.InputError, match="ε would not cover"):
        widefed.advise(privacy="dp-sgd:epsilon=3")
