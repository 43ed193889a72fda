"""Accuracy and pooled losses count the labels that the loss counts, wherever the classes lie."""

import pytest
import torch
from helpers import exactly, random_clients, run, seeded
from torch import nn
from torch.nn import functional as F

X = random_clients([40])[0][0]


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.float64])
def test_binary_cross_entropy_reports_the_mean_accuracy_over_labels(dtype):
    pair = X, (X[:, :4] > 0).to(dtype)
    net = seeded(lambda: nn.Linear(6, 4).double())
    result = run(model=net, data=[pair], test=pair, loss="binary-cross-entropy")
    logits, targets = result.model(X), pair[1].double()
    assert result.summary["test_loss"] == exactly(F.binary_cross_entropy_with_logits(logits, targets).item())
    assert result.summary["test_accuracy"] == exactly(((logits > 0) == targets).double().mean().item())
