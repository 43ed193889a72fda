"""Every algorithm and stage gives one result: on each executor, in a sweep or alone, resumed or not."""

import numpy as np
import pytest
import torch
from federated.combinations import (
    FEDSAM,
    ONE_METHOD,
    PRIVATE,
    SEVERAL_METHODS,
    every_combination,
    job,
    name_of,
)
from helpers import (
    assert_agrees_with_reference,
    assert_same_outcome,
    assert_same_run,
    random_clients,
    run,
)

import widefed
from widefed.federated.client_states import ClientStates

pytestmark = [
    pytest.mark.usefixtures("without_reports"),
    pytest.mark.filterwarnings("ignore:Round .* every client dropped"),
]


def executors_of(*results):
    return [result.summary["executor"] for result in results]


@every_combination
def test_the_reference_a_stack_and_a_sweep_agree(settings, level):
    objects, settings = job(settings)
    reference = run(**objects, **settings, rounds=3, seed=1, executor="reference")
    sweep = widefed.sweep(
        **objects, **settings, rounds=3, chunk_size=7, vary={"seed": [0, 1]}, progress=False
    )
    assert executors_of(reference, *sweep.results) == ["reference", "batched", "batched"]
    assert_same_outcome(sweep.results[1], reference, 1e-9)
    assert not torch.equal(reference.model[0].weight, objects["model"][0].weight)


@pytest.mark.parametrize(
    ("settings", "asked_for", "executor"),
    [
        *((settings, "reference", "reference") for settings in ONE_METHOD),
        *((settings, "auto", "batched") for settings in SEVERAL_METHODS),
    ],
    ids=lambda value: name_of(value) if isinstance(value, dict) else value,
)
def test_four_rounds_and_six_more_equal_ten(settings, asked_for, executor, tmp_path):
    objects, settings = job(settings | {"eval_every": 3, "executor": asked_for})
    begun = run(**objects, **settings, rounds=4, out=tmp_path)
    resumed = widefed.resume(tmp_path, rounds=10, **objects)
    straight = run(**objects, **settings, rounds=10)
    assert executors_of(begun, resumed, straight) == [executor] * 3
    assert_same_run(tmp_path, straight)
    torch.testing.assert_close(dict(resumed.personal), dict(straight.personal), rtol=0, atol=0)


def test_algorithms_that_step_differently_share_a_sweep_and_it_resumes(tmp_path, level):
    objects, settings = job({"weighting": "uniform", "speed": 10, "server_lr": 0.5})
    names = ["fedavg", "scaffold", "ditto", FEDSAM, f"{FEDSAM}:rho=1", "fedbuff", "fedprox:mu=1"]
    widefed.sweep(**objects, **settings, vary={"algorithm": names}, rounds=2, out=tmp_path, progress=False)
    sweep = widefed.resume(tmp_path, rounds=4, **objects)
    assert executors_of(*sweep.results) == ["batched"] * len(names)
    for name, result in zip(names, sweep.results, strict=True):
        assert_same_outcome(
            result, run(**objects, **settings, algorithm=name, rounds=4, executor="reference"), 1e-9
        )


@pytest.mark.parametrize("algorithm", ["scaffold", FEDSAM], ids=["corrected", "general"])
@pytest.mark.parametrize(("model", "batch_size"), [("mlp2", 4), ("cnn1", 4), ("linear", 40)])
def test_corrected_and_general_steps_pass_through_the_kernels_and_the_module(
    algorithm, model, batch_size, level
):
    data = random_clients([9, 4, 75], (1, 8, 8))
    assert_agrees_with_reference(
        model=model, data=data, algorithm=algorithm, batch_size=batch_size, weight_decay=0.01, lr=0.01
    )


def test_an_interrupt_anywhere_in_writing_clients_state_loses_nothing(tmp_path, monkeypatch):
    objects, settings = job({"algorithm": "scaffold+fedbn", "rounds": 3, "executor": "reference"})
    straight, write = run(**objects, **settings), ClientStates.write
    for stop_at in range(0, 20, 3):
        calls = iter(range(10**6))

        def interrupted(*arguments, calls=calls, stop_at=stop_at):
            write(*arguments)
            if next(calls) == stop_at:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr(ClientStates, "write", interrupted)
            with pytest.raises(KeyboardInterrupt):
                run(**objects, **settings, out=tmp_path / str(stop_at))
        widefed.resume(tmp_path / str(stop_at), **objects)
        assert_same_run(tmp_path / str(stop_at), straight)


