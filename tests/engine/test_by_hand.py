"""Both executors against values worked out on paper, or by PyTorch with no federation."""

import copy
import math

import pytest
import torch
from helpers import (
    Point,
    exactly,
    final_x,
    half_square,
    holding,
    random_clients,
    run,
    seeded,
    slope,
    two_quadratics,
)
from torch import nn
from torch.nn import functional as F

import widefed


def test_updates_are_weighted_by_examples(executor):
    data = [holding(0), holding(4, 4, 4)]
    assert final_x(data=data, lr=1, executor=executor) == exactly(3)
    assert final_x(data=data, lr=1, weighting="uniform", executor=executor) == exactly(2)
    assert final_x(data=data, lr=1, server_lr=0.5, executor=executor) == exactly(1.5)


def test_weights_are_shares_of_the_cohort_not_of_everyone(executor):
    data = [holding(*[5] * size) for size in (1, 2, 3, 4)]
    assert final_x(data=data, lr=1, per_round=2, executor=executor) == exactly(5)


def test_epochs_take_the_ceiling_of_rows_over_batch_size(executor):
    settings = {"data": [holding(*[1] * 7)], "loss": slope, "lr": 1, "batch_size": 3, "executor": executor}
    assert final_x(**settings, local_epochs=2) == exactly(-6)
    assert final_x(**settings, local_steps=5) == exactly(-5)


def test_momentum_starts_from_zero_for_every_client_and_round(executor):
    settings = {"data": [holding(1)] * 3, "loss": slope, "lr": 0.1, "executor": executor, "chunk_size": 2}
    assert final_x(**settings, optimizer="sgd:momentum=0.9", rounds=2) == exactly(-0.2)
    assert final_x(**settings, optimizer="sgd:momentum=0.9", local_steps=2) == exactly(-0.1 - 0.19)
    assert final_x(**settings, optimizer="sgd:momentum=0.9,nesterov=true") == exactly(-0.19)


def test_adam_takes_two_steps_as_its_paper_says(executor):
    # Gradients −2 then −1.9: m = −0.37 and v = 0.007606, before their bias corrections.
    second = 0.1 * (0.37 / 0.19) / math.sqrt(0.007606 / 0.001999)
    x = final_x(data=[holding(2)], optimizer="adam", lr=0.1, local_steps=2, executor=executor)
    assert x == pytest.approx(0.1 + second, abs=1e-8)


def test_a_finished_client_is_frozen_whole(executor):
    # With no gradient, decay 0.5 and momentum 0.9 take x from 1 to 0.95, and then to 0.8575.
    x = final_x(
        model=Point(1.0),
        data=[holding(0), holding(0, 0)],
        loss=slope,
        batch_size=1,
        lr=0.1,
        weight_decay=0.5,
        optimizer="sgd:momentum=0.9",
        weighting="uniform",
        executor=executor,
    )
    assert x == exactly((0.95 + 0.8575) / 2)


@pytest.mark.parametrize(
    ("schedule", "lrs"),
    [
        ("constant", [1, 1, 1, 1]),
        ("exponential:decay=0.5", [1, 0.5, 0.25, 0.125]),
        ("step:every=3,decay=0.1", [1, 1, 1, 0.1]),
        ("inverse-sqrt", [1, 2**-0.5, 3**-0.5, 0.5]),
        ("cosine:rounds=2,final=0.2", [1, 0.6, 0.2, 0.2]),
    ],
)
def test_a_scheduled_learning_rate_reaches_steps_that_were_captured_earlier(executor, schedule, lrs):
    result = run(
        model=Point(),
        data=[holding(1)],
        loss=slope,
        lr=1,
        lr_schedule=schedule,
        rounds=4,
        local_steps=10,
        executor=executor,
    )
    assert result.metrics["lr"].tolist() == exactly(lrs)
    assert result.model.x.item() == exactly(-10 * sum(lrs))


@pytest.mark.parametrize(("steps", "fixed_point"), [(1, 3.666667), (2, 3.618182), (10, 3.312581)])
def test_two_quadratic_clients_end_at_the_known_fixed_point(executor, steps, fixed_point):
    result = run(**two_quadratics(), lr=0.05, local_steps=steps, rounds=120 // steps + 5, executor=executor)
    assert result.model.weight.item() == pytest.approx(fixed_point, abs=1e-6)


def test_fedsgd_on_everyone_is_gradient_descent_on_the_pooled_rows(executor):
    data = random_clients([3, 50, 11])
    net = seeded(lambda: nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3)).double())
    result = run(
        model=net, data=data, algorithm="fedsgd", lr=0.3, weight_decay=0.01, rounds=5, executor=executor
    )
    pooled = copy.deepcopy(net)
    optimizer = torch.optim.SGD(pooled.parameters(), 0.3, weight_decay=0.01)
    inputs, labels = map(torch.cat, zip(*data, strict=True))
    for reported in result.metrics["train_loss"]:
        optimizer.zero_grad()
        loss = F.cross_entropy(pooled(inputs), labels)
        loss.backward()
        optimizer.step()
        assert reported == exactly(loss.item())
    torch.testing.assert_close(result.model.state_dict(), pooled.state_dict(), rtol=0, atol=1e-12)


