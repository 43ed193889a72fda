"""What the advisor reports and recommends."""

import json
import math
import re
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import random_clients, run, seeded, two_quadratics
from torch import nn

import widefed
from widefed.cli.app import execute
from widefed.reporter import Reporter
from widefed.studies.advise.explanation import on_algorithm

FIXED = {"algorithm": "fedavg", "local_steps": 5}


def advise(**settings):
    return widefed.advise(**{"progress": False, "device": "cpu", **settings})


@pytest.mark.parametrize("name", ["quadratic", "logistic"])
def test_on_a_generated_problem_the_estimates_are_the_chosen_constants(name):
    summary = advise(data=f"{name}:L=3,sigma=2,zeta=0.5", batch_size=4, lr=0.02, **FIXED).summary
    assert [summary[key] for key in ("L", "sigma", "zeta")] == pytest.approx([3, 1, 0.5], rel=0.005)
    assert summary["bounds"]["convex"]["kind"] == "guarantee"
    known = {"L": 3, "sigma": 1, "zeta": 0.5, "distance": 3, "clients": 10, "local_steps": 5, "rounds": 50}
    assert summary["bounds"]["convex"]["value"] == pytest.approx(
        widefed.theory.convex_bound(**known, lr=0.02)
    )


def test_the_two_clients_kappa_is_found_where_the_run_passes_its_peak():
    summary = advise(
        **two_quadratics(), lr=0.05, local_steps=10, algorithm="fedavg", batch_size="full"
    ).summary
    assert (summary["L"], summary["beta"] ** 2, summary["sigma"]) == pytest.approx((4, 2, 0))
    assert 31.5 < summary["kappa"] ** 2 <= 32
    assert "training rows" in summary["cautions"][0]


def test_the_command_writes_settings_that_run_accepts_and_that_beat_the_default(
    tmp_path, capsys, without_reports
):
    folder, job = tmp_path / "advice", ["--model", "cnn1", "--partition", "dirichlet", "--rounds", "12"]
    assert (
        execute(["advise", *job, "--local-epochs", "1", "--algorithm", "fedavg", "--out", str(folder)]) == 0
    )
    advice = json.loads((folder / "advice.json").read_text(encoding="utf-8"))
    assert advice["reasons"][0] in capsys.readouterr().out
    assert "guarantee" not in {result["kind"] for result in advice["bounds"].values()}
    assert "Each client's loss is smooth" in advice["bounds"]["nonconvex"]["unmet_assumptions"]
    result = widefed.run(folder / "recommended.toml")
    assert {key: result.settings[key] for key in advice["recommended"]} == advice["recommended"]
    assert (result.settings["validation"], result.settings["rounds"]) == (0, 12)
    # Over three seeds, because rounding alone moves one seed's accuracy by a test image or two.
    advised = [result, *(widefed.run(folder / "recommended.toml", seed=seed) for seed in (1, 2))]
    default = [run(model="cnn1", partition="dirichlet", rounds=12, seed=seed) for seed in range(3)]
    ours, theirs = (sum(each.summary["test_accuracy"] for each in runs) / 3 for runs in (advised, default))
    assert ours > theirs + 0.05
    assert widefed.load(folder).summary == advice
    with pytest.raises(widefed.InputError, match="holds advice"):
        widefed.resume(folder)


def test_expensive_rounds_get_more_local_steps_than_free_ones_at_the_same_total_cost():
    job = {"data": "quadratic:sigma=0.001,zeta=0.1,condition=10000", "algorithm": "fedavg"}
    expensive = advise(**job, round_cost=300).recommended
    assert expensive["local_steps"] >= 50
    assert expensive["rounds"] * (300 + expensive["local_steps"]) == pytest.approx(50 * 310, rel=0.02)
    job["data"] = "quadratic:sigma=0,mismatch=0.9"
    assert advise(**job, round_cost=0).recommended["local_steps"] <= 2


def test_clients_that_differ_get_a_correction_and_equal_ones_do_not():
    job = {"local_steps": 20, "rounds": 60}
    assert (
        advise(data="quadratic:sigma=0,mismatch=0.9", **job)
        .recommended["algorithm"]
        .startswith(("scaffold", "feddyn"))
    )
    advice = advise(data="quadratic:zeta=0", **job)
    assert (advice.recommended["algorithm"], set(advice.pilot["search"])) == ("fedavg", {"lr"})


