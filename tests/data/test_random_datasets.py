"""A Dataset's random transforms are drawn anew in every epoch, from keyed generators."""

import random

import numpy as np
import pytest
import torch
from helpers import Point, assert_agrees_with_reference, assert_same_model, half_square, run, seeded
from torch import nn
from torch.utils.data import Dataset, IterableDataset, Subset

import widefed

pytestmark = pytest.mark.usefixtures("without_reports")
SHARED = np.random.default_rng(0)
DRAWS = {
    "torch": lambda: lambda: torch.randn(()).item(),
    "numpy": lambda: np.random.randn,
    "python": lambda: lambda: random.gauss(0, 1),
    "own numpy generator": lambda: (lambda rng: lambda: rng.normal())(np.random.default_rng()),
    "own torch generator": lambda: (lambda g: lambda: torch.randn((), generator=g).item())(torch.Generator()),
    "own python generator": lambda: random.Random().random,
    "method of a generator": lambda: np.random.default_rng().normal,
    "generator in a global": lambda: lambda: SHARED.normal(),
}


class Noisy(Dataset):
    def __init__(self, rows=12, draw=np.random.randn):
        self.rows, self.draw, self.given = rows, draw, []

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        self.given.append((index, self.draw()))
        return torch.tensor([index % 3 - 1.0, self.given[-1][1]]), index % 3


class Stream(IterableDataset):
    def __init__(self, noise=1.0, shuffled=False):
        self.noise, self.shuffled, self.passes = noise, shuffled, 0

    def __iter__(self):
        self.passes += 1
        for index in np.random.permutation(12) if self.shuffled else range(12):
            yield torch.tensor([index - 6.0, 1 + self.noise * np.random.randn()]), int(index % 3)


def linear():
    return seeded(lambda: nn.Linear(2, 3))


def test_the_model_learns_the_mean_over_draws_and_not_one_draw(executor):
    class Uniform(Dataset):
        def __len__(self):
            return 1

        def __getitem__(self, index):
            return torch.zeros(1), torch.rand((), dtype=torch.float64) * 100

    job = {"model": Point(), "loss": half_square, "local_epochs": 200, "rounds": 10, "lr": 0.005}
    # The deviation of x is 29·√(η/2) = 1.4, and the first draw is 9 or more from the mean.
    assert run(**job, data=[Uniform()], executor=executor).model.x.item() == pytest.approx(50, abs=4.5)


@pytest.mark.parametrize("source", DRAWS)
def test_every_epoch_has_new_draws_that_follow_from_the_seed(source, tmp_path):
    def clients():
        return [Noisy(rows, DRAWS[source]()) for rows in (12, 7)]

    data, job = clients(), {"model": linear(), "local_epochs": 3, "batch_size": 4}
    straight = run(**job, data=data, rounds=2)
    draws = [draw for each in data for _, draw in each.given[-6 * len(each) :]]
    assert len(set(draws)) == 6 * 19
    run(**job, data=clients(), out=tmp_path / "run")
    resumed = widefed.resume(tmp_path / "run", rounds=2, model=linear(), data=clients(), progress=False)
    assert_same_model(resumed.model, straight.model)
    run(**job, data=data, rounds=2, seed=1)
    assert not {draw for _, draw in data[0].given[-72:]} & set(draws)


@pytest.mark.parametrize(
    "settings",
    [
        {"data": [Noisy(12), (torch.ones(5, 2), torch.ones(5).long()), Subset(Noisy(30), range(9))]},
        {"data": Noisy(60), "partition": "dirichlet", "clients": 4, "validation": 0.2, "watch": True},
        {"data": [Noisy(12), Noisy(9)], "faults": "label-flip:share=0.5", "local_steps": 7},
        {"data": [Stream(), Stream(shuffled=True)], "local_epochs": 2},
        {"data": Stream(), "clients": 2, "finetune": 1},
    ],
)
def test_both_executors_get_the_same_draws(settings, level):
    assert_agrees_with_reference(model=linear(), batch_size=4, **settings)


def test_a_sweep_gives_each_run_its_own_draws():
    job = {"model": linear(), "data": [Noisy(), Noisy(5)], "rounds": 2, "dtype": "float64", "device": "cpu"}
    for seed, result in enumerate(widefed.sweep(**job, vary={"seed": [0, 1]}, progress=False).results):
        assert_same_model(result.model, run(**job, seed=seed).model, 1e-9)


def test_flipped_labels_stay_flipped():
    job = {"model": linear(), "faults": "label-flip:share=0.5", "rounds": 3}
    draws_zero = Noisy(draw=lambda: 0 * random.random())
    redrawn, constant = (run(**job, data=[each, each]) for each in (draws_zero, Noisy(draw=float)))
    assert_same_model(redrawn.model, constant.model)
    assert len(draws_zero.given) > 3 * 12


@pytest.mark.parametrize(
    ("draw", "is_random"),
    [
        (float, False),
        (lambda: float(random.random() < 1e-9), True),
        (lambda: np.random.default_rng().normal(), True),
    ],
)
def test_only_a_dataset_shown_to_be_constant_is_not_read_again(draw, is_random):
    short, long = Noisy(draw=draw), Noisy(draw=draw)
    run(model=linear(), data=[short], rounds=1)
    run(model=linear(), data=[long], rounds=4)
    assert len(long.given) - len(short.given) == (3 * 12 if is_random else 0)


def test_an_iterable_dataset_is_passed_over_in_each_epoch_unless_it_only_shuffles():
    noisy, shuffled = Stream(), Stream(noise=0, shuffled=True)
    run(model=linear(), data=[noisy, shuffled], rounds=2, local_epochs=3)
    assert (noisy.passes, shuffled.passes) == (2 + 6, 2)
    with pytest.raises(widefed.InputError, match="cannot be partitioned or held out"):
        run(model=linear(), data=[Stream(shuffled=True)], validation=0.3)


def test_a_run_leaves_the_datasets_own_generator_as_it_was():
    rng = np.random.default_rng(5)
    run(model=linear(), data=[Noisy(draw=lambda: rng.normal())])
    assert rng.normal() == np.random.default_rng(5).normal()


def test_an_item_that_changes_shape_later_is_named():
    class Shrinking(Noisy):
        def __getitem__(self, index):
            inputs, target = super().__getitem__(index)
            return inputs[: 1 if len(self.given) > 12 else 2], target

    with pytest.raises(widefed.RunError, match=r"Client '0'.*shape \[1\]"):
        run(model=linear(), data=[Shrinking()])
