"""A large model's clients reply one at a time, from the memory of their slots where its layout allows."""

import pytest
from helpers import assert_agrees_with_reference, random_clients, seeded
from torch import nn

from widefed.engine import weight_memory
from widefed.engine.stacked.slots import Slots


@pytest.mark.parametrize(("channels", "is_in_place"), [(8, True), (6, False)])
def test_clients_that_reply_one_at_a_time_agree_with_the_reference(
    compiler, monkeypatch, channels, is_in_place
):
    copies, flat_weights = [], Slots.flat_weights
    monkeypatch.setattr(weight_memory, "LARGE_MODEL_BYTES", 0)
    monkeypatch.setattr(Slots, "flat_weights", lambda *call: copies.append(1) or flat_weights(*call))
    model = seeded(lambda: nn.Sequential(nn.Conv2d(2, channels, 2), nn.Flatten(), nn.Linear(4 * channels, 3)))
    data = random_clients([4, 8, 4, 12, 8], (2, 3, 3))
    assert_agrees_with_reference(model=model, data=data, batch_size=4, algorithm="scaffold", chunk_size=3)
    assert bool(copies) != is_in_place
