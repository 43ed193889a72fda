"""Evaluation by compiled programs, against the module itself."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_agrees_with_reference, random_clients
from torch import nn

import widefed
from widefed.compiler.cpu.targets import native_target

pytestmark = pytest.mark.skipif(not native_target(), reason="widefed has no kernels for this machine")


class MeanOfTokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(30, 6), nn.Linear(6, 3)

    def forward(self, input_ids, attention_mask):
        vectors = self.embed(input_ids).tanh()
        if attention_mask.all():
            return self.out(vectors.mean(1))
        return self.out((vectors * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True))


def texts(count):
    lengths = torch.cat([torch.full([count // 4], 40), torch.randint(1, 41, [count - count // 4])])
    mask = (torch.arange(40) < lengths[torch.randperm(count), None]).long()
    return {"input_ids": torch.randint(30, (count, 40)) * mask, "attention_mask": mask}, torch.randint(
        3, [count]
    )


def test_texts_of_every_width_and_branch_get_the_modules_outputs(monkeypatch):
    from widefed.engine.compiled import outputs

    monkeypatch.setattr("widefed.engine.evaluation.BYTES_TO_REPAY_COMPILING", 0)
    monkeypatch.setattr("widefed.engine.evaluation.MAX_COMPILED_ROWS", 4)
    compiled, compile_pass = [], outputs.CompiledForward

    def recorded(learner, model, sample, *others):
        compiled.append((sample["attention_mask"].shape[1], bool(sample["attention_mask"].all())))
        return compile_pass(learner, model, sample, *others)

    monkeypatch.setattr(outputs, "CompiledForward", recorded)
    torch.manual_seed(0)
    inputs, labels = test = texts(203)
    result = widefed.run(
        model=MeanOfTokens(), data=[texts(8), texts(8)], test=test, rounds=1, dtype="float64"
    )
    assert result.summary["fallbacks"] == []
    assert {(40, True), (40, False), (16, False)} <= set(compiled)
    expected = F.cross_entropy(result.model(**inputs), labels).item()
    assert np.isclose(result.metrics["test_loss"].iloc[-1], expected, rtol=1e-12)


def test_a_constant_may_move_in_memory_between_rounds():
    shift, others = torch.randn(6, dtype=torch.float64), []

    class Shifted(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs + shift)

    def move(_round):
        shift.share_memory_()
        others.extend(torch.full_like(shift, 7) for _ in range(100))  # One takes the memory that it had.

    job = {"model": Shifted(6, 3), "data": random_clients([8, 8]), "batch_size": 4}
    assert_agrees_with_reference(**job, callbacks=[move])