@pytest.mark.parametrize("order", [1, -1])
def test_batchnorm_statistics_are_weighted_and_bypass_server_lr(executor, order):
    data = [
        (torch.full((size, 1, 2), value), torch.zeros(size, 1, 2)) for size, value in ((1, 0.0), (3, 4.0))
    ]
    norm = nn.BatchNorm1d(1, momentum=1.0)
    trained = run(model=norm, data=data[::order], batch_size=1, server_lr=3, lr=0, executor=executor).model
    assert trained.running_mean.item() == 3
    assert trained.running_var.item() == 0
    assert trained.num_batches_tracked.dtype == torch.int64
    assert trained.num_batches_tracked.shape == ()
    assert trained.num_batches_tracked.item() == 3


def test_a_batch_of_one_uses_batchnorms_running_statistics(executor):
    data = [(torch.tensor([[3.0]]), torch.tensor([[0.0]]))]
    result = run(model=nn.BatchNorm1d(1), data=data, lr=0, executor=executor)
    assert result.metrics["train_loss"].item() == pytest.approx(9 / (1 + 1e-5))
    assert result.model.running_mean.item() == 0
    assert result.model.training


def test_a_non_finite_update_is_rejected_counted_and_named(executor):
    data = {"a": holding(1), "broken": holding(math.nan), "c": holding(3)}
    with pytest.warns(widefed.RunWarning, match="'broken' was not finite.*hold NaN"):
        result = run(model=Point(), data=data, loss=half_square, lr=1, executor=executor)
    assert result.model.x.item() == exactly(2)
    assert result.metrics[["accepted", "rejected", "train_loss"]].iloc[0].tolist() == [2, 1, 2.5]


def test_divergence_names_the_round_and_keeps_the_last_finite_model(executor):
    # Each round multiplies x by 1 − 1e100, which overflows in the fourth.
    with pytest.raises(widefed.Diverged, match=r"round 4: .*lr \(1e\+100\) is too high") as caught:
        final_x(model=Point(1.0), data=[holding(0)], lr=1e100, rounds=9, executor=executor)
    result = caught.value.result
    assert result.model.x.item() == pytest.approx(-1e300)
    assert (result.summary["status"], len(result.metrics)) == ("diverged", 3)


def test_an_aggregate_that_overflows_is_divergence_too(executor):
    with pytest.raises(widefed.Diverged, match=r"round 1: .*server_lr"):
        final_x(data=[holding(1e10)], lr=1, server_lr=1e300, executor=executor)


def test_a_cohort_without_examples_changes_nothing_and_says_so(executor):
    with pytest.warns(widefed.RunWarning, match="no examples"):
        result = run(
            model=Point(),
            data=[holding(1), holding()],
            loss=slope,
            lr=1,
            per_round=1,
            rounds=12,
            executor=executor,
        )
    trained_rounds = result.metrics["accepted"].sum()
    assert 0 < trained_rounds < 12
    assert result.model.x.item() == -trained_rounds
    assert result.summary["empty_rounds"] == 12 - trained_rounds


def test_an_empty_client_has_no_weight_under_uniform_weights(executor):
    assert final_x(data=[holding(4), holding()], lr=1, weighting="uniform", executor=executor) == exactly(4)


@pytest.mark.parametrize("epochs", [1, 3])
def test_uniform_logits_report_log_ten_for_any_number_of_epochs(executor, epochs):
    net = nn.Linear(6, 10)
    for parameter in net.parameters():
        nn.init.zeros_(parameter)
    data = random_clients([1, 31, 33], classes=10)
    result = run(
        model=net, data=data, test=data[2], lr=0, batch_size=32, local_epochs=epochs, executor=executor
    )
    losses = [*result.metrics.loc[0, ["train_loss", "test_loss"]], *result.clients["loss"]]
    assert losses == pytest.approx([2.302585] * 5, abs=1e-6)


def test_scores_pool_over_examples_not_over_clients(executor):
    net = nn.Linear(1, 2)
    net.load_state_dict({"weight": torch.zeros(2, 1), "bias": torch.tensor([1.0, 0.0])})
    data = [(torch.zeros(2, 1), torch.zeros(2).long()), (torch.zeros(6, 1), torch.ones(6).long())]
    result = run(model=net, data=data, lr=0, validation=0.5, executor=executor)
    assert result.clients["validation_examples"].tolist() == [1, 3]
    assert result.clients["validation_accuracy"].tolist() == [1, 0]
    assert result.summary["validation_accuracy"] == 0.25


def test_bytes_count_one_model_each_way_for_each_member(executor):
    result = run(model=nn.Linear(6, 3), data=random_clients([4] * 5), per_round=2, executor=executor)
    assert result.metrics.loc[0, ["bytes_up", "bytes_down"]].tolist() == [2 * 21 * 4] * 2
