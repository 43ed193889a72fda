"""What the writer of a run's folder does at each checkpoint."""

import torch
from helpers import run

from widefed.federated.run import Run


def test_checkpoints_do_not_call_the_users_augmentation(tmp_path, monkeypatch):
    data, calls = [(torch.ones(4, 1, 4, 4), torch.tensor([0, 1, 0, 1]))], []

    def augment(images):
        calls[-1] += 1
        return -images

    monkeypatch.setattr("widefed.federated.checkpoint_schedule.SHORTEST_INTERVAL_SECONDS", 1e9)
    for every_round in (False, True):
        calls.append(0)
        monkeypatch.setattr(Run, "checkpoints_every_round", every_round)
        out = tmp_path / str(every_round)
        run(data=data, model="linear", augment=augment, rounds=3, executor="reference", out=out)
    assert calls[0] == calls[1] > 0
