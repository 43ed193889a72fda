"""The mechanism against its definition, ε against published values, and what must not leak."""

import json
import logging
import math
import os
import shutil

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.stats
import torch
import zoo
from helpers import (
    Point,
    assert_same_model,
    assert_same_run,
    exactly,
    holding,
    pushing,
    random_clients,
    run,
    seeded,
)
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn

import widefed
from widefed.algorithms.privacy import Gaussian, PoissonSampler

pytestmark = pytest.mark.usefixtures("without_reports")
CLIP_ONLY = "gaussian:noise=0,clip=1"


def weights(result):
    return nn.utils.parameters_to_vector(result.model.parameters()).detach()


def test_clipping_leaves_a_short_update_alone_and_shortens_a_long_one():
    for update, expected in {(0, 0): (0, 0), (0.3, 0.4): (0.3, 0.4), (3, 4): (0.6, 0.8)}.items():
        assert run(**pushing(update), privacy=CLIP_ONLY).model.x.tolist() == exactly(expected)
    assert run(**pushing((3, 4), (0, 0.2)), privacy=CLIP_ONLY).model.x.tolist() == exactly([0.3, 0.5])


@given(scale=st.sampled_from([1e-30, 1, 1e20, 1e37]), seed=st.integers(0, 99))
def test_no_update_is_longer_than_the_clip(scale, seed):
    updates = scale * torch.randn(3, 500, generator=torch.Generator().manual_seed(seed))
    assert (Gaussian(noise=1, clip=0.1).clipped(updates).double().norm(dim=1) <= 0.1 * (1 + 1e-6)).all()


def test_tied_parameters_count_once_in_the_norm():
    net = seeded(zoo.tied).double()
    result = run(model=net, data=random_clients([9]), privacy="gaussian:noise=0,clip=0.001")
    assert (weights(result) - nn.utils.parameters_to_vector(net.parameters())).norm().item() == exactly(0.001)


@pytest.mark.parametrize(
    "settings",
    [{}, {"compress": "quantize:bits=1"}, {"algorithm": "fedbn+fedprox"}, {"faults": "noise:deviation=9"}],
)
def test_one_client_moves_the_model_by_at_most_the_clip_over_the_expected_cohort(settings):
    norm = nn.BatchNorm1d(5, track_running_stats="algorithm" in settings)
    job = {
        "model": seeded(lambda: nn.Sequential(nn.Linear(6, 5), norm, nn.Linear(5, 3)).double()),
        "lr": 5,
        "batch_size": "full",
    }
    job |= {"privacy": "gaussian:noise=1,clip=0.5,seeded=true", "test_share": 0.3, **settings}
    data = random_clients([40, 12, 9, 30])
    with_it, without = (
        run(**job, data=[first, *data[1:]]) for first in (data[0], (data[0][0][:0], data[0][1][:0]))
    )
    assert (weights(with_it) - weights(without)).norm().item() == pytest.approx(0.5 / 4, abs=1e-9)
    torch.testing.assert_close(
        dict(with_it.model.named_buffers()), dict(job["model"].named_buffers()), rtol=0, atol=0
    )


def test_the_sum_is_divided_by_the_expected_cohort_and_not_by_those_who_came():
    result = run(**pushing(*[(1,)] * 20), privacy=f"{CLIP_ONLY},seeded=true", per_round=4, rounds=10)
    assert result.metrics["accepted"].nunique() > 2
    assert result.model.x.item() == exactly(result.metrics["accepted"].sum() / 4)


def test_cohorts_are_poisson_draws():
    cohorts = [PoissonSampler().sample(0, b"secret", number, 10, 1) for number in range(8000)]
    sizes = np.array([len(cohort) for cohort in cohorts])
    assert (sizes == 0).mean() == pytest.approx(0.349, abs=0.015)
    assert sizes.var() == pytest.approx(10 * 0.1 * 0.9, abs=0.05)
    assert np.bincount(np.concatenate(cohorts)) / 8000 == pytest.approx(0.1, abs=0.012)


def test_every_round_adds_its_own_noise_and_spends_epsilon_even_an_empty_one():
    settings = {"privacy": "gaussian:noise=2,clip=3,seeded=true", "per_round": 2, "rounds": 64}
    result = run(**pushing(*[[0.0] * 20000] * 20), **settings)
    assert (result.metrics["accepted"] == 0).sum() >= 4
    standardised = result.model.x.detach() / (2 * 3 / 2 * 8)
    assert standardised.std().item() == pytest.approx(1, abs=0.015)
    assert scipy.stats.kstest(standardised, "norm").pvalue > 0.01
    assert (result.metrics["epsilon"].diff()[1:] > 0).all()