def test_the_fixed_point_is_claimed_only_for_full_cohorts_and_is_the_optimum_with_equal_hessians():
    sampled = advise(data="quadratic", per_round=3, lr=0.02, **FIXED)
    assert re.search(r"every client in every round[^;]* ends at the optimum", sampled.reasons)
    point = sampled.summary["bounds"]["fixed_point"]
    assert (point["value"], point["kind"]) == (0, "estimate")
    job = {"data": "quadratic:sigma=0,mismatch=0.9", "lr": 0.02, **FIXED}
    distance = run(**job, rounds=800, watch=True).metrics["distance"].iloc[-1]
    assert f"ends {distance:.3g} from the optimum" in advise(**job).reasons


@pytest.mark.parametrize(("loss", "beats"), [(0.99, False), (0.9, True)])
def test_another_algorithm_is_said_to_beat_fedavg_only_by_a_clear_margin(loss, beats):
    def trial(algorithm, loss):
        return SimpleNamespace(algorithm=algorithm, loss=loss, recent=(loss, 0.5), rounds=4, diverged=False)

    scaffold = trial("scaffold", loss)
    reason = on_algorithm(scaffold, trial("fedavg", 1.0), [scaffold])
    assert ("beat fedavg" in reason, "may do as well" in reason) == (beats, not beats)


def test_a_given_lr_stays_and_is_called_too_high_if_it_is():
    advice = advise(data="quadratic:L=10", lr=0.5, **FIXED)
    assert advice.recommended == {"lr": 0.5, "rounds": 50, **FIXED}
    assert "too high" in advice.reasons
    assert "stable below a learning rate of 0.2" in advice.reasons


@pytest.mark.parametrize("scale", [1e-2, 1e3])
def test_the_lr_follows_the_scale_of_the_inputs(scale):
    data = [(scale * x, x[:, :1] + 0.1 * x[:, 1:2] ** 2) for x, _ in random_clients([60, 60])]
    job = {"model": seeded(lambda: nn.Linear(6, 1, bias=False)), "data": data, "rounds": 20, **FIXED}
    nn.init.zeros_(job["model"].weight)
    assert run(**job | advise(**job).recommended).clients["loss"].max() < 0.05


def test_the_advice_does_not_depend_on_the_test_rows():
    data, (first, second) = random_clients([40, 40]), random_clients([30, 30], seed=1)
    one, other = (advise(model="linear", data=data, test=test, rounds=8).summary for test in (first, second))
    assert one == other


def test_a_rare_category_adam_and_privacy_are_no_obstacle():
    rows = pd.DataFrame(
        {"x": np.linspace(-1, 1, 80), "kind": [f"k{k // 2}" if k < 30 else "usual" for k in range(80)]}
    )
    advice = advise(data=rows.assign(y=rows["x"] > 0), target="y", clients=2, optimizer="adam", rounds=6)
    assert "no scale for this optimiser" in advice.reasons
    private = advise(
        model="linear", partition="shards", privacy="gaussian:noise=0.1,seeded=true", rounds=6, local_epochs=1
    )
    assert set(private.pilot["algorithm"]) == {"fedavg", "fedadam"}
    assert "ε does not cover" in private.summary["cautions"][0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"beta": 0.5}, "beta should be greater"),
        ({"round_cost": -1}, "round_cost should be greater"),
        ({"lr": 0}, "lr is 0"),
        ({"data": [(torch.full((9, 2), math.nan), torch.ones(9))]}, "not finite"),
    ],
)
def test_bad_input_is_refused(settings, message):
    with pytest.raises(widefed.InputError, match=message):
        advise(**settings)


@pytest.mark.parametrize(
    "fixing",
    [
        {"rounds": 10},
        {"privacy": "gaussian:noise=0.01,clip=5,seeded=true"},
        {"lr_schedule": "cosine:rounds=50"},
    ],
)
def test_where_rounds_are_fixed_fewer_steps_cannot_win_by_having_more_of_them(fixing):
    advice = advise(model="linear", partition="shards", algorithm="fedavg", round_cost=1, **fixing)
    assert advice.recommended["rounds"] == fixing.get("rounds", 50)
    assert advice.pilot["rounds"].max() <= 0.5 * advice.recommended["rounds"]


def test_too_high_an_lr_is_not_hidden_by_another_algorithm():
    advice = advise(data="quadratic", lr=3)
    assert ("too high" in advice.reasons, advice.recommended["algorithm"]) == (True, "fedavg")


