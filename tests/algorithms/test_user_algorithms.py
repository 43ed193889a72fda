"""A user's own algorithm, as an object or in a file, and the mistakes that it is held to."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from helpers import (
    Point,
    assert_same_model,
    assert_same_run,
    exactly,
    final_x,
    half_square,
    holding,
    pushing,
    run,
)

import widefed
from widefed.algorithms import FedAvg, FedProx
from widefed.cli.app import execute

pytestmark = pytest.mark.usefixtures("without_reports")
EXAMPLE = Path(__file__).parents[2] / "examples" / "fedsam.py"


@dataclass(frozen=True)
class Scaled(FedAvg):
    factor: float = 1.0

    def client_update(self, client, trained):
        return {"update": self.factor * (trained - client.start)}


def test_the_manual_shows_the_whole_example_and_it_is_short():
    code = EXAMPLE.read_text()
    assert len(code.splitlines()) <= 30
    assert code in (EXAMPLE.parents[1] / "docs" / "your-algorithm.md").read_text(encoding="utf-8")


def test_the_example_takes_two_rounds_by_hand(executor):
    # Each gradient is taken 1 further from the target: −5 and +3, so v = x = 0.5. Then −4.5 and +3.5.
    settings = {
        "data": [holding(4), holding(-2)],
        "lr": 0.5,
        "algorithm": f"{EXAMPLE}:FedSAM:rho=1",
        "executor": executor,
    }
    assert final_x(**settings) == exactly(0.5)
    assert final_x(**settings, rounds=2) == exactly(0.5 + (0.25 + 0.25))


def test_a_file_runs_sweeps_and_resumes_from_the_command_line_but_not_once_it_has_changed(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    file = Path(shutil.copy(EXAMPLE, tmp_path))
    job = ["--algorithm", "fedsam.py:FedSAM", "--rounds", "3", "--privacy", "gaussian:noise=0.01,clip=5"]
    assert execute(["sweep", *job, "--vary", "algorithm.rho=0,0.1", "--out", "sweep"]) == 0
    monkeypatch.chdir(tmp_path / "sweep")
    assert execute(["resume", ".", "--rounds", "5"]) == 0
    result = widefed.load(".").results[1]
    assert result.settings["algorithm"] == f"{file}:FedSAM:rho=0.1,momentum=0.5"
    assert result.summary["test_accuracy"] > 0.8
    file.write_text(file.read_text().replace("weights + self.rho", "weights - self.rho"))
    assert execute(["resume", ".", "--rounds", "6"]) == 2
    assert "computes other values" in capsys.readouterr().err
    file.write_text("raise SystemExit")
    assert execute(["report", "."]) == 0


def test_objects_are_varied_beside_names_and_passed_again_to_resume(tmp_path):
    job, own = pushing((1,), (3,)), [Scaled(3), Scaled(0.5)]
    sweep = widefed.sweep(**job, vary={"algorithm": ["fedavg", FedProx(0.2), *own]}, rounds=1, out=tmp_path)
    assert sweep.runs["algorithm"].tolist() == [
        "fedavg",
        "fedprox:mu=0.2",
        "<python>Scaled:factor=3",
        "<python>Scaled:factor=0.5",
    ]
    objects = {key: job[key] for key in ("model", "data", "loss")}
    with pytest.raises(widefed.InputError, match="Scaled, was a Python object"):
        widefed.resume(tmp_path, rounds=2, **objects)
    resumed = widefed.resume(tmp_path, rounds=2, **objects, algorithm=own)
    assert [result.model.x.item() for result in resumed.results] == [4, 4, 12, 2]
    varied = widefed.sweep(**job, algorithm=Scaled(), vary={"algorithm.factor": [2, 5]}, rounds=1)
    assert [result.model.x.item() for result in varied.results] == [4, 10]


def test_an_ordinary_class_serves_and_its_attributes_are_recorded(tmp_path):
    class Plain(FedAvg):
        def __init__(self, factor):
            self.factor = factor

        client_update = Scaled.client_update

    result = run(model="linear", algorithm=Plain(2), out=tmp_path)
    assert result.settings["algorithm"] == "<python>Plain:factor=2"
    assert_same_model(result.model, run(model="linear", server_lr=2).model)
    with pytest.raises(widefed.InputError, match="was Plain:factor=2, and resume was given Plain:factor=3"):
        widefed.resume(tmp_path, algorithm=Plain(3))


def test_its_random_draws_differ_by_round_and_repeat_after_a_resume(tmp_path):
    class Sparse(FedAvg):
        def client_update(self, client, trained):
            return {"update": (trained - client.start) * (torch.rand_like(trained) < 0.5)}

    job = pushing([1.0] * 50)
    run(**job, algorithm=Sparse(), rounds=2, out=tmp_path)
    widefed.resume(
        tmp_path, rounds=4, algorithm=Sparse(), **{key: job[key] for key in ("model", "data", "loss")}
    )
    straight = run(**job, algorithm=Sparse(), rounds=4)
    assert_same_run(tmp_path, straight)
    assert straight.model.x.unique().numel() > 2


def test_it_can_weigh_clients_by_their_loss_and_remember_their_last_model(executor):
    class Fair(FedAvg):
        def client_state(self, weights):
            return {"last": weights}

        def client_update(self, client, trained):
            loss, _ = client.score(client.state["last"])
            return {"update": loss * (trained - client.start), "loss": loss}

        def remember(self, client, trained, sent):
            return {"last": trained}

        def server_update(self, server, aggregate):
            return server.weights + aggregate["update"] / aggregate["loss"], {}

    # Losses 0.5 and 4.5 weigh 0.5 and 1.5 to 1.4. Then 0.125 and 1.125 weigh −0.2 and 0.8 to 0.7.
    settings = {
        "data": [holding(1), holding(3)],
        "lr": 0.5,
        "rounds": 2,
        "chunk_size": 1,
        "executor": executor,
    }
    assert final_x(**settings, algorithm=Fair()) == exactly(2.1)


def test_a_general_step_keeps_the_correction_that_it_inherits(executor):
    class Doubled(FedProx):
        def gradient(self, client, weights, gradient_at):
            return 2 * gradient_at(weights)

    x = run(**pushing((3, 4)), algorithm=Doubled(0.1), local_steps=2, executor=executor).model.x
    assert x.tolist() == exactly([11.4, 15.2])


def test_a_class_that_would_silently_be_another_algorithm_is_refused():
    with pytest.raises(widefed.InputError, match="sets mu, which has no effect"):
        run(algorithm=type("Strong", (FedProx,), {"mu": 5.0}))
    with pytest.raises(widefed.InputError, match="both decide the clients' objective"):
        run(algorithm=type("Both", (FedProx, widefed.algorithms.Scaffold), {}))


def smuggling():
    hidden = {}

    def client_update(_, client, trained):
        hidden["weights"] = trained[0]
        return {"update": trained}

    return {"client_update": client_update, "server_update": lambda _, server, mean: (hidden["weights"], {})}


def counting(self, client, trained):
    self.calls = getattr(self, "calls", 0) + 1
    return {"update": trained}


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        (
            {"client_update": lambda _, client, w: {"update": w / w.norm()}},
            "client_update mixes clients.*dim=-1",
        ),
        ({"gradient": lambda _, client, w, at: at(w) - at(w).mean()}, "gradient mixes clients"),
        (
            {"correction": lambda _, client: (1 / client.steps.max(), client.start)},
            "correction mixes clients",
        ),
        (
            {"client_update": lambda _, client, w: {"update": w / w.norm(dim=-1)}},
            r"failed at line \d+ of test_user_algorithms.py",
        ),
        ({"client_update": lambda _, client, w: w - client.start}, "must return a dict"),
        ({"client_update": lambda _, client, w: {"delta": w}}, "whose 'update'"),
        ({"client_update": lambda _, client, w: {"update": w.sub_(client.start)}}, "changes its arguments"),
        ({"client_update": counting}, "or the algorithm itself"),
        ({"server_update": lambda _, server, mean: server.weights}, r"must return \(weights, state\)"),
        (
            {"server_update": lambda _, server, mean: (server.weights, {"new": mean["update"]})},
            "entries that server_state made",
        ),
        ({"remember": lambda _, client, w, sent: {"last": w}}, "entries that client_state made"),
        ({"gradient": lambda _, client, w, at: w}, "calling gradient_at at least once"),
        ({"correction": lambda _, client: client.start}, r"must return \(λ, c\)"),
        ({"server_updates": lambda *_: None}, "Did you mean 'server_update'"),
        ({"aggregate": lambda *_: None}, "aggregate is never called. Choose from"),
        (
            {"client_update": lambda _, client, w: {"update": w / w.norm() if client.round > 5 else w}},
            "mixes clients",
        ),
        (
            {"memory": [], "broadcast": lambda self, state: self.memory.append(1) or {}},
            "or the algorithm itself",
        ),
        (smuggling(), "server_update depends on more than its arguments"),
        ({"kept_local": lambda _, model: None}, "must return a list of names"),
        ({"kept_local": lambda _, model: ["head"]}, "Unknown parameter or buffer"),
    ],
)
def test_a_mistake_is_named_before_training(functions, message):
    with pytest.raises(widefed.InputError, match=message):
        run(model="linear", rounds=9, algorithm=type("Mine", (FedAvg,), functions)())


def test_what_is_no_algorithm_is_refused():
    for algorithm in (Point(), half_square, "torch.nn:Linear", 3):
        with pytest.raises(widefed.InputError, match=r"must extend widefed\.algorithms\.FedAvg"):
            run(algorithm=algorithm)
