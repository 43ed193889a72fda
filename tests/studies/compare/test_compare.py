"""Federated against pooled and local training."""

import json
import os
import shutil
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import Point, half_square, holding, random_clients, seeded
from sklearn.metrics import roc_auc_score
from tables import COLUMNS, federation_of, patients

import widefed
from widefed.cli.app import execute
from widefed.report.digits import with_margin
from widefed.studies.compare import study


def compare(**settings):
    return widefed.compare(**{"progress": False, "device": "cpu"} | settings)


def score(comparison, client, way, rows, metric):
    (found,) = [
        each
        for each in comparison.summary["scores"]
        if (each["client"], each["way"], each["rows"], each["metric"]) == (client, way, rows, metric)
    ]
    return found


def test_the_three_ways_reach_the_values_worked_out_by_hand():
    """At lr=1 a step lands on its batch's mean: 0 and 4 alone, and 3 for 5 and 15 examples together."""
    data = {"few": holding(*[0] * 10), "many": holding(*[4] * 30)}
    job = {"model": Point(), "loss": half_square, "data": data, "test_share": 0.5, "batch_size": "full"}
    found = compare(**job, lr=1, rounds=2, tune=False)
    for way in ("federated", "pooled"):
        assert found.summary[way]["test_loss"] == pytest.approx((5 * 9 + 15 * 1) / 20 / 2)
        assert score(found, "few", way, "own", "loss")["value"] == pytest.approx(9 / 2)
    assert found.summary["local"]["own_loss"] == 0
    assert score(found, "few", "local", "everyone", "loss")["value"] == pytest.approx(15 * 8 / 20)
    assert found.summary["local"]["test_loss"] == pytest.approx((6 + 2) / 2)
    # With tuning, a client fine-tunes the shared model for its own rows, which here lands on their mean.
    tuned = compare(**job, lr=1, rounds=2, weight_decay=0).summary
    for way in ("federated", "pooled"):
        assert (tuned[way]["own_loss"], tuned[way]["test_loss"]) == pytest.approx((0, 1.5))


def test_without_tuning_each_way_is_an_ordinary_run_on_the_same_split():
    frame = patients(200)
    job = {"rounds": 4, "dtype": "float64", "seed": 3, "local_steps": 5, "batch_size": 8, "lr": 0.1}
    found = compare(data=frame, **COLUMNS, **job, seeds=1, tune=False)
    federated = widefed.run(data=frame, **COLUMNS, **job, progress=False)
    assert found.summary["federated"]["test_loss"] == pytest.approx(federated.summary["test_loss"], abs=1e-9)
    split = federation_of(frame, **COLUMNS, seed=3)
    test = split.test.take(split.test.rows)
    tested = frame.loc[split.test.rows]
    shares = widefed.predict(federated, tested)["probability_yes"]
    assert found.summary["federated"]["test_auroc"] == pytest.approx(
        roc_auc_score(tested["ill"] == "yes", shares)
    )

    def loss_of(rows, **changes):
        return widefed.run(data=[split.train.take(rows)], test=test, **job | changes, progress=False).summary[
            "test_loss"
        ]

    assert found.summary["pooled"]["test_loss"] == pytest.approx(
        loss_of(split.train.rows, batch_size=24), abs=1e-9
    )
    north = score(found, "North", "local", "everyone", "loss")["value"]
    assert north == pytest.approx(loss_of(split.train.held_by(0)), abs=1e-9)


