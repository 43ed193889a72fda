"""Personal models: by hand, against plain PyTorch, and as they are saved."""

import copy

import pandas as pd
import pytest
import torch
import zoo
from helpers import Point, assert_same_model, exactly, half_square, holding, random_clients, run, seeded
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

import widefed
from widefed.cli.app import execute

pytestmark = pytest.mark.usefixtures("without_reports")
POINT = {"model": Point(), "loss": half_square, "batch_size": "full", "lr": 0.5}


def normed():
    return seeded(
        lambda: nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 3)).double()
    )


def personal_xs(result):
    return [result.personal_model(name).x.item() for name in result.clients["client"]]


def test_fine_tuning_takes_each_client_from_the_final_model_and_leaves_that_alone(executor):
    # The global model is 1. Two halvings of the distance to 0 and to 4 follow. An empty client stays.
    result = run(**POINT, data=[holding(0), holding(4), holding()], finetune=2, executor=executor)
    assert result.model.x.item() == exactly(1)
    assert personal_xs(result) == exactly([0.25, 3.25, 1])
    assert result.clients["personal_loss"][:2].tolist() == exactly([0.25**2 / 2, 0.75**2 / 2])


def test_ditto_takes_two_rounds_as_its_paper_says(executor):
    # w goes 0 → 1 → 1.5. The second client's v goes 0 → 2 → 2 − 0.5·((2 − 4) + 0.2·(2 − 1)).
    result = run(
        **POINT, data=[holding(0), holding(4)], algorithm="ditto:lam=0.2", rounds=2, executor=executor
    )
    assert result.model.x.item() == exactly(1.5)
    assert personal_xs(result) == exactly([0.1, 2.9])


@pytest.mark.parametrize("lam", [0, 1])
def test_ditto_ends_between_each_clients_optimum_and_the_global_one(lam):
    result = run(**POINT, data=[holding(0), holding(4)], algorithm=f"ditto:lam={lam}", rounds=50)
    assert personal_xs(result) == exactly([(own + lam * 2) / (1 + lam) for own in (0, 4)])


@pytest.mark.parametrize(("algorithm", "layer"), [("fedper", "3."), ("fedper:head=0", "0."), ("fedbn", "1.")])
def test_local_layers_match_a_plain_loop_that_averages_only_the_others(executor, algorithm, layer):
    net, data = normed(), random_clients([8, 8, 8])
    models = [copy.deepcopy(net) for _ in data]
    for _ in range(3):
        for model, (inputs, labels) in zip(models, data, strict=True):
            stepper = torch.optim.SGD(model.parameters(), 0.3)
            for _ in range(2):
                stepper.zero_grad()
                F.cross_entropy(model(inputs), labels).backward()
                stepper.step()
        shared = {
            key: sum(each.state_dict()[key] for each in models) / 3
            for key in net.state_dict()
            if not key.startswith(layer)
        }
        for model in models:
            model.load_state_dict(shared, strict=False)
    result = run(
        model=net, data=data, algorithm=algorithm, lr=0.3, local_steps=2, rounds=3, executor=executor
    )
    for client, model in enumerate(models):
        assert_same_model(result.personal_model(client), model, 1e-12)
    travelling = sum(value.nbytes for key, value in net.state_dict().items() if key in shared)
    assert result.metrics.loc[0, ["bytes_up", "bytes_down"]].tolist() == [3 * travelling] * 2
    net.load_state_dict(shared, strict=False)
    assert_same_model(result.model, net, 1e-12)


@pytest.mark.parametrize(
    "settings", [{"algorithm": "fedper"}, {"algorithm": "ditto+fedbn"}, {"algorithm": "fedbn", "finetune": 1}]
)
def test_saved_models_give_the_scores_that_were_reported(settings, tmp_path):
    data = dict(zip(["../a", "b", "c", "d"], random_clients([20, 30, 10, 20]), strict=True))
    job = {"model": normed(), "data": data, "per_round": 1, "rounds": 2, "test_share": 0.2, "out": tmp_path}
    result, loaded = run(**job, **settings), widefed.load(tmp_path, model=normed())
    clients = pd.read_csv(tmp_path / "clients.csv").set_index("client")
    assert 1 <= clients["personal_model"].count() <= (4 if "finetune" in settings else 2)
    for name, row in clients.iterrows():
        net, own = (
            normed().eval(),
            load_file(tmp_path / row["personal_model"]) if pd.notna(row["personal_model"]) else {},
        )
        net.load_state_dict(load_file(tmp_path / "model.safetensors") | own)
        everything = F.cross_entropy(net(data[name][0]), data[name][1]).item()
        assert 0.8 * row["personal_loss"] + 0.2 * row["personal_test_loss"] == exactly(everything)
        assert_same_model(result.personal_model(name), net)
        assert_same_model(loaded.personal_model(name), net)
    pooled = (clients["personal_test_loss"] * clients["test_examples"]).sum() / 16
    assert [result.summary["personal_test_loss"], result.metrics["personal_test_loss"].iloc[-1]] == exactly(
        [pooled] * 2
    )


def test_tied_weights_stay_tied_in_a_personal_model():
    net = run(model=seeded(zoo.tied), data=random_clients([9, 9]), algorithm="fedper:head=b").personal_model(
        1
    )
    assert net.a.weight is net.b.weight
    assert not torch.equal(net.a.weight, seeded(zoo.tied).a.weight)


def test_under_label_skew_personal_models_beat_the_global_one_on_rows_held_out_for_all_runs_alike():
    algorithms = ["fedavg", "fedper", "ditto"]
    sweep = widefed.sweep(vary={"algorithm": algorithms}, partition="shards", rounds=8, progress=False)
    assert [result.settings["test_share"] for result in sweep.results] == [0.2] * 3
    assert_same_model(sweep.results[0].model, sweep.results[2].model, 1e-5)
    assert (
        sweep.runs["personal_test_accuracy"][1:] > sweep.results[0].clients["test_accuracy"].mean() + 0.05
    ).all()


def test_a_client_that_flips_labels_fine_tunes_on_them():
    clients = run(faults="label-flip", finetune=10, model="linear").clients
    assert clients["faulty"].equals(clients["personal_accuracy"] < 0.2)


def test_arrays_lose_no_row_unasked():
    assert run(model="mlp1", data=random_clients([20, 20]), finetune=1).summary["examples"] == 40


def test_predict_and_compare_use_a_clients_own_model(tmp_path):
    # The two sites give opposite answers, so no one model can serve both.
    x = torch.linspace(-1, 1, 120).repeat(2).numpy()
    table = pd.DataFrame({"x": x, "site": ["north"] * 120 + ["south"] * 120})
    table["y"] = (table["x"] > 0) == (table["site"] == "north")
    table.to_csv(tmp_path / "rows.csv", index=False)
    job = {
        "data": tmp_path / "rows.csv",
        "target": "y",
        "client_column": "site",
        "rounds": 10,
        "algorithm": "fedper",
    }
    run(**job, out=tmp_path / "run")
    arguments = [
        "predict",
        str(tmp_path / "run"),
        str(tmp_path / "rows.csv"),
        "--out",
        str(tmp_path / "out.csv"),
    ]
    assert execute([*arguments, "--client", "south"]) == 0
    assert (pd.read_csv(tmp_path / "out.csv")["prediction"] == (x < 0)).mean() > 0.95
    assert execute([*arguments, "--client", "west"]) == 2
    summary = widefed.compare(**job, seeds=2, tune=False, progress=False).summary
    assert summary["federated"]["own_accuracy"] > 0.95 > 0.7 > summary["pooled"]["own_accuracy"]
