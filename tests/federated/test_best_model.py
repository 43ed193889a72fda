"""keep=best, patience and held-out clients, against the models that a callback saw."""

import itertools

import pytest
import torch
from helpers import (
    Point,
    assert_same_metrics,
    assert_same_model,
    half_square,
    holding,
    random_clients,
    run,
    seeded,
)
from sklearn.metrics import f1_score
from torch import nn
from torch.nn import functional as F

import widefed
from widefed.report import run_text
from widefed.studies.sweep.conclusions import paper_table

pytestmark = pytest.mark.usefixtures("without_reports")

OBJECTS = {
    "model": seeded(lambda: nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Linear(16, 3)).double()),
    "data": random_clients([40, 40, 40]),
    "test": random_clients([50], seed=1)[0],
}
# The labels are random, so the validation scores rise and fall.
JOB = {**OBJECTS, "validation": 0.3, "lr": 0.3, "rounds": 9, "executor": "reference"}


def best_of(metrics, prefix=""):
    scores = [f"{prefix}validation_accuracy", f"{prefix}validation_loss"]
    return int(metrics.sort_values(scores, ascending=[False, True])["round"].iloc[0])


def assert_same_result(first, second):
    assert_same_model(first.model, second.model)
    assert_same_metrics(first.metrics, second.metrics)
    assert first.clients.equals(second.clients)
    for key in ("best_round", "stopped_by", "test_loss", "validation_loss"):
        assert first.summary.get(key) == second.summary.get(key)


@pytest.mark.parametrize("changes", [{"executor": "auto", "metrics": "f1"}, {"finetune": 1}])
def test_the_result_is_that_of_a_run_that_ends_at_the_best_round(changes):
    job = JOB | changes
    result = run(**job, keep="best")
    best = best_of(result.metrics)
    assert result.summary["best_round"] == best < 9
    assert best != result.metrics["test_accuracy"].idxmax() + 1
    short = run(**job | {"rounds": best})
    assert_same_model(result.model, short.model)
    assert result.clients.equals(short.clients)
    for key in filter(lambda key: key.endswith(("_loss", "_accuracy", "_f1")), short.summary):
        assert result.summary[key] == short.summary[key]
    assert result.metrics["test_loss"].equals(run(**job).metrics["test_loss"])
    assert run_text.headline(result)["Test loss"] == run_text.headline(short)["Test loss"]


def test_without_an_accuracy_the_loss_decides_and_the_last_round_counts():
    """x goes from 0 to 1 by halves, so the last round is best, although eval_every leaves it out."""
    job = {"model": Point(), "loss": half_square, "data": [holding(1.0, 1.0)], "lr": 0.5, "validation": 0.5}
    result = run(**job, rounds=5, eval_every=2, keep="best", executor="reference")
    assert (result.summary["best_round"], result.model.x.item()) == (5, 1 - 0.5**5)


@pytest.mark.parametrize(("changes", "every"), [({}, 1), ({"eval_every": 2}, 2), ({"algorithm": "ditto"}, 1)])
def test_patience_counts_evaluations(changes, every):
    job, prefix = JOB | changes | {"rounds": 16}, "personal_" if "algorithm" in changes else ""
    whole = run(**job).metrics

    def last_gain(rows):
        return max(best_of(rows, prefix), rows[f"{prefix}validation_loss"].idxmin() + 1)

    ends = (end for end in itertools.count(every, every) if end - last_gain(whole.head(end)) == 2 * every)
    result = run(**job, patience=2)
    assert len(result.metrics) == next(ends) < 16
    assert result.summary["test_loss"] == result.metrics["test_loss"].iloc[-1]
    assert "2 evaluations brought no gain" in run_text.cautions(result)[0]


def test_a_falling_loss_is_a_gain_although_the_accuracy_falls():
    class Falling(widefed.Callback):
        def on_evaluate(self, run, state, metrics):
            metrics["validation_loss"] = metrics["validation_accuracy"] = 1 / min(metrics["round"], 4)

    result = run(**JOB, keep="best", patience=2, callbacks=[Falling()])
    assert (result.summary["best_round"], len(result.metrics)) == (1, 6)


