"""Labels and indices out of range are errors on the batched executor, as they are in PyTorch."""

import pytest
import torch
from engine.executor_helpers import everyone, local_work, set_up, stacked_executor
from helpers import assert_agrees_with_reference, random_clients, run, seeded
from torch import nn
from torch.nn import functional as F

from widefed.compiler.failures import StepFailed
from widefed.compiler.kernels import kernel_rules
from widefed.compiler.rewrites import cross_entropy_and_gradient
from widefed.compiler.rules import RULES, gather_rows
from widefed.engine.learner import Learner
from widefed.engine.reference import ReferenceExecutor

OWN = kernel_rules(torch.device("cpu"))
needs_kernels = pytest.mark.skipif(not OWN, reason="needs widefed's own kernels")


def scores_and_labels(label):
    labels = torch.tensor([[0, 1, 2], [2, label, 0]])
    return torch.randn(2, 3, 3, generator=torch.Generator().manual_seed(0)), labels


@pytest.mark.parametrize("label", [3, 4, -1, 1 << 32, -(1 << 63)])
@pytest.mark.parametrize("rules", [pytest.param(OWN, marks=needs_kernels), RULES], ids=["own", "pytorch"])
def test_the_fused_loss_refuses_a_label_out_of_range(rules, label):
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        rules[cross_entropy_and_gradient](*scores_and_labels(label))
    assert rules[cross_entropy_and_gradient](*scores_and_labels(1))[0].isfinite().all()


@pytest.mark.skipif(torch.cuda.is_available(), reason="a failed assertion would end the GPU's context")
@pytest.mark.parametrize("label", [3, 4, -1, 1 << 32])
def test_the_triton_loss_is_nan_where_its_assertion_is_off(label):
    pytest.importorskip("triton")
    from widefed.compiler.gpu.loss import cross_entropy

    losses, gradient = cross_entropy(*scores_and_labels(label))
    assert losses.isnan().tolist() == [False, True]
    assert gradient[1].isnan().all()


@needs_kernels
@pytest.mark.parametrize("position", [5, -1])
def test_the_lookup_refuses_a_row_out_of_range(position):
    table = torch.arange(14.0).view(7, 2)[1:6]
    with pytest.raises(IndexError, match="out of bounds for 5 rows"):
        OWN[gather_rows](table, torch.tensor([[0, 4], [position, 1]]))
    assert OWN[gather_rows](table, torch.tensor([[0, 4]])).tolist() == [[[2, 3], [10, 11]]]


def warmed_up(sizes):
    """An executor whose steps are already captured, with its data and a job."""
    learner, data = set_up(seeded(lambda: nn.Linear(6, 3)), random_clients(sizes))
    executor = stacked_executor(learner, data, local_work(4, 1), 1)
    job = everyone(learner.state(), data, local_work(4, 1))
    list(executor.train(job))
    return executor, data, job


def test_a_captured_step_refuses_a_label_that_arrives_later():
    executor, data, job = warmed_up([16, 16])
    data.targets[20] = 3
    with pytest.raises(StepFailed, match="out of bounds"):
        list(executor.train(job))


@needs_kernels
def test_the_fused_loop_refuses_a_row_out_of_range():
    executor, data, job = warmed_up([16, 16])
    data.rows[20] = 32
    with pytest.raises(StepFailed, match="out of bounds for 32 rows"):
        list(executor.train(job))


def test_a_captured_step_skips_ignored_labels_that_arrive_later():
    executor, data, job = warmed_up([16, 16])
    data.targets[::5] = -100
    (ours,) = executor.train(job)
    reference = ReferenceExecutor(Learner(nn.Linear(6, 3), F.cross_entropy), local_work(4, 1))
    for slot, theirs in enumerate(reference.train(job)):
        torch.testing.assert_close(ours.weights[slot], theirs.weights[0])
        torch.testing.assert_close(ours.loss_sums[slot], theirs.loss_sums[0])


@pytest.mark.parametrize("classes", [3, 40])
@pytest.mark.parametrize("ignored", [0, 255, -1])
def test_ignored_labels_match_the_reference(ignored, classes):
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
def test_a_run_raises_pytorchs_error_for_a_label_that_only_the_loss_finds_wrong(shift, label):
    def loss(outputs, targets):
        return F.cross_entropy(outputs, targets - shift if shift else targets)

    data = with_one_bad_row(torch.ones(400, 6), torch.arange(400) % 3 + shift, (1, label))
    with pytest.raises((IndexError, ValueError), match=f"out of bounds|label {label}"):
        run(model=seeded(lambda: nn.Linear(6, 3)), data=data, loss=loss)


@pytest.mark.parametrize("token", [5, -1])
def test_a_token_out_of_range_never_reads_another_clients_embedding(token):
    model = seeded(lambda: nn.Sequential(nn.Embedding(5, 3), nn.Flatten()))
    learner, data = set_up(
        model, with_one_bad_row(torch.arange(400)[:, None] % 5, torch.arange(400) % 3, (token, 0))
    )
    executor = stacked_executor(learner, data, local_work(10, 1), 1)
    job = everyone(learner.state(), data, local_work(10, 1))
    with pytest.raises(StepFailed, match="out of range"):
        list(executor.train(job))


def test_a_negative_index_fills_the_clients_own_tensor():
    class Masked(nn.Linear):
        def forward(self, x):
            return super().forward(x.index_fill(0, x[:1, 0].sign().long(), 0.0))

    assert_agrees_with_reference(model=seeded(lambda: Masked(6, 3)), data=random_clients([20, 20, 20]))