def test_an_epochs_smaller_last_batch_voids_the_guarantee():
    bounds = advise(
        data="quadratic", lr=0.01, local_epochs=1, batch_size=19, algorithm="fedavg", rounds=5
    ).summary["bounds"]
    assert bounds["convex"]["unmet_assumptions"] == ["A client's batches have one size"]


def test_a_warm_up_that_outlasts_the_recommended_run_gets_a_caution():
    summary = advise(data="quadratic", rounds=3, lr=0.02, lr_schedule="constant:warmup=6", **FIXED).summary
    assert any("takes 6 rounds and the run has 3" in each for each in summary["cautions"])


def test_a_sampled_cohort_gets_the_bound_with_a_term_for_sampling():
    advice = advise(data="quadratic:condition=2", per_round=4, lr=0.02, rounds=120, **FIXED)
    bounds, gap = advice.summary["bounds"], advice.summary["theory"]["constants"]["gap"]
    known = {"L": 1, "sigma": 1, "beta": 2**0.5, "kappa": 1, "gap": gap, "local_steps": 5}
    known |= {"clients": 10, "per_round": 4}
    assert (bounds["convex"]["kind"], bounds["nonconvex"]["kind"]) == ("estimate", "guarantee")
    assert bounds["nonconvex"]["value"] == pytest.approx(
        widefed.theory.sampled_bound(**known, rounds=120, lr=0.02)
    )
    needed = bounds["nonconvex_rounds"]
    assert needed["value"] == widefed.theory.nonconvex_rounds(**known, epsilon=needed["epsilon"])
    assert "comes from sampling the clients" in advice.reasons
    # The published theorem needs a learning rate of at most 1/120.
    published = {key: value for key, value in known.items() if key not in ("beta", "kappa")}
    assert bounds["participation"]["value"] == pytest.approx(
        widefed.theory.participation_bound(**published, zeta=1, rounds=120, lr=0.02)
    )
    assert bounds["participation"]["unmet_assumptions"] == ["lr ≤ 1/(8Lτ·max{1, 3α})"]
    tuned = bounds["participation_tuned"]
    assert (tuned["kind"], tuned["lr"]) == ("guarantee", pytest.approx(1 / 120))
    assert "Jhunjhunwala et al. (2022), which is only an estimate here" in advice.reasons


@pytest.mark.parametrize("algorithm", ["gossip", "fedbuff"])
def test_clients_that_start_from_different_models_get_no_bounds(algorithm, tmp_path):
    advice = advise(data="quadratic", algorithm=algorithm, local_steps=2, rounds=4, out=tmp_path)
    assert advice.summary["bounds"] == {}
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "No bounds are given" in page
    assert "Theorem" not in page
    assert "Assumption" not in page


@pytest.mark.parametrize(
    ("model", "is_tried"), [("wide:width=16", True), ("wide:width=300", False), ("wide-mlp:width=16", False)]
)
def test_fedadam_is_not_tried_where_its_step_would_depend_on_the_width(model, is_tried):
    clients = [(x, torch.full((len(x),), k)) for k, (x, _) in enumerate(random_clients([20, 20]))]
    pilot = advise(data=clients, model=model, lr=0.01, local_steps=4, batch_size="full", rounds=3).pilot
    tried = set(pilot["algorithm"])
    assert "scaffold" in tried
    assert ("fedadam" in tried) == is_tried


@pytest.mark.parametrize(("lr", "verdict"), [(1e-4, "too low"), (1.9, "too high"), (0, "")])
def test_the_lr_of_a_runs_folder_is_tuned_unless_it_is_given_again(lr, verdict, tmp_path, without_reports):
    before = run(data="quadratic", lr=lr, rounds=10, out=tmp_path, **FIXED)
    advice = widefed.advise(tmp_path, progress=False)
    assert (f"The run's learning rate {lr:g} is {verdict}" in advice.reasons) == bool(lr)
    assert advice.recommended == {"lr": advice.recommended["lr"], "rounds": 10, **FIXED}
    assert run(data="quadratic", **advice.recommended).summary["test_loss"] < before.summary["test_loss"] / 2
    assert widefed.advise(tmp_path, lr=0.001, progress=False).recommended["lr"] == 0.001


def test_a_stage_of_the_pilot_is_announced_only_if_it_trains():
    class Stages(Reporter):
        def start(self, description, rounds_done, rounds, unit="Round"):
            done.append(0)

        def progress(self, metrics):
            done[-1] = metrics["round"]

    done = []
    advise(data="quadratic", rounds=2, progress=Stages())
    assert min(done) > 0