def test_state_too_large_for_memory_goes_to_disk_with_the_same_result(tmp_path, monkeypatch):
    objects, settings = job({"algorithm": "scaffold+ditto", "executor": "reference"})
    straight, mapped, memmap = run(**objects, **settings, rounds=5), [], np.memmap
    monkeypatch.setattr("widefed.federated.client_states.MEMORY_SHARE", 0)
    monkeypatch.setattr(np, "memmap", lambda *given, **more: mapped.append(given) or memmap(*given, **more))
    run(**objects, **settings, rounds=2, out=tmp_path)
    widefed.resume(tmp_path, rounds=5, **objects)
    assert mapped
    assert_same_run(tmp_path, straight)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"algorithm": "scaffold", "optimizer": "adam"}, "only for sgd"),
        ({"algorithm": "fednova", "optimizer": "adam"}, "only for sgd"),
        ({"algorithm": "scaffold", "lr": 0}, "divides by the learning rate"),
        ({"algorithm": "scaffold", "aggregate": "median"}, "median does not add the updates up"),
        ({"algorithm": "feddyn", "privacy": PRIVATE}, "would pile up"),
        ({"algorithm": "scaffold+fedbuff"}, "fedbuff takes updates late"),
        ({"algorithm": "fednova", "privacy": PRIVATE}, "also sends 'steps'"),
        ({"algorithm": "best-client", "privacy": PRIVATE}, "score from its rows"),
        ({"algorithm": "best-client", "aggregate": "krum"}, "only the best client.s update is taken"),
        ({"algorithm": "fedbuff", "privacy": PRIVATE}, "fastest clients fill the buffer"),
        ({"algorithm": "fedbuff:buffer=11"}, "never fill"),
        ({"algorithm": "scaffold+fedadam"}, "both decide the server's step"),
        ({"algorithm": "fednova+fedprox"}, "proximal"),
        ({"algorithm": "fedprox:0.1"}, "name:key=value"),
        ({"algorithm": "fedbn"}, "has none"),
        ({"algorithm": "fedper", "model": "linear"}, "nothing to federate"),
        ({"algorithm": "fedsgd", "work_factor": 2}, "one gradient"),
        ({"aggregate": "krum", "privacy": PRIVATE}, "krum does not add the updates up"),
        ({"aggregate": "median", "weighting": "examples"}, "claim any size"),
        ({"aggregate": "median", "compress": "topk"}, "what the others send would be discarded"),
        ({"algorithm": "fedprox:mu=0.1+fedadam"}, "join built-in names first"),
        ({"algorithm": "fedper+mine.py:Mine"}, "extend the other"),
        ({"aggregate": "krum:faulty=4"}, "at least 11"),
        ({"aggregate": "krum:keep=9"}, "would keep faulty"),
        ({"aggregate": "trimmed-mean", "per_round": 4}, "trims nothing"),
        ({"privacy": PRIVATE, "weighting": "examples"}, "privacy needs a bound .* Set weighting to uniform"),
        ({"privacy": PRIVATE, "faults": "noise:per_round=1"}, "another's update"),
        ({"faults": "noise:share=0.01"}, "none of them"),
        ({"faults": "noise:per_round=11"}, "only 10 updates"),
        (
            {"faults": "label-flip", "loss": "mse", "data": [(torch.ones(2, 1), torch.ones(2))] * 5},
            "needs class labels",
        ),
        ({"deadline": 1}, "needs speed or bandwidth"),
        ({"speed": [1, 2]}, "lists 2 numbers, and there are 10 clients"),
        ({"bandwidth": "10 MB"}, "should be a number above 0"),
        ({"speed": "lognormal"}, "median must be given"),
    ],
)
def test_invalid_combinations_are_refused_with_the_reason(settings, reason):
    with pytest.raises(widefed.InputError, match=reason):
        run(**settings)
