"""Further metrics and callbacks in a comparison."""

import pytest
import torch
from helpers import random_clients, seeded
from torch import nn

import widefed

pytestmark = pytest.mark.usefixtures("without_reports")

JOB = {
    "model": seeded(lambda: nn.Linear(6, 3).double()),
    "data": random_clients([100, 100]),
    **{"rounds": 2, "seeds": 2, "test_share": 0.5, "finetune": 0, "executor": "reference", "progress": False},
}


def test_a_function_gets_the_score_and_the_interval_of_the_same_built_in_one(tmp_path):
    metrics = ["f1", {"hits": lambda outputs, targets: (outputs.argmax(1) == targets).double().mean()}]
    rounds = []
    result = widefed.compare(
        **JOB, metrics=metrics, callbacks=[lambda r: rounds.append(r.round)], out=tmp_path
    )
    assert rounds == [1, 1, 2, 2]
    for way in ("federated", "pooled", "local", "federated_minus_local"):
        scores = result.summary[way]
        assert scores["own_hits"] == pytest.approx(scores["own_accuracy"])
        # The jackknife and the delta method agree to first order.
        assert scores["test_hits_margin"] == pytest.approx(scores["test_accuracy_margin"], rel=0.05)
    f1 = sum(each.summary["test_f1"] for each in result.results) / 2
    assert result.summary["federated"]["test_f1"] == pytest.approx(f1)
    assert "F1, own rows" in (tmp_path / "table.md").read_text(encoding="utf-8")


def test_studies_take_an_optimisers_class():
    by_class, by_name = (widefed.compare(**JOB, optimizer=each) for each in (torch.optim.RMSprop, "rmsprop"))
    assert by_class.scores.equals(by_name.scores)
    job = {key: JOB[key] for key in ("model", "data", "rounds", "executor", "progress")}
    advice = widefed.advise(**job, optimizer=torch.optim.RMSprop, local_steps=1, algorithm="fedavg")
    assert set(advice.pilot["lr"]) >= {0.002, 0.01, 0.1}


def test_what_would_make_the_ways_unequal_or_do_nothing_is_refused():
    with pytest.raises(widefed.InputError, match="Leave out keep and patience"):
        widefed.compare(**JOB, keep="best", validation=0.2)
    with pytest.raises(widefed.InputError, match="advise takes no callbacks"):
        widefed.advise(callbacks=[print])
