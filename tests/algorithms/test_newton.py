"""Newton's method, against scikit-learn on the pooled rows."""

import numpy as np
import pytest
import torch
from helpers import assert_same_outcome, assert_same_run, run
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_breast_cancer, load_wine
from sklearn.linear_model import LogisticRegression, Ridge

import widefed
from widefed.algorithms.linear_models import Terms, newton_step

pytestmark = pytest.mark.usefixtures("without_reports")

SIZES = (3, 40, 0, 150, 70)


def clients_of(classes, seed=0, signal=1.0):
    """Each has inputs and an offset of its own. No classes means real targets."""
    rng, clients = np.random.default_rng(seed), []
    slopes = signal * rng.normal(size=(4, max(1, classes)))
    for size in SIZES:
        inputs = rng.normal(size=(size, 4)) + rng.normal(size=4)
        scores = inputs @ slopes + rng.normal(size=len(slopes.T)) + rng.gumbel(size=(size, len(slopes.T)))
        clients.append((torch.tensor(inputs), torch.tensor(scores.argmax(1) if classes else scores[:, 0])))
    return clients


def job(classes, algorithm, **keywords):
    given = {"model": "linear", "dtype": "float64", "rounds": 60 if classes else 4}
    return given | {"data": clients_of(classes, **keywords), "algorithm": algorithm}


def by_scikit_learn(inputs, targets, classes, penalty):
    """Its predictions for the rows that it was fitted to. It gives two classes one vector of weights."""
    if not classes:
        return Ridge(penalty).fit(inputs, targets).predict(inputs)[:, None]
    model = LogisticRegression(C=(2 if classes == 2 else 1) / penalty, tol=1e-12, solver="newton-cg")
    return model.fit(inputs, targets).predict_proba(inputs)


def predictions(model, inputs, classes):
    return (model(inputs).softmax(1) if classes else model(inputs)).detach().numpy()


@pytest.mark.parametrize("classes", [0, 2, 4])
def test_it_ends_at_the_pooled_fit(classes):
    given = job(classes, "newton:l2=0.02")
    inputs, targets = map(torch.cat, zip(*given["data"], strict=True))
    expected = by_scikit_learn(inputs, targets, classes, 0.02 * len(inputs))
    assert predictions(run(**given).model, inputs, classes) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("classes", [0, 2, 4])
def test_with_offsets_it_ends_at_the_pooled_fit_with_a_column_for_each_client(classes):
    given = job(classes, "newton-offsets:l2=0.02,shrinkage=3")
    inputs, targets = map(torch.cat, zip(*given["data"], strict=True))
    penalty, result = 0.02 * len(inputs), run(**given)
    indicators = np.eye(len(SIZES)).repeat(SIZES, 0) * np.sqrt(penalty / 3)
    expected = by_scikit_learn(np.hstack([inputs, indicators]), targets, classes, penalty)
    found = [
        predictions(result.personal_model(k), x, classes) for k, (x, _) in enumerate(given["data"]) if len(x)
    ]
    assert np.concatenate(found) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("load", "rounds"), [(load_breast_cancer, 12), (load_wine, 30)])
def test_it_converges_in_single_precision_on_inputs_that_are_not_standardised(load, rounds):
    inputs, targets = load(return_X_y=True)
    data = [(torch.tensor(inputs[k::3]).float(), torch.tensor(targets[k::3])) for k in range(3)]
    model, classes = (
        run(data=data, model="linear", algorithm="newton:l2=0.1", rounds=rounds).model,
        targets.max() + 1,
    )
    expected = by_scikit_learn(inputs, targets, classes, 0.1 * len(inputs))
    assert predictions(model, torch.tensor(inputs).float(), classes) == pytest.approx(expected, abs=0.01)


def test_a_singular_hessian_that_rounding_made_indefinite_still_gives_a_step():
    singular, gradient = torch.ones(2, 2, dtype=torch.float64), torch.ones(3, 1, 2, dtype=torch.float64)
    hessians = torch.stack([singular - each * torch.eye(2) for each in (0, 1e-5, 1)])[:, None]
    steps = newton_step(Terms(gradient, hessians))[:, 0]
    assert steps[:2].numpy() == pytest.approx(-0.5, abs=1e-4)
    assert steps[2].isnan().all()


@settings(max_examples=12)
@given(st.integers(0, 1000), st.sampled_from([2, 3, 8]), st.sampled_from([0.1, 3, 100]))
def test_it_does_not_overshoot_even_on_separable_rows(seed, classes, signal):
    given = job(classes, "newton", seed=seed, signal=signal) | {"rounds": 15, "executor": "reference"}
    losses = run(**given).metrics["train_loss"]
    assert losses.iloc[-1] <= 1.02 * losses.min() < 1.02 * losses[0]


@pytest.mark.parametrize("algorithm", ["newton", "newton-offsets"])
def test_executors_chunks_and_a_resumed_run_agree(algorithm, tmp_path):
    given = job(3, algorithm) | {"rounds": 5, "per_round": 3, "test_share": 0.2}
    straight = run(**given)
    assert_same_outcome(straight, run(**given, executor="reference"), 1e-9)
    assert_same_outcome(straight, run(**given, chunk_size=2), 1e-9)
    run(**given | {"rounds": 2}, out=tmp_path)
    widefed.resume(tmp_path, rounds=5, data=given["data"], progress=False)
    assert_same_run(tmp_path, straight)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "mlp1"}, "only the model linear"),
        ({"lr": 0.1}, "leave lr out"),
        ({"weight_decay": 0.1}, "leave weight_decay out"),
        ({"local_steps": 2}, "one gradient"),
        ({"algorithm": "newton+fedprox"}, "cannot be joined"),
        ({"aggregate": "median"}, "sum of the clients' Hessians"),
        ({"privacy": "gaussian:noise=1"}, "newton also sends .*hessian"),
        ({"privacy": "dp-sgd:noise=1"}, "rows themselves"),
        ({"loss": lambda outputs, targets: outputs.mean()}, "needs the loss mse"),
        ({"data": [(torch.zeros(4, 600), torch.arange(4) % 2)] * 2}, "too large"),
    ],
)
def test_what_it_cannot_do_is_refused(changes, message):
    with pytest.raises(widefed.InputError, match=message):
        run(**job(2, "newton") | changes)