def test_an_update_that_is_not_finite_does_not_stop_a_private_run():
    with pytest.warns(widefed.RunWarning, match="rejected"):
        result = run(**pushing((math.nan,)), privacy="gaussian:noise=1", rounds=2)
    assert result.summary["status"] == "finished"
    assert 0 < abs(result.model.x.item()) < math.inf


@pytest.mark.parametrize(
    ("rate", "noise", "rounds", "rdp", "pld"),
    [(0.01, 1.0, 1000, 2.101, 1.828), (0.1, 1.1, 100, 6.621, 5.913)],
)
def test_epsilon_has_its_reference_values(rate, noise, rounds, rdp, pld):
    assert Gaussian(noise).epsilon_after(rate, rounds) == pytest.approx(rdp, abs=1e-3)
    assert Gaussian(noise, accountant="pld").epsilon_after(rate, rounds) == pytest.approx(pld, abs=1e-3)


def test_without_sampling_epsilon_is_the_gaussian_mechanisms_exact_one():
    # Balle and Wang: δ = Φ(μ/2 − ε/μ) − e^ε·Φ(−μ/2 − ε/μ), and here μ = √4/2.
    def excess(epsilon):
        return (
            scipy.stats.norm.cdf(0.5 - epsilon)
            - math.exp(epsilon) * scipy.stats.norm.cdf(-0.5 - epsilon)
            - 1e-5
        )

    exact = scipy.optimize.brentq(excess, 0, 20)
    assert run(**pushing((1,)), privacy="gaussian:noise=2,accountant=pld", rounds=4).summary[
        "epsilon"
    ] == pytest.approx(exact, abs=1e-3)
    assert Gaussian(2).epsilon_after(1, 4) > exact


