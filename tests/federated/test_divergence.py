"""Runs whose weights stay finite while their loss does not, and losses that the data leave undefined."""

import json
import math

import pytest
import torch
from helpers import Point, assert_same_model, holding, random_clients, run, slope
from torch import nn

import widefed
from widefed.cli.app import execute
from widefed.report.run_text import cautions
from widefed.studies.sweep.conclusions import cautions as sweep_cautions

pytestmark = pytest.mark.usefixtures("without_reports")

BROKEN = {"model": "mlp2", "partition": "shards", "lr": 2, "rounds": 20}


class Cliff(Point):
    """In evaluation, it outputs NaN once x is past the edge."""

    def __init__(self, edge=3.5):
        super().__init__()
        self.edge = edge

    def forward(self, inputs):
        outputs = super().forward(inputs)
        return outputs if self.training else outputs + 0 * (self.edge - self.x).sqrt()


def walking(**settings):
    """x is 1 after the first round, 2 after the second, and so on."""
    job = {"model": Cliff(), "data": [holding(-1, -1, -1, -1)] * 2, "loss": slope, "lr": 1}
    return job | {"batch_size": "full", "executor": "reference", "rounds": 9} | settings


def diverged(**settings):
    with pytest.raises(widefed.Diverged) as caught:
        run(**settings)
    return caught.value.result


def test_the_command_exits_1_and_keeps_a_model_with_a_finite_test_loss(tmp_path, capsys):
    flags = [f"--{key}={value}" for key, value in BROKEN.items()]
    assert execute(["run", *flags, "--out", str(tmp_path)]) == 1
    assert "the test loss was not finite" in capsys.readouterr().err
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["status"] == "diverged"
    assert math.isfinite(summary["test_loss"])


@pytest.mark.parametrize(
    ("settings", "kept", "said"),
    [
        ({"test": holding(1)}, 3, "in round 4: the test loss was not finite"),
        ({"validation": 0.5}, 3, "in round 4: the validation loss was not finite"),
        ({"test": holding(1), "eval_every": 2}, 3, "in round 4: the test loss"),
        ({"test": holding(1), "eval_every": 3}, 3, "by round 5: the test loss"),
        ({"test": holding(1), "eval_every": 3, "algorithm": "scaffold"}, 3, "by round 5: the test loss"),
        ({"test": holding(1), "eval_every": 3, "algorithm": "ditto"}, 3, "by round 5: the test loss"),
        ({"test": holding(1), "eval_every": 50}, 0, "by round 9: the test loss"),
        ({"test": holding(1), "eval_every": 50, "rounds": 4}, 3, "in round 4: the test loss"),
        ({"rounds": 4}, 3, "in round 4: the training loss was not finite"),
        ({}, 0, "by round 9: the training loss"),
    ],
)
def test_it_keeps_the_last_model_known_to_be_finite_and_resumes_to_the_same(settings, kept, said, tmp_path):
    job = walking(**settings)
    result = diverged(**job, out=tmp_path)
    objects = {key: job[key] for key in ("model", "data", "test", "loss") if key in job}
    with pytest.raises(widefed.Diverged) as resumed:
        widefed.resume(tmp_path, rounds=20, progress=False, **objects)
    for each in (result, resumed.value.result, widefed.load(tmp_path, model=Cliff())):
        assert (each.summary["status"], each.summary["rounds"], len(each.metrics)) == ("diverged", kept, kept)
        assert each.model.x.item() == pytest.approx(kept)
        assert each.clients["loss"].tolist() == pytest.approx([-kept] * 2)
        assert said in each.summary["failure"]
        assert (f"from round {kept}." if kept else "starting model.") in each.summary["failure"]


def test_a_run_whose_updates_overflow_later_still_keeps_a_model_with_a_finite_loss():
    def loss(outputs, targets):
        return slope(outputs + 0 * (5.5 - outputs).sqrt(), targets)

    result = diverged(**walking(test=holding(1), loss=loss, eval_every=3, model=Cliff(3.5), rounds=9))
    assert result.model.x.item() == 3
    result = diverged(**walking(test=holding(1), loss=loss, eval_every=4, model=Cliff(4.5), rounds=9))
    assert (result.model.x.item(), result.summary["test_loss"]) == (4, 4)


