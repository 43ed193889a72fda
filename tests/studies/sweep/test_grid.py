"""Reading a sweep's grid, and refusing a wrong one."""

import pytest
import torch
from helpers import (
    Point,
)

import widefed
from widefed.studies.sweep.grid import Grid, read_vary_flags


def test_a_flag_keeps_a_parts_parameters_together():
    flags = ["partition=iid,dirichlet:alpha=1,minimum=5,shards:per_client=1", "local-epochs=1, 2"]
    assert read_vary_flags(flags) == {
        "partition": ["iid", "dirichlet:alpha=1,minimum=5", "shards:per_client=1"],
        "local_epochs": ["1", "2"],
    }


def test_varying_a_parameter_keeps_the_parts_others():
    grid = Grid.read({"partition": "dirichlet:minimum=3"}, {"partition": {"alpha": ["0.1"]}})
    assert grid.settings_at(grid.points()[0]).partition == "dirichlet:minimum=3,alpha=0.1"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "needs settings to vary"),
        ({"vary": {"sede": [1]}}, "Did you mean 'seed'"),
        ({"vary": {"lr": 0.1}}, "a list of values for lr"),
        ({"vary": {"lr": [0.1, -1]}}, "lr should be greater"),
        ({"vary": {"lr": [0.1, "0.10"]}}, "0.1 twice"),
        ({"vary": {"lr.x": [1]}}, "no parameters"),
        ({"vary": {"partition.alpha": [1]}}, "iid has no parameters"),
        ({"vary": {"model": ["linear", "mpl1"]}}, "With model=mpl1: Unknown model"),
        ({"vary": {"clients": [10, 5000]}}, "With clients=5000: .* the data have 1,437"),
        ({"vary": {"model": [torch.nn.ReLU()]}}, "not over a ReLU"),
        ({"vary": {"model": ["linear"]}, "model": Point()}, "given as an object"),
        ({"vary": {"seed": range(10**12)}}, "10,000"),
        ({"vary": {"seed": range(200), "rounds": range(1, 200)}}, "39,800 runs"),
        ({"vary": {"seed": [0]}, "target_accuracy": 95}, "such as 0.95"),
    ],
)
def test_a_wrong_grid_is_refused_before_any_run_trains(settings, message, tmp_path):
    with pytest.raises(widefed.InputError, match=message):
        widefed.sweep(progress=False, **settings, out=tmp_path / "sweep")
    assert list(tmp_path.iterdir()) == []


def test_whole_numbers_can_be_varied_over_a_range():
    assert read_vary_flags(["seed=0-2,7", "target=1-2"]) == {"seed": ["0", "1", "2", "7"], "target": ["1-2"]}
