"""What `watch` records, against values worked out by hand."""

import numpy as np
import pytest
from helpers import (
    Point,
    assert_same_model,
    assert_same_run,
    exactly,
    half_square,
    holding,
    random_clients,
    run,
    seeded,
    slope,
)
from torch import nn

import widefed
from widefed.cli.app import execute
from widefed.federated.metrics import WATCHED


@pytest.mark.parametrize("settings", [{"executor": "reference"}, {"chunk_size": 1}, {}])
def test_a_round_by_hand(settings):
    # The clients go 0, 0, 0 and 0, 2, 3, weighted 1 to 3. So w̄ is 1.5 and 2.25, where F = ((w − 3)² + 3)/2.
    job = {
        "model": Point(),
        "data": [holding(0), holding(4, 4, 4)],
        "loss": half_square,
        "batch_size": "full",
    }
    row = run(**job, lr=0.5, local_steps=2, watch=True, **settings).metrics.iloc[0]
    drifts = 0.25 * 0.75 * 2**2, 0.25 * 0.75 * 3**2
    assert row[["drift", "largest_drift", "gradient_norm"]].tolist() == exactly([drifts[0] / 2, drifts[1], 3])
    assert row["shadow_loss"] == exactly((1.5**2 + 3 + 0.75**2 + 3) / 4)


@pytest.mark.parametrize(
    "settings", [{"local_epochs": 2}, {"algorithm": "ditto+scaffold", "work_factor": [1, 3, 0.1]}]
)
def test_watching_changes_nothing_and_is_the_same_on_each_executor_and_after_a_resume(
    settings, tmp_path, without_reports, level
):
    data = random_clients([9, 30, 14])
    job = {"model": "mlp1", "data": data, "batch_size": 4, "dtype": "float64", "rounds": 3, **settings}
    watched, plain = run(**job, watch=True), run(**job)
    assert_same_model(watched.model, plain.model, 1e-14)
    assert not set(WATCHED) & set(plain.metrics)
    reference = run(**job, watch=True, executor="reference")
    np.testing.assert_allclose(watched.metrics[list(WATCHED)], reference.metrics[list(WATCHED)], atol=1e-10)
    run(**job | {"rounds": 1}, watch=True, out=tmp_path)
    assert widefed.resume(tmp_path, rounds=3, data=data).summary["theory"] == watched.summary["theory"]
    assert_same_run(tmp_path, watched)


def test_on_a_sample_of_rows_the_gradients_norm_has_its_noise_taken_off(monkeypatch):
    monkeypatch.setattr("widefed.convergence.measurement.CURVATURE_WORK", 0)
    net = seeded(lambda: nn.Linear(300, 3))
    nn.init.zeros_(net.weight)
    job = {
        "model": net,
        "data": random_clients([15000, 15000], (300,)),
        "local_steps": 1,
        "lr": 1e-9,
        "watch": True,
    }
    job["data"] = [(x + 0.02 * y[:, None], y) for x, y in job["data"]]
    sampled = run(**job).metrics["gradient_norm"][0]
    monkeypatch.setattr("widefed.convergence.measurement.CURVATURE_WORK", 10**9)
    assert sampled == pytest.approx(run(**job).metrics["gradient_norm"][0], rel=0.15)


def test_the_report_calls_a_networks_bounds_vacuous(tmp_path):
    assert execute(["run", "--watch", "--rounds", "2", "--out", str(tmp_path)]) == 0
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "is a guarantee" not in page
    assert page.count("bound says nothing here:") == 2
    assert "kinks of relu" in page


@pytest.mark.parametrize(("rounds", "informative"), [(2, False), (40, True)])
def test_a_quadratics_bounds_are_guarantees_and_are_drawn_only_where_they_say_something(
    rounds, informative, tmp_path
):
    # D²/(2ητT) is 45/T, and the first gap is at most LD²/2 = 4.5.
    run(data="quadratic", lr=0.01, watch=True, rounds=rounds, out=tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    figures = {path.stem: path.read_text(encoding="utf-8") for path in tmp_path.glob("figures/*.svg")}
    assert page.count("is a guarantee here") == 2
    assert all("<!-- observed -->" in figures[name] for name in ("drift", "shadow", "gradient"))
    assert ("<!-- bound -->" in figures["shadow"]) == informative
    assert ("The convex bound says nothing" not in page) == informative


def test_rows_drawn_with_replacement_are_independent():
    # Each of 400 clients takes the mean of 8 draws of ±1. In turn, they would cancel.
    job = {
        "model": Point(1.0),
        "data": [holding(1, -1, 1, -1)] * 400,
        "loss": slope,
        "lr": 1 / 8,
        "batch_size": 1,
    }
    drifts = [
        run(**job, local_steps=8, watch=True, sampling=way).metrics["largest_drift"][0]
        for way in ("replacement", "shuffle")
    ]
    assert drifts == pytest.approx([1 / 8, 4 / 3 / 64], rel=0.2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data": "quadratic", "model": "linear"}, "their own model"),
        ({"data": "quadratic", "validation": 0.1}, "does not apply"),
        ({"data": "logistic:l=2"}, "Unknown logistic parameter 'l'"),
        ({"data": "quadratic:dim=1000000"}, "Not enough memory"),
        ({"model": "quadratic"}, "data of those names"),
        ({"algorithm": "fedbuff", "watch": True}, "start from one model"),
    ],
)
def test_what_does_not_go_together_is_refused(settings, message):
    with pytest.raises(widefed.InputError, match=message):
        run(**settings)
