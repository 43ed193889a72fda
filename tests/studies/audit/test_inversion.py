"""Gradient inversion of runs' own updates, against the rows that the test itself wrote or loaded."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import seeded
from sklearn.datasets import load_digits
from torch import nn

from widefed.api.arguments import split_objects
from widefed.config.settings import read_settings
from widefed.report.page import Report, write_page
from widefed.reporter import Reporter
from widefed.setup.data_provider import DataProvider
from widefed.setup.prepare import prepare
from widefed.studies.audit.inversion import study
from widefed.studies.audit.inversion.report import sections
from widefed.studies.audit.inversion.result import InversionOptions

PRIVATE = "dp-sgd:noise=1,clip=1"


def inverted(iterations=30, compare=False, restarts=1, **settings):
    given, objects = split_objects({"data": "digits", "model": "mlp1", "device": "cpu", **settings})
    experiment = prepare(read_settings(given), objects, DataProvider(objects, Reporter()))
    options = InversionOptions(iterations=iterations, compare=compare, restarts=restarts)
    return study.invert(experiment, options, Reporter())


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"optimizer": "sgd:momentum=0.9", "weight_decay": 0.1, "algorithm": "fednova"},
        {"privacy": "gaussian:noise=1,clip=0.01"},
        {"batch_size": 6},
    ],
)
def test_a_dense_first_layer_gives_the_images_exactly(settings):
    inversion = inverted(100, **{"batch_size": 1, **settings})
    case, digits = inversion.headline, load_digits()
    errors = np.abs(case.reconstructions.reshape(-1, 1, 64) - digits.data / 16).max(-1)
    assert (case.method, case.leaks) == ("exact", True)
    assert errors.min(1).max() < 1e-3
    assert len(set(errors.argmin(1))) == len(errors) >= 4
    assert case.inferred_labels.tolist() == digits.target[errors.argmin(1)].tolist()
    assert any("trusted" in note for note in inversion.notes) == ("privacy" in settings)


def test_dp_sgd_leaves_no_more_than_a_blind_guess():
    inversion = inverted(batch_size=1, privacy=PRIVATE)
    case = inversion.headline
    squares = np.square(case.originals - case.reconstructions).mean((1, 2, 3))
    assert case.psnr == pytest.approx(np.mean(-10 * np.log10(squares)))
    assert case.psnr < case.blind_psnr < 15
    assert (case.leaks, inversion.without_privacy.psnr) == (False, 100)
    assert "Without privacy it was" in inversion.verdict()
    np.testing.assert_array_equal(inverted(batch_size=1, privacy=PRIVATE).headline.psnrs, case.psnrs)


def test_the_reconstruction_has_nothing_but_the_update(monkeypatch):
    real = study.client_updates
    monkeypatch.setattr(study, "client_updates", lambda *arguments: real(*arguments).roll(1, 0))
    case = inverted(batch_size=1).headline
    np.testing.assert_allclose(case.reconstructions, np.roll(case.originals, 1, 0), atol=1e-4)


def test_the_server_takes_no_scale_from_the_rows_that_it_attacks():
    inputs, labels = seeded(lambda: torch.randn(6, 3)), torch.arange(6) % 2
    job = {"model": "linear", "clients": 1, "batch_size": 1}
    first = inverted(2, data=(inputs, labels), **job)
    attacked = (first.form.decode(inputs)[:, None] == first.headline.originals).all(2).any(1)
    assert attacked.sum() == 3
    second = inverted(2, data=(inputs + 9 * torch.from_numpy(attacked)[:, None], labels), **job)
    assert first.form.domain.centre.equal(second.form.domain.centre)
    assert first.form.domain.scale.equal(second.form.domain.scale)


def test_a_row_that_is_guessed_by_chance_is_no_leak():
    rng = np.random.default_rng(0)
    table, public = (pd.DataFrame(rng.choice(["a", "b"], (n, 4)), columns=list("wxyz")) for n in (200, 9))
    job = {"data": table, "target": "z", "clients": 1, "model": "linear", "batch_size": 1}
    found = [inverted(2, **job, public=public, privacy="dp-sgd:noise=1000", seed=k) for k in range(12)]
    assert any(each.headline.psnr > each.headline.blind_psnr + 3 for each in found)
    assert not any(each.headline.leaks for each in found)
    assert all(each.without_privacy.leaks for each in found)


def test_the_verdict_gives_the_ground_of_a_leak_and_says_what_was_attacked():
    found = inverted(2, batch_size=1, local_steps=7)
    assert "The run's own take up to 7 steps" in found.verdict()
    assert "The run's own" not in replace(found, run_steps=1).verdict()
    case = replace(found.headline, method="optimisation", blind_psnrs=np.full(4, 10.0))
    for psnrs, words in (([30] * 4, "error was 10% of the guess's"), ([5, 5, 5, 30], "some of a client's")):
        assert words in replace(found, cases=[replace(case, psnrs=np.array(psnrs))]).verdict()


def test_a_convolutional_network_is_inverted_by_optimisation():
    layers = seeded(lambda: (nn.Conv2d(1, 16, 3, padding=1), nn.Linear(256, 10)))
    model = nn.Sequential(layers[0], nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.25), nn.Flatten(), layers[1])
    case = inverted(100, restarts=2, model=model, batch_size=1).headline
    assert case.method == "optimisation"
    assert case.psnr > case.blind_psnr + 10


@pytest.mark.parametrize("settings", [{"optimizer": "adam"}, {"compress": "topk:fraction=0.05"}])
def test_signs_and_sparse_updates_leak_but_are_not_exact(settings):
    case = inverted(100, batch_size=1, **settings).headline
    assert case.blind_psnr + 3 < case.psnr < 60


@pytest.mark.parametrize(("target", "batch_size"), [("ill", 4), ("cost", 1)])
def test_a_table_comes_back_in_its_own_units(target, batch_size, tmp_path):
    rng, count = np.random.default_rng(0), 60
    columns = {
        "city": rng.choice(["Oslo", "<b>Lima"], count),
        "smokes": rng.choice(["true", "false"], count),
        "born": (np.datetime64("1960-01-01") + rng.integers(9000, size=count)).astype(str),
        "weight": np.where(rng.random(count) < 0.3, "", rng.normal(70, 9, count).round(1).astype(str)),
    }
    targets = {"ill": rng.choice(["a", "b"], count), "cost": rng.normal(size=count)}
    pd.DataFrame({**columns, target: targets[target]}).to_csv(tmp_path / "rows.csv", index=False)
    inversion = inverted(200, data=tmp_path / "rows.csv", target=target, clients=2, batch_size=batch_size)
    rows = {tuple(cell or "(missing)" for cell in row) for row in zip(*columns.values(), strict=True)}
    found = {tuple(inversion.form.texts(row)) for row in inversion.headline.reconstructions}
    assert len(found & rows) == 4
    assert inversion.headline.blind_recovered < inversion.headline.recovered == 1
    listing = list(sections(inversion))[1].table
    assert [line[0] for line in listing.rows] == [*columns, *(["ill"] if target == "ill" else [])]
    assert all(line[2] == f"{line[1]} ✓" for line in listing.rows)


def test_the_cases_change_one_thing_each_and_are_all_shown():
    inversion = inverted(2, compare=True, batch_size=2)
    summary = json.loads(json.dumps(inversion.as_json(), allow_nan=False))
    cases = [(each["batch_size"], each["local_steps"], each["privacy"]) for each in summary["cases"]]
    assert cases == [(2, 1, "none"), (1, 1, "none"), (8, 1, "none"), (2, 5, "none"), (2, 1, PRIVATE)]
    assert len(list(sections(inversion))[1].figures) == len(cases)


def test_a_large_private_batch_is_set_beside_a_smaller_one_that_leaks():
    inversion = inverted(40, compare=True, privacy=PRIVATE, batch_size=200, clients=2, algorithm="fedsgd")
    cases = {(case.batch_size, case.privacy): case.leaks for case in inversion.cases}
    assert list(cases) == [
        (128, PRIVATE),
        (128, "none"),
        (1, "none"),
        (32, "none"),
        (1, PRIVATE),
        (32, PRIVATE),
    ]
    assert cases[1, "none"]
    assert "With the run's privacy, that batch did not leak" in inversion.verdict()


def test_batch_norm_has_no_case_with_dp_sgd_and_arrays_are_drawn(tmp_path):
    data = seeded(lambda: (torch.randn(20, 3), torch.randint(2, (20,))))
    model = seeded(lambda: nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 2)))
    inversion = inverted(2, compare=True, data=data, model=model, clients=1, algorithm="fedsgd")
    assert [(case.batch_size, case.privacy) for case in inversion.cases] == [(10, "none"), (1, "none")]
    assert any("no case with dp-sgd" in note for note in inversion.notes)
    assert any("up to 20 rows" in note for note in inversion.notes)
    write_page(tmp_path / "report.html", Report("", "", "", lambda: sections(inversion)))
    assert (tmp_path / "figures" / "inversion-2.png").exists()


class Undifferentiable(nn.Linear):
    def forward(self, inputs):
        return super().forward(torch.from_numpy(inputs.numpy()))


@pytest.mark.parametrize(
    ("inputs", "model", "reason"),
    [
        (torch.arange(24).view(8, 3), "lstm", "tokens"),
        (torch.ones(8, 3).cumsum(0), Undifferentiable(3, 2), "could not be simulated"),
    ],
)
def test_what_cannot_be_inverted_gets_a_reason(inputs, model, reason):
    inversion = inverted(data=(inputs, torch.arange(8) % 2), model=model, clients=1)
    assert reason in inversion.verdict()
    assert inversion.as_json()["psnr"] is None