def test_a_loss_that_ends_astronomically_large_has_diverged_but_one_that_came_down_has_not():
    # Each round at the rate 1001 multiplies x by −1000.
    job = {"model": Point(1.0), "data": [holding(0)], "loss": lambda out, y: (out - y).square().mean() / 2}
    for more, name in (({}, "training"), ({"test": holding(0)}, "test")):
        result = diverged(**job, **more, lr=1001, rounds=3)
        assert f"the {name} loss grew from 0.5 to 5e+17" in result.summary["failure"]
        assert len(result.metrics) == 3
    calmed = run(**job, test=holding(0), lr=1e6, lr_schedule="exponential:decay=1e-6", rounds=2)
    assert calmed.metrics["test_loss"].tolist() == pytest.approx([5e11, 0], rel=1e-4, abs=1e-6)
    assert run(**job | {"data": [holding(1e8)]}, lr=0.01).summary["status"] == "finished"


@pytest.mark.filterwarnings("ignore::widefed.RunWarning")
def test_a_model_that_gives_nan_from_the_start_is_blamed_and_not_the_learning_rate():
    failure = diverged(**walking(model=Cliff(-1), test=holding(1))).summary["failure"]
    assert "gives NaN in evaluation mode" in failure


@pytest.mark.parametrize("eval_every", [1, 2, 9])
@pytest.mark.parametrize("fault", ["hold NaN", "ignores every label"])
def test_a_test_loss_that_the_data_leave_undefined_is_no_divergence(fault, eval_every, recwarn):
    *data, (inputs, labels) = random_clients([8, 8, 6])
    if fault == "hold NaN":
        inputs[4, 0] = math.nan
    else:
        labels[:] = -100
    job = {"model": nn.Linear(6, 3), "data": data, "rounds": 3, "eval_every": eval_every}
    result = run(**job, test=(inputs, labels))
    assert result.summary["status"] == "finished"
    assert_same_model(result.model, run(**job).model)
    assert [fault in each for each in cautions(result)] == [True]
    assert [fault in str(each.message) for each in recwarn] == ([True] if eval_every < 9 else [])
    swept = widefed.sweep(**job, test=(inputs, labels), vary={"seed": [0, 1]}, progress=False)
    assert [fault in each for each in sweep_cautions(swept)] == [True]


@pytest.mark.filterwarnings("ignore::widefed.RunWarning")
def test_a_bad_test_row_does_not_hide_a_real_divergence():
    assert "training loss" in diverged(**walking(test=holding(math.nan))).summary["failure"]


def test_a_sweep_marks_it_and_resumes_with_it(tmp_path):
    job = {**BROKEN, "rounds": 6, "eval_every": 4}
    del job["lr"]
    result = widefed.sweep(**job, vary={"lr": [0.05, 2]}, progress=False, out=tmp_path)
    for each in (result, widefed.resume(tmp_path, rounds=8, progress=False)):
        assert each.runs["status"].tolist() == ["finished", "diverged"]
        assert math.isfinite(each.results[1].summary["test_loss"])


def comparing(*pulls, **settings):
    data = {f"site {k}": holding(*[-pull] * 10) for k, pull in enumerate(pulls)}
    return widefed.compare(**walking(data=data, rounds=3, **settings), seeds=1, tune=False, progress=False)


def test_a_comparison_leaves_out_a_client_whose_own_model_has_no_finite_loss():
    summary = comparing(0.1, 0.1, 2).summary
    assert [each["client"] for each in summary["clients"]] == ["site 0", "site 1"]
    assert any("alone diverged for 'site 2'" in each for each in summary["cautions"])


def test_a_comparison_stops_if_the_federated_or_the_pooled_model_has_none():
    with pytest.raises(widefed.Diverged, match=r"Federated, seed 0.*test loss"):
        comparing(2, 2, 2)
    with pytest.raises(widefed.Diverged, match=r"Pooled, seed 0.*test loss"):
        comparing(0.1, 0.1, 9, aggregate="median")


def test_the_advisor_calls_a_rate_whose_loss_explodes_diverged():
    advice = widefed.advise(data="quadratic", lr=30, local_steps=1, rounds=20, progress=False)
    assert advice.pilot.query("search == 'given'")["loss"].isna().all()
    assert "is too high: the pilot diverged" in advice.reasons


def test_the_advisor_names_rows_that_have_no_loss():
    data = [(inputs, torch.full_like(labels, -100)) for inputs, labels in random_clients([20, 20])]
    with pytest.raises(widefed.InputError, match="ignores every label"):
        widefed.advise(model=nn.Linear(6, 3), data=data, rounds=5, progress=False)
