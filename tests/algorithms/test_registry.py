"""Adding a built-in algorithm."""

import importlib
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from helpers import assert_same_model, run

import widefed
from widefed.algorithms import FedAvg, FedProx, registry
from widefed.algorithms.fedavg import FUNCTIONS
from widefed.parts import by_name


def test_an_algorithm_in_a_new_file_of_the_package_is_found_by_its_name(tmp_path, monkeypatch):
    (tmp_path / "newcomer.py").write_text(
        "from widefed.algorithms import FedAvg\nclass New(FedAvg):\n    name = 'new'\n"
    )
    monkeypatch.setattr(widefed.algorithms, "__path__", [*widefed.algorithms.__path__, str(tmp_path)])
    importlib.invalidate_caches()
    try:
        assert {each.name for each in registry.algorithms_in_package()} == {*registry.ALGORITHMS, "new"}
    finally:
        del sys.modules["widefed.algorithms.newcomer"], widefed.algorithms.newcomer


def test_a_name_cannot_be_taken_twice():
    with pytest.raises(TypeError, match="both have the name 'fedprox'"):
        by_name(FedProx, FedProx, type("Copy", (FedAvg,), {"name": "fedprox"}))


def test_no_built_in_algorithm_has_a_public_function_that_nothing_calls():
    source = "".join(path.read_text(encoding="utf-8") for path in Path(widefed.__file__).parent.rglob("*.py"))
    for kind in registry.ALGORITHMS.values():
        for name, value in vars(kind).items():
            if callable(value) and name[0] != "_" and name not in FUNCTIONS:
                assert f".{name}(" in source, f"{kind.__name__}.{name} is never called."


def test_a_built_in_algorithm_that_draws_gives_the_same_result_alone_and_in_a_sweep(monkeypatch):
    @dataclass(frozen=True)
    class Noisy(FedAvg):
        name = "noisy"
        draws_random_numbers = True

        def server_update(self, server, aggregate):
            return server.weights + torch.randn_like(server.weights), {}

    monkeypatch.setitem(registry.ALGORITHMS, "noisy", Noisy)
    job = {"algorithm": "noisy", "model": "linear", "rounds": 2, "per_round": "all", "local_steps": 1}
    sweep = widefed.sweep(**job, vary={"seed": [0, 1]}, device="cpu", progress=False)
    assert_same_model(sweep.results[0].model, run(**job, seed=0).model)
