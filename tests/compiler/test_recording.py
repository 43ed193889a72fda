"""Replaying a recorded step on the CPU."""

import torch

from widefed.compiler.cpu.recording import RecordedStep


def test_a_replay_follows_temporaries_through_views_lists_keywords_and_several_results():
    inputs, total = torch.arange(6.0).view(2, 3), torch.zeros(2)

    def step():
        doubled, squares = inputs * 2, torch.empty_like(inputs)
        torch.mul(doubled, doubled, out=squares)
        largest, _ = torch.cat([doubled.T[1:].T, -squares], 1).max(1)
        total.add_(largest + squares[:, 0], alpha=0.5)

    replay = RecordedStep(step)
    assert total.tolist() == [2, 23]
    inputs += 1
    replay()
    assert total.tolist() == [2 + 5, 23 + 38]