def test_it_says_who_gains_who_loses_and_where_it_cannot_tell():
    rng = np.random.default_rng(0)
    rule = rng.normal(size=80)

    def site(name, rows, sign):
        inputs = rng.normal(size=(rows, 80))
        return pd.DataFrame(inputs).assign(site=name, y=sign * inputs @ rule > 0)

    def verdicts(*sites):
        found = compare(data=pd.concat(sites), target="y", client_column="site", model="linear")
        names = [each["client"] for each in found.summary["clients"]]
        gains = {name: score(found, name, "federated_minus_local", "own", "auroc") for name in names}
        return {name: gain["verdict"] for name, gain in gains.items()}, found.verdict

    big = site("big", 1000, 1)
    judged, words = verdicts(big, site("small", 150, 1), site("tiny", 10, 1))
    assert judged == {"big": "within noise", "small": "better", "tiny": "too few rows"}
    assert "joining helps 'small' (+" in words
    assert "for 'big' the difference could be chance" in words
    judged, words = verdicts(*(site(f"tiny {number}", 10, 1) for number in range(8)))
    assert set(judged.values()) == {"too few rows"}
    assert "every site has too few test rows to tell" in words
    judged, words = verdicts(big, site("contrary", 200, -1))
    assert judged["contrary"] == "worse"
    assert "'contrary' (−" in words.partition("joining hurts")[2]


def test_partitioned_clients_keep_their_rows_under_every_seed(tmp_path, without_reports):
    found = compare(
        partition="labels:per_client=2", clients=5, model="linear", rounds=5, seeds=2, out=tmp_path
    )
    first, second = ((result.folder / "partition.csv").read_text() for result in found.results)
    assert first == second
    assert found.summary["local"]["test_accuracy"] < 0.25 < 0.7 < found.summary["federated"]["test_accuracy"]
    assert found.summary["local"]["own_accuracy"] > 0.95
    assert found.summary["federated"]["test_auroc"] is None


def test_regression_reports_errors_in_the_targets_units():
    frame = patients(300).eval("cost = 1000 * age + dose.fillna(0) ** 1.2").drop(columns="ill")
    found = compare(data=frame, target="cost", client_column="site", seeds=1, rounds=10)
    federated = found.summary["federated"]
    assert federated["test_rmse"] ** 2 == pytest.approx(found.results[0].summary["test_loss"], rel=1e-5)
    assert federated["test_accuracy"] is None
    assert "RMSE" in found.verdict


def test_of_many_clients_a_sample_trains_alone(monkeypatch):
    monkeypatch.setattr(study, "MAX_LOCAL_CLIENTS", 4)
    found = compare(data=random_clients([20] * 5), model="linear", rounds=2, seeds=2)
    assert len(found.summary["clients"]) == 4
    assert "4 of the 5 clients" in found.summary["cautions"][0]


def test_a_client_that_diverges_alone_is_named_and_left_out():
    """Its curvature is 2·10², so alone each step multiplies its error by 9. Among 400 rows it is tame."""
    data = {
        name: (torch.full((rows, 1), x), torch.ones(rows, 1))
        for name, rows, x in (("calm", 400, 1.0), ("wild", 5, 10.0))
    }
    net = seeded(lambda: torch.nn.Linear(1, 1, bias=False))
    job = {"model": net, "data": data, "batch_size": "full", "seeds": 2, "tune": False}
    found = compare(**job, lr=0.05)
    assert [each["client"] for each in found.summary["clients"]] == ["calm"]
    assert "diverged for 'wild'" in found.summary["cautions"][0]
    with pytest.raises(widefed.Diverged, match="Federated, seed 0"), warnings.catch_warnings(action="ignore"):
        compare(**job, lr=50)


def test_pooling_takes_the_steps_that_the_weighted_clients_do():
    """Clients of 90 and 10 rows take 9 steps and 1, which average to 8.2, on 100 examples."""
    found = compare(
        data=random_clients([180, 20]), test_share=0.5, model="linear", rounds=1, seeds=1, tune=False
    )
    assert found.summary["pooled_work"] == "8 steps a round at batch size 13"


