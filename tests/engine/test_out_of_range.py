"""Labels and indices out of range are errors on the batched executor, as they are in PyTorch."""

import pytest
import torch
from engine.executor_helpers import everyone, executor_of, local_work, set_up
from helpers import assert_agrees_with_reference, random_clients, run, seeded
from torch import nn
from torch.nn import functional as F

from widefed.compiler.failures import StepFailed
from widefed.compiler.rewrites import cross_entropy_and_gradient
from widefed.compiler.rules import RULES
from widefed.engine.learner import Learner
from widefed.engine.reference import ReferenceExecutor

BATCHED = pytest.mark.parametrize("kind", ["stacked", "compiled"])


def scores_and_labels(label):
    labels = torch.tensor([[0, 1, 2], [2, label, 0]])
    return torch.randn(2, 3, 3, generator=torch.Generator().manual_seed(0)), labels


@pytest.mark.parametrize("label", [3, 4, -1, 1 << 32, -(1 << 63)])
def test_the_stacked_loss_refuses_a_label_out_of_range(label):
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        RULES[cross_entropy_and_gradient](*scores_and_labels(label))
    assert RULES[cross_entropy_and_gradient](*scores_and_labels(1))[0].isfinite().all()


def warmed_up(kind, sizes):
    """An executor whose steps are already captured or compiled, with its data and a job."""
    learner, data = set_up(seeded(lambda: nn.Linear(6, 3)), random_clients(sizes))
    executor = executor_of(kind, learner, data, local_work(4, 1))
    job = everyone(learner.state(), data, local_work(4, 1))
    list(executor.train(job))
    return executor, data, job


@BATCHED
@pytest.mark.parametrize("label", [3, 4, -1, 1 << 32, -(1 << 63)])
def test_a_step_refuses_a_label_that_arrives_later(kind, label):
    executor, data, job = warmed_up(kind, [16, 16])
    data.targets[20] = label
    with pytest.raises(StepFailed, match=r"out of (bounds|range)"):
        list(executor.train(job))


@BATCHED
@pytest.mark.parametrize("row", [32, -1])
def test_a_step_refuses_a_row_out_of_range(kind, row):
    executor, data, job = warmed_up(kind, [16, 16])
    data.rows[20] = row
    with pytest.raises(StepFailed, match=r"out of (bounds|range)"):
        list(executor.train(job))


@BATCHED
def test_a_step_skips_ignored_labels_that_arrive_later(kind):
    executor, data, job = warmed_up(kind, [16, 16])
    data.targets[::5] = -100
    (ours,) = executor.train(job)
    reference = ReferenceExecutor(Learner(nn.Linear(6, 3), F.cross_entropy), local_work(4, 1))
    for slot, theirs in enumerate(reference.train(job)):
        torch.testing.assert_close(ours.weights[slot], theirs.weights[0])
        torch.testing.assert_close(ours.loss_sums[slot], theirs.loss_sums[0])


@pytest.mark.parametrize("classes", [3, 40])
@pytest.mark.parametrize("ignored", [0, 255, -1])
def test_ignored_labels_match_the_reference(ignored, classes, level):
    data = random_clients([40, 20], classes=classes)
    for _, labels in data:
        labels[::7] = ignored
    model, loss = seeded(lambda: nn.Linear(6, classes)), nn.CrossEntropyLoss(ignore_index=ignored)
    assert_agrees_with_reference(model=model, data=data, loss=loss, batch_size=20)


def with_one_bad_row(inputs, labels, bad):
    """Three clients. One row of the second has the input and the label in `bad`."""
    data = [(inputs.clone(), labels.clone()) for _ in range(3)]
    data[1][0][137], data[1][1][137] = bad
    return data


@pytest.mark.parametrize(("shift", "label"), [(0, 4), (0, -1), (1, 0), (1, 5)])
def test_a_run_raises_pytorchs_error_for_a_label_that_only_the_loss_finds_wrong(shift, label, level):
    def loss(outputs, targets):
        return F.cross_entropy(outputs, targets - shift if shift else targets)

    data = with_one_bad_row(torch.ones(400, 6), torch.arange(400) % 3 + shift, (1, label))
    with pytest.raises((IndexError, ValueError), match=f"out of bounds|label {label}"):
        run(model=seeded(lambda: nn.Linear(6, 3)), data=data, loss=loss)


@BATCHED
@pytest.mark.parametrize("token", [5, -1])
def test_a_token_out_of_range_never_reads_another_clients_embedding(kind, token):
    model = seeded(lambda: nn.Sequential(nn.Embedding(5, 3), nn.Flatten()))
    learner, data = set_up(
        model, with_one_bad_row(torch.arange(400)[:, None] % 5, torch.arange(400) % 3, (token, 0))
    )
    executor = executor_of(kind, learner, data, local_work(10, 1))
    job = everyone(learner.state(), data, local_work(10, 1))
    with pytest.raises(StepFailed, match="out of range"):
        list(executor.train(job))


@pytest.mark.parametrize(
    ("look_up", "message"),
    [
        (lambda table, tokens: F.embedding(tokens[:, 0], table), "index out of range in self"),
        (lambda table, tokens: table[tokens[:, 0]], "index 5 is out of bounds for dimension 0 with size 5"),
        (lambda table, tokens: table.gather(0, tokens.expand(-1, 3)), "index 5 is out of bounds for dim"),
    ],
    ids=["embedding", "index", "gather"],
)
def test_a_run_raises_pytorchs_error_for_a_token_out_of_range(look_up, message, level):
    class Table(nn.Embedding):
        def forward(self, tokens):
            return look_up(self.weight, tokens)

    data = with_one_bad_row(torch.zeros(400, 1).long(), torch.arange(400) % 3, (5, 0))
    with pytest.raises((IndexError, RuntimeError), match=message):
        run(model=seeded(lambda: Table(5, 3)), data=data)


def test_a_negative_index_fills_the_clients_own_tensor(level):
    class Masked(nn.Linear):
        def forward(self, x):
            return super().forward(x.index_fill(0, x[:1, 0].sign().long(), 0.0))

    assert_agrees_with_reference(model=seeded(lambda: Masked(6, 3)), data=random_clients([20, 20, 20]))