def test_a_run_reports_epsilon_for_its_own_sampling_rate(capfd, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    result = run(**pushing(*[(1,)] * 10), privacy="gaussian:noise=1.1", per_round=1, rounds=100)
    assert result.summary["epsilon"] == result.metrics["epsilon"].iloc[-1] == pytest.approx(6.621, abs=1e-3)
    assert result.summary["private"]
    assert "ε = 6.621, δ = 1e-05" in result.summary["privacy_statement"]
    assert (capfd.readouterr().err, logging.root.handlers) == ("", [])


@pytest.mark.parametrize(("accountant", "epsilon"), [("rdp", 6.621), ("pld", 5.913)])
def test_a_target_epsilon_gets_the_least_noise_that_meets_it(accountant, epsilon):
    chosen = Gaussian(epsilon=epsilon, accountant=accountant).calibrated(0.1, 100)
    assert chosen.noise == pytest.approx(1.1, abs=1.1e-3)
    assert chosen.epsilon_after(0.1, 100) <= epsilon


@pytest.mark.parametrize(
    "start", [run, lambda **job: widefed.sweep(vary={"seed": [0, 1]}, progress=False, **job)]
)
def test_a_run_cannot_be_extended_past_its_target(start, tmp_path):
    start(model="linear", privacy="gaussian:epsilon=3", rounds=3, out=tmp_path)
    widefed.resume(tmp_path)
    with pytest.raises(widefed.InputError, match="over the target of 3"):
        widefed.resume(tmp_path, rounds=4)
    widefed.resume(tmp_path)


def test_only_the_checkpoint_can_replay_a_private_run(tmp_path):
    first, copy = tmp_path / "first", tmp_path / "copy"
    result = run(model="linear", clients=50, per_round=10, privacy="gaussian:noise=1", rounds=4, out=first)
    again = widefed.run(first / "config.toml")
    assert (weights(result) - weights(again)).abs().mean() > 0.1
    secret = bytes(load_file(first / "checkpoint.safetensors")["run/secret"].tolist())
    assert len(secret) == 32
    for path in first.glob("*.*"):
        assert (
            secret in path.read_bytes() or secret.hex().encode() in path.read_bytes()
        ) == path.name.startswith("checkpoint")
    assert os.name != "posix" or (first / "checkpoint.safetensors").stat().st_mode & 0o077 == 0
    shutil.copytree(first, copy)
    widefed.resume(first, rounds=7)
    assert_same_run(first, [widefed.resume(copy, rounds=rounds) for rounds in (5, 7)][-1])


def test_a_seeded_run_repeats_and_is_labelled_not_private():
    first, second = (
        run(model="linear", privacy="gaussian:noise=1,seeded=true", per_round=3) for _ in range(2)
    )
    assert_same_model(first.model, second.model)
    assert not first.summary["private"]
    assert "not private" in first.summary["privacy_statement"]


def clinics(seed, rows, wards=("a", "b")):
    rng = np.random.default_rng(seed)
    columns = {
        "site": np.arange(rows) % 4,
        "age": rng.normal(50 + seed, 9, rows).round(1),
        "ward": np.resize(wards, rows),
    }
    return pd.DataFrame(columns).assign(ill=lambda table: np.where(table["age"] > 50, "yes", "no"))


TABLE = {"target": "ill", "client_column": "site", "privacy": "gaussian:noise=1,seeded=true"}


def test_nothing_of_a_tables_rows_reaches_the_model_but_through_the_mechanism(tmp_path):
    public = pd.DataFrame({"ward": ["b", "a", "c"], "ill": ["yes", "no", "unsure"], "age": [30, 50, 70]})
    tables = clinics(0, 80), clinics(7, 2400, ("a", "secret")).assign(extra=1.5)
    tables[1].loc[3, "age"] = math.nan
    results = [
        run(data=table, public=public, **TABLE, lr=0, out=tmp_path / str(k)) for k, table in enumerate(tables)
    ]
    assert results[0].settings == results[1].settings
    for name in ("model.safetensors", "preprocessing.json"):
        assert (tmp_path / "0" / name).read_bytes() == (tmp_path / "1" / name).read_bytes()
    saved = json.loads((tmp_path / "0" / "preprocessing.json").read_text())
    assert saved["inputs"]["columns"][1]["mean"] == 50
    assert saved["target"]["classes"] == ["no", "unsure", "yes"]


def test_classes_keep_their_meaning_under_the_public_numbering():
    public = pd.concat([clinics(1, 10), clinics(1, 1).assign(ill="maybe")])
    result = run(data=clinics(0, 400), public=public, **TABLE | {"privacy": "none"}, rounds=20)
    answers = widefed.predict(result, pd.DataFrame({"age": [30, 70], "ward": "a"}), progress=False)
    assert answers["prediction"].tolist() == ["no", "yes"]


def test_arrays_take_their_scaling_from_public_ones(tmp_path):
    np.savez(tmp_path / "data.npz", x=np.arange(80.0).reshape(40, 2), y=np.arange(40) % 2)
    np.savez(tmp_path / "public.npz", x=[[0.0, 0], [2, 8], [4, 4]], y=[0, 1, 2])
    result = run(
        data=tmp_path / "data.npz", public=tmp_path / "public.npz", clients=2, privacy="gaussian:noise=1"
    )
    assert (result.preprocessing.inputs.mean, result.summary["outputs"]) == ((2, 4), 3)


def test_a_layer_that_sets_itself_up_from_its_first_batch_sees_no_clients_rows():
    class Centred(nn.Linear):
        def forward(self, inputs):
            if not hasattr(self, "centre"):
                self.register_buffer("centre", inputs.mean(0))
            return super().forward(inputs - self.centre)

    assert not run(
        model=Centred(6, 3), data=random_clients([9, 9]), privacy="gaussian:noise=1"
    ).model.centre.any()


SAME = clinics(0, 40).assign(weight=np.arange(40) * 1.5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data": SAME, **TABLE}, "Give public"),
        ({"data": SAME, "public": SAME, **TABLE}, "kept apart"),
        (
            {"data": SAME, "public": SAME[:9].drop(columns="site"), **TABLE},
            "9 of the 9 rows in public are clients'",
        ),
        (
            {"data": SAME, "public": clinics(1, 9).assign(weight=2.5).replace("yes", "sick"), **TABLE},
            "has the class 'yes'",
        ),
        ({"data": SAME, "public": clinics(1, 9).assign(height=1.5), **TABLE}, "lacks columns.*'height'"),
        ({"data": random_clients([9, 9]), "model": "linear"}, "number of classes"),
        (
            {"data": random_clients([9, 9]), "model": nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 3))},
            "buffer '0.running_mean'.*GroupNorm",
        ),
        ({"privacy": "gaussian"}, "noise or a target epsilon"),
        ({"privacy": "gaussian:epsilon=1e-9,delta=1e-12"}, "No noise keeps"),
    ],
)
def test_what_would_leak_is_refused(settings, message):
    with pytest.raises(widefed.InputError, match=message):
        run(**{"privacy": "gaussian:noise=1"} | settings)


def test_one_clients_loss_does_not_decide_which_model_is_published():
    def overflowing(outputs, targets):
        """Training gets a gradient of −1. Scoring overflows once x has passed the target."""
        return (-outputs).mean() if outputs.requires_grad else (1 / (targets - outputs).relu()).mean()

    def published(limit):
        job = {"model": Point(), "loss": overflowing, "lr": 1, "batch_size": "full", "executor": "reference"}
        data = [holding(100.0, 100.0), holding(limit, limit)]
        return run(**job, data=data, test_share=0.5, rounds=6, privacy="gaussian:noise=0.01,seeded=true")

    with pytest.raises(widefed.Diverged, match="test loss was not finite") as caught:
        published(2.5)
    assert caught.value.result.model.x.item() == published(100.0).model.x.item() > 5