def test_the_command_shows_figures_and_keeps_names_as_text_everywhere(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {"North": "<script>alert(1)</script>", "South": "=1+1 $x_1$ 50%", "Zürich": "[bold]\x1b[2Jred"}
    patients().replace({"site": names}).to_csv("rows.csv", index=False)
    command = "compare --data rows.csv --target ill --client-column site --seeds 2 --rounds 3 --out c"
    assert execute(command.split()) == 0
    summary, printed = json.loads(Path("c/compare.json").read_text()), capsys.readouterr()
    for way in (summary[name] for name in ("federated", "pooled", "local", "linear")):
        assert with_margin(way["test_auroc"], way["test_auroc_margin"]) in printed.out
    assert "Task: classification" in printed.err
    assert "[bold]" in printed.out
    assert "\x1b" not in printed.out + printed.err
    page = Path("c/report.html").read_text(encoding="utf-8")
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
    assert r"=1+1 \$x\_1\$ 50\%" in Path("c/table.tex").read_text(encoding="utf-8")
    assert "'=1+1 $x_1$ 50%" in set(pd.read_csv("c/scores.csv")["client"])

    assert widefed.load("c").summary == summary
    assert execute(["report", "c", "--out", "again.html"]) == 0
    assert Path("again.html").read_text(encoding="utf-8") == page
    assert widefed.compare("c/config.toml").summary == summary
    assert widefed.predict("c", "rows.csv").equals(widefed.predict("c/runs/001", "rows.csv"))
    capsys.readouterr()
    refusals = {
        "resume c": "comparison",
        "run c/config.toml": "seeds",
        "compare c/config.toml --out c": "already holds",
    }
    for arguments, message in refusals.items():
        assert execute(arguments.split()) == 2
        assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"clients": 1}, "two clients"),
        ({"test_share": 0}, "test_share"),
        ({"seeds": 0}, "seeds should be"),
        ({"tune": "no"}, "tune should be"),
    ],
)
def test_what_cannot_be_compared_is_refused(settings, message):
    with pytest.raises(widefed.InputError, match=message):
        compare(**settings)


def test_on_the_heart_data_federating_matches_pooling_and_the_published_figures():
    path = Path(os.environ.get("WIDEFED_DATA", "nowhere")) / "heart/heart.csv"
    if not path.exists():
        pytest.skip("WIDEFED_DATA does not hold heart/heart.csv")
    summary = compare(data=path, target="disease", client_column="hospital").summary
    assert summary["pooled"]["test_accuracy"] == pytest.approx(0.82, abs=0.02)
    assert summary["federated"]["test_accuracy"] == pytest.approx(
        summary["pooled"]["test_accuracy"], abs=0.03
    )
    assert summary["local"]["own_accuracy"] == pytest.approx(0.83, abs=0.03)
    assert summary["local"]["test_accuracy"] == pytest.approx(0.71, abs=0.03)


def test_a_comparison_from_before_tuning_opens_whole(tmp_path):
    shutil.copytree(Path(__file__).parents[2] / "format-1-comparison", tmp_path / "c")
    stored, found = json.loads((tmp_path / "c/compare.json").read_text()), widefed.load(tmp_path / "c")
    assert found.summary["scores"] == stored["scores"]
    assert found.summary["federated"].items() >= stored["federated"].items()
    assert found.results[0].model is not None
    assert found.tuning.empty
    assert execute(["report", str(tmp_path / "c")]) == 0
    assert "hold for all" not in (tmp_path / "c/report.html").read_text(encoding="utf-8")


def test_the_baselines_do_not_take_over_a_server_optimisers_lr():
    job = {"model": "linear", "rounds": 3, "seeds": 1, "clients": 2, "progress": False, "tune": False}
    plain, adaptive = (
        widefed.compare(**job, algorithm=name).summary for name in ("fedsgd", "fedsgd+fedadam")
    )
    assert (plain["pooled"], plain["local"]) == (adaptive["pooled"], adaptive["local"])


def test_a_comparison_that_is_interrupted_while_it_tunes_can_start_again_in_its_folder(tmp_path):
    def interrupt(_):
        raise KeyboardInterrupt

    settings = {"data": patients(), **COLUMNS, "seeds": 2, "rounds": 2, "out": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        compare(**settings, progress=interrupt)
    assert compare(**settings, tune=False).summary == widefed.load(tmp_path).summary
