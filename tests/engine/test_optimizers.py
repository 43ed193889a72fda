"""Optimisers, clipping and warm-up on both executors, against plain PyTorch."""

from functools import partial

import pytest
import torch
from helpers import assert_agrees_with_reference, assert_same_model, random_clients, run, seeded
from hypothesis import given
from hypothesis import strategies as st
from plain_loop import federated_average
from torch import nn, optim
from torch.nn import functional as F

import widefed
from widefed.algorithms.optimizers import Product, clipped

CLIENTS = random_clients([7, 7, 4])
MODEL = seeded(
    lambda: nn.Sequential(nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 32), nn.Linear(32, 3)).double()
)
JOB = {"model": MODEL, "data": CLIENTS, "batch_size": "full", "local_steps": 6, "rounds": 2}


def in_groups(parameters, lr=0.01, decay=0.2):
    matrices, vectors = ([each for each in parameters if each.ndim == ndim] for ndim in (2, 1))
    groups = [{"params": matrices}, {"params": vectors, "lr": 3 * lr, "weight_decay": 0.0}]
    return optim.AdamW(groups, lr, weight_decay=decay)


def biases_first(parameters, decay=0.5):
    groups = [{"params": parameters[1::2]}, {"params": parameters[::2], "weight_decay": decay}]
    return optim.AdamW(groups, weight_decay=0)


class SignDescent(optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def step(self, closure=None):
        if closure:
            closure()
        for group in self.param_groups:
            for each in group["params"]:
                each.data.sub_(each.grad.sign_(), alpha=group["lr"])


@pytest.mark.parametrize(
    ("settings", "plain"),
    [
        ({"optimizer": "adamw"}, optim.AdamW),
        ({"optimizer": "adamw", "weight_decay": 0}, optim.Adam),
        (
            {"optimizer": "adamw:beta1=0.5", "weight_decay": 3, "lr": 0.01},
            partial(optim.AdamW, betas=(0.5, 0.999), weight_decay=3, lr=0.01),
        ),
        ({"optimizer": optim.AdamW}, optim.AdamW),
        ({"optimizer": optim.RMSprop, "lr": 0.003}, partial(optim.RMSprop, lr=0.003)),
        ({"optimizer": optim.Adagrad, "weight_decay": 0.1}, partial(optim.Adagrad, weight_decay=0.1)),
        ({"optimizer": "rmsprop:alpha=0.5,centered=true"}, partial(optim.RMSprop, alpha=0.5, centered=True)),
        ({"optimizer": "nadam:beta2=0.9"}, partial(optim.NAdam, betas=(0.9, 0.9))),
        ({"optimizer": partial(optim.SGD, lr=0.2, momentum=0.5)}, partial(optim.SGD, lr=0.2, momentum=0.5)),
        ({"optimizer": partial(optim.Adam, amsgrad=True)}, partial(optim.Adam, amsgrad=True)),
        ({"optimizer": in_groups}, in_groups),
        ({"optimizer": in_groups, "lr": 0.02, "weight_decay": 1}, partial(in_groups, lr=0.02, decay=1)),
        ({"optimizer": biases_first, "weight_decay": 0}, optim.Adam),
        ({"optimizer": biases_first, "weight_decay": 2}, partial(biases_first, decay=2)),
        ({"optimizer": SignDescent, "lr": 0.01}, partial(SignDescent, lr=0.01)),
    ],
)
def test_an_optimiser_steps_as_in_pytorch(settings, plain, executor):
    result = run(**JOB, **settings, executor=executor)
    assert result.summary["executor"] == {"auto": "batched"}.get(executor, executor)
    assert_same_model(result.model, federated_average(MODEL, CLIENTS, lambda p, _: plain(p), 6), 1e-9)


def test_an_optimiser_that_evaluates_the_loss_itself_trains_one_client_at_a_time():
    lbfgs = partial(optim.LBFGS, lr=0.1, max_iter=3)
    with pytest.warns(widefed.RunWarning, match="evaluates the loss by itself"):
        result = run(**JOB, optimizer=lbfgs)
    assert_same_model(result.model, federated_average(MODEL, CLIENTS, lambda p, _: lbfgs(p), 6), 1e-9)


@pytest.mark.parametrize("mu", [0, 2])
@pytest.mark.parametrize(
    ("name", "plain"),
    [
        ("sgd", optim.SGD),
        ("sgd:momentum=0.9", partial(optim.SGD, momentum=0.9)),
        ("adamw", optim.AdamW),
        ("adagrad", optim.Adagrad),
    ],
)
def test_clipping_comes_after_a_proximal_term_and_before_weight_decay(name, plain, mu, executor):
    def proximal(model, x, y, start, **_):
        pairs = zip(model.parameters(), start.parameters(), strict=True)
        return F.cross_entropy(model(x), y) + mu / 2 * sum((a - b.detach()).square().sum() for a, b in pairs)

    norms = []
    expected = federated_average(
        MODEL,
        CLIENTS,
        lambda p, _: plain(p, lr=0.03, weight_decay=0.3),
        6,
        loss=proximal,
        before_step=lambda model: norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1.0)),
    )
    assert min(norms) < 1.0 < max(norms)
    algorithm = f"fedprox:mu={mu}" if mu else "fedavg"
    settings = {"optimizer": name, "lr": 0.03, "weight_decay": 0.3, "clip_grad": 1, "algorithm": algorithm}
    assert_same_model(run(**JOB, **settings, executor=executor).model, expected, 1e-9)