@pytest.mark.parametrize("changes", [{"eval_every": 2}, {"patience": 3}])
def test_extending_a_run_round_by_round_equals_one_run(tmp_path, changes):
    job = JOB | changes | {"keep": "best"}
    run(**job | {"rounds": 1}, out=tmp_path)
    for rounds in (3, 8, 12, 13):
        resumed = widefed.resume(tmp_path, rounds=rounds, progress=False, **OBJECTS)
    straight = run(**job | {"rounds": 13})
    assert straight.summary["best_round"] < len(straight.metrics)
    assert (len(straight.metrics) < 12) == ("patience" in changes)
    assert_same_result(resumed, straight)
    assert_same_model(widefed.load(tmp_path, model=OBJECTS["model"]).model, straight.model)


def test_a_diverged_run_keeps_its_best_model():
    """The error grows by a factor of 1e50 in each round, so the first is best."""
    job = {"model": Point(), "loss": half_square, "data": [holding(1.0, 1.0)], "validation": 0.5}
    with pytest.raises(widefed.Diverged, match=r"in round 4.*keeps the model from round 1\.$") as caught:
        run(**job, lr=1e50, rounds=9, keep="best", executor="reference")
    assert caught.value.result.model.x.item() == 1e50
    assert caught.value.result.summary["best_round"] == 1


def test_a_sweep_reports_each_runs_best_round_and_resumes(tmp_path):
    job = JOB | {"keep": "best", "patience": 2, "metrics": "f1", "per_round": "all", "progress": False}
    sweep = widefed.sweep(vary={"seed": [0, 1]}, out=tmp_path, **job)
    again = widefed.resume(tmp_path, progress=False, **OBJECTS)
    alone = [run(**job, seed=seed) for seed in (0, 1)]
    for position, result in enumerate(alone):
        assert_same_model(again.results[position].model, result.model)
    for each in (sweep, again):
        assert each.runs["best_round"].tolist() == [result.summary["best_round"] for result in alone]
        assert each.table["test_f1"][0] == pytest.approx(sum(one.summary["test_f1"] for one in alone) / 2)
    assert "Test F1" in (tmp_path / "table.md").read_text(encoding="utf-8")
    assert "best round on its validation rows" in paper_table(sweep).caption
    assert "last round" not in paper_table(sweep).caption


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"keep": "best", "validation": 0}, "never on test rows.*Set validation"),
        ({"patience": 2, "validation": 0}, "patience judges"),
        ({"patience": 2, "privacy": "gaussian:noise=1"}, "ε does not cover"),
        ({"keep": "best", "algorithm": "fedbn"}, "personal models"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(widefed.InputError, match=message):
        run(**JOB | changes)


@pytest.mark.parametrize("has_test_set", [False, True])
def test_unseen_clients_are_scored_apart(has_test_set):
    data = dict(zip("abcd", random_clients([20, 30, 40, 50]), strict=True))
    changes = {"data": data, "rounds": 2} | ({} if has_test_set else {"test": None})
    result = run(**JOB | changes, test_clients=0.5, metrics="f1")
    unseen = [data[name] for name in sorted(data.keys() - set(result.clients["client"]))]
    inputs, labels = map(torch.cat, zip(*unseen, strict=True))
    summary, logits = result.summary, result.model.eval()(inputs).detach()
    assert (summary["unseen_clients"], summary["unseen_examples"]) == (2, len(labels))
    assert summary["unseen_loss"] == pytest.approx(F.cross_entropy(logits, labels).item())
    assert summary["unseen_f1"] == pytest.approx(f1_score(labels, logits.argmax(1), average="macro"))
    assert (summary["test_loss"] != summary["unseen_loss"]) == has_test_set
    assert ("Unseen F1" in run_text.headline(result)) == has_test_set


def test_changing_the_frozen_weights_of_a_callbacks_model_leaves_the_run_alone():
    model = seeded(lambda: nn.Sequential(nn.Linear(6, 6).requires_grad_(False), nn.Linear(6, 3)).double())
    job = JOB | {"model": model, "rounds": 2}
    changed = run(**job, callbacks=[lambda r: r.model[0].weight.zero_()])
    torch.testing.assert_close(changed.model.state_dict(), run(**job).model.state_dict(), rtol=0, atol=0)
