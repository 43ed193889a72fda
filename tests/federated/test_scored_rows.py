"""Which of the training rows a run's last model is scored on."""

import pytest
import torch
from helpers import random_clients, run
from torch.nn import functional as F

CLIENTS = random_clients([3000, 1000, 0, 1])


@pytest.mark.parametrize(
    ("is_large", "steps", "scored"), [(False, 1, None), (True, 1, [750, 250, 0, 1]), (True, 400, None)]
)
def test_only_a_short_run_of_a_large_model_scores_a_sample(is_large, steps, scored, monkeypatch):
    if is_large:
        monkeypatch.setattr("widefed.federated.evaluation.LARGEST_WHOLE_SCORING", 1000)
    result = run(model="linear", data=CLIENTS, local_steps=steps, dtype="float64")
    assert list(result.clients["examples"]) == [3000, 1000, 0, 1]
    assert (
        list(result.clients["scored_examples"]) if "scored_examples" in result.clients else None
    ) == scored
    with torch.no_grad():
        losses = F.cross_entropy(result.model(CLIENTS[0][0]), CLIENTS[0][1], reduction="none")
    error = abs(result.clients["loss"][0] - losses.mean())
    assert 0 < error < 3 * losses.std() / 750**0.5 if scored else error < 1e-12