@given(st.integers(1, 6), st.integers(1, 9), st.floats(0.1, 30), st.integers(0, 99))
def test_a_gradient_in_factors_is_clipped_as_its_product_is(inner, size, longest, seed):
    generator = torch.Generator().manual_seed(seed)
    shapes = (2, size, inner), (2, inner, 7), (2,)
    left, right, scalar = (torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes)
    product, number = clipped([Product(left, right), scalar], longest)
    product = torch.bmm(*product) if isinstance(product, Product) else product
    for client in range(2):
        parameters = [nn.Parameter(each[client]) for each in (left @ right, scalar)]
        for each in parameters:
            each.grad = each.detach().clone()
        nn.utils.clip_grad_norm_(parameters, longest)
        torch.testing.assert_close([product[client], number[client]], [each.grad for each in parameters])


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        ("constant:warmup=4", [0.25, 0.5, 0.75, 1, 1]),
        ("cosine:warmup=2", [0.5, 1, 1, 0.75, 0.25]),
        ("exponential:decay=0.5,warmup=2", [0.5, 1, 1, 0.5, 0.25]),
        ("step:every=2,warmup=1", [1, 1, 1, 0.1, 0.1]),
        ("inverse-sqrt:warmup=1", [1, 1, 2**-0.5, 3**-0.5, 0.5]),
        pytest.param(
            "cosine:warmup=10",
            [0.1, 0.2, 0.3, 0.4, 0.5],
            marks=pytest.mark.filterwarnings("ignore:The warm-up of lr_schedule takes 10 rounds"),
        ),
    ],
)
def test_warm_up_rises_linearly_and_the_schedule_then_starts(schedule, factors):
    result = run(**JOB | {"rounds": 5, "local_steps": 1}, lr=0.1, lr_schedule=schedule, optimizer="adagrad")
    expected = federated_average(MODEL, CLIENTS, lambda p, t: optim.Adagrad(p, 0.1 * factors[t - 1]), 1, 5)
    assert list(result.metrics["lr"]) == pytest.approx([0.1 * each for each in factors])
    assert_same_model(result.model, expected, 1e-9)


def test_the_defaults_of_the_data_leave_an_optimisers_own_learning_rate_alone():
    assert run(data="quadratic", optimizer=partial(optim.SGD, lr=0.003)).settings["lr"] == 0.003
    assert run(data="quadratic", optimizer=optim.SGD).settings["lr"] == 0.25


def test_a_sweep_can_turn_clipping_off():
    off, on = widefed.sweep(**JOB, vary={"clip_grad": [None, 0.1]}, progress=False).results
    assert_same_model(off.model, run(**JOB).model, 1e-12)
    assert_same_model(on.model, run(**JOB, clip_grad=0.1).model, 1e-12)


def test_runs_of_a_sweep_keep_their_own_learning_rates_and_decay(level):
    vary = {"optimizer": ["adamw", "rmsprop"], "lr": [0.001, 0.01], "weight_decay": [0, 0.5]}
    results = widefed.sweep(**JOB, vary=vary, progress=False).results
    for result in results:
        alone = run(**JOB, **{key: result.settings[key] for key in vary}, executor="reference")
        assert_same_model(result.model, alone.model, 1e-9)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": optim.SGD(MODEL.parameters())}, "an optimiser of its own"),
        ({"optimizer": lambda parameters: parameters}, "must return a torch.optim.Optimizer, not a list"),
        ({"optimizer": lambda: None}, "Making the optimizer failed"),
        ({"optimizer": lambda _: optim.SGD(MODEL.parameters())}, "parameters that it was not given"),
        ({"optimizer": "adamw:weight_decay=1"}, "setting of its own"),
        ({"optimizer": "rmsprop:alfa=1"}, "Did you mean 'alpha'"),
        ({"optimizer": "rmsprop:alpha=-1"}, "Invalid alpha"),
        ({"optimizer": "rmsprop:lr=1"}, "setting of its own"),
        ({"optimizer": optim.SparseAdam}, "failed in a local step.*dense gradients"),
        ({"optimizer": "rprop", "weight_decay": 0.1}, "no weight decay"),
        ({"optimizer": optim.RMSprop, "algorithm": "scaffold"}, "only for sgd, and optimizer is rmsprop"),
        ({"optimizer": "rmsprop:alpha=0.9", "algorithm": "scaffold"}, "and optimizer is rmsprop"),
        ({"clip_grad": 0}, "clip_grad should be greater than 0"),
        ({"lr_schedule": "cosine:warmup=-1"}, "warmup should be greater than or equal to 0"),
    ],
)
def test_a_bad_optimiser_is_refused(settings, message):
    with pytest.raises(widefed.InputError, match=message):
        run(**JOB, **settings)


class Drawing(nn.Module):
    """Its outputs do not depend on what it draws, so that two executors can be compared."""

    def __init__(self, draw):
        super().__init__()
        self.layer, self.draw = nn.Linear(6, 3), draw

    def forward(self, x):
        return self.layer(x) + self.draw(x).reshape(len(x), -1).sum(1, keepdim=True)


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: torch.randint(5, (len(x),)),
        lambda x: x[torch.randint(1, 2, (len(x),)) * torch.randint(len(x), ())],
        lambda x: torch.randint_like(x, 2, 9),
        lambda x: torch.empty(len(x), dtype=torch.int64).random_(4),
        lambda x: x[torch.randperm(len(x))],
        lambda x: torch.multinomial(x.softmax(1), 2),
        lambda x: torch.poisson(x.abs()),
    ],
)
@pytest.mark.parametrize("visible", [False, True])
def test_a_model_that_draws_integers_stacks(draw, visible, level):
    model = seeded(lambda: Drawing(draw))
    if not visible:
        assert_agrees_with_reference(model=model, data=CLIENTS, batch_size=2, local_epochs=2)
        return
    result = run(
        model=model, data=[CLIENTS[0]] * 2, loss=lambda out, y: (out[:, 0] - y).square().mean(), lr=1e-3
    )
    assert result.summary["executor"] == "batched"
