"""A wide LSTM in the stack, as oneDNN's fused layer."""

import pytest
import torch
from helpers import assert_same_model, random_clients, run, seeded
from torch import nn

from widefed.compiler import recurrent


class Net(nn.Module):
    def __init__(self, frozen=False, **options):
        super().__init__()
        self.first, self.lstm = nn.Linear(2, 3), nn.LSTM(3, 128, batch_first=True, **options)
        self.lstm.requires_grad_(not frozen)
        self.head = nn.Linear(128, 3)

    def forward(self, x):
        outputs, (_, cells) = self.lstm(self.first(x))
        return self.head(outputs[:, -1, :128] + cells[0])


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize(
    "options", [{}, {"num_layers": 2, "bidirectional": True}, {"bias": False}, {"frozen": True}]
)
def test_it_trains_as_on_the_reference_executor(options, monkeypatch):
    stacked, forward = [], recurrent.forward_for_training
    monkeypatch.setattr(recurrent, "forward_for_training", lambda *args: stacked.append(1) or forward(*args))
    data = [(x.float(), y) for x, y in random_clients([12, 12, 7], shape=(4, 2))]
    job = {"model": seeded(lambda: Net(**options)), "data": data, "batch_size": 2, "rounds": 2, "lr": 0.1}
    batched, reference = run(**job), run(**job, executor="reference")
    assert stacked
    assert (batched.summary["executor"], batched.summary["fallbacks"]) == ("batched", [])
    assert_same_model(batched.model, reference.model, 1e-5)
    assert (batched.model.first.weight - job["model"].first.weight).abs().max() > 1e-3
