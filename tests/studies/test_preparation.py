"""What the runs of a study share, and that sharing changes no result."""

import pytest
import torch
from helpers import random_clients, seeded
from torch import nn

import widefed
from widefed.setup import prepare
from widefed.studies.sweep import study

JOB = {
    "model": seeded(lambda: nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Linear(4, 3)).double()),
    "data": random_clients([12, 16]),
    **{"rounds": 2, "executor": "reference", "progress": False},
}
VARY = {"batch_size": [4, 8], "lr": [0.05, 0.2], "seed": [0, 1]}


def counting(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args, **kwargs: calls.append(1) or function(*args, **kwargs))
    return calls


@pytest.mark.parametrize("has_room", [True, False])
def test_runs_that_share_their_preparation_equal_the_same_runs_alone(monkeypatch, has_room):
    if not has_room:
        monkeypatch.setattr(study, "CACHE_BYTES", 0)
    models, engines = (
        counting(monkeypatch, prepare, "validate_model"),
        counting(monkeypatch, study, "engine_for"),
    )
    sweep = widefed.sweep(vary=VARY, **JOB)
    assert len(engines) == (2 if has_room else 3)
    assert len(models) == 4 if has_room else len(models) > 4
    for point, result in zip(sweep.runs[list(VARY)].to_dict("records"), sweep.results, strict=True):
        alone = widefed.run(**JOB, **point)
        assert result.settings == alone.settings
        torch.testing.assert_close(result.model.state_dict(), alone.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("lr", "message"), [(0, "lr must be above 0"), (1e39, "too large")])
def test_a_later_learning_rate_is_still_checked(lr, message):
    with pytest.raises(widefed.InputError, match=message):
        widefed.sweep(vary={"lr": [0.1, lr]}, model="linear", algorithm="scaffold", progress=False)
