"""The page for Flower's users, against Flower's own code: its app, and the rows of its tables."""

import inspect
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from deployment.fake_grid import imitate_flowers_processes

import widefed

PAGE = (Path(__file__).parents[2] / "docs/from-flower.md").read_text(encoding="utf-8")
# For each row of a table that opens with a class of Flower's: its name, its arguments and widefed's flags.
ROWS = {
    name: (arguments, flags)
    for name, arguments, flags in re.findall(
        r"^\| `(\w+)(?:\((.*?)\))?`[^|]*\| `(--.*?)`", PAGE, re.MULTILINE
    )
}


@pytest.fixture
def page(tmp_path, monkeypatch):
    """The variables of the page's two programs."""
    imitate_flowers_processes(tmp_path, monkeypatch)
    monkeypatch.chdir(tmp_path)
    variables = {}
    for code in re.findall(r"^```py(?:thon)?\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL):
        exec(code, variables)
    return variables


def grid_of(page):
    from flwr.app import Context, RecordDict

    contexts = {each: Context(1, each, {"partition-id": each}, RecordDict(), {}) for each in range(5)}

    def send_and_receive(messages, timeout):
        return [page["client_app"](each, contexts[each.metadata.dst_node_id]) for each in messages]

    return SimpleNamespace(get_node_ids=lambda: list(contexts), send_and_receive=send_and_receive)


def in_flower_and_widefed(page, name, rounds=3, tau="0.001", **changes):
    """The final weights under a row of the table of strategies, in float64."""
    from flwr.app import ArrayRecord, ConfigRecord
    from flwr.serverapp import strategy

    net = page["net"].double()
    clients = page["clients"] = [(x.double(), y) for x, y in page["clients"]]
    arguments, flags = (text.replace("tau=0.001", f"tau={tau}") for text in ROWS[name])
    server = getattr(strategy, name)(fraction_evaluate=0, **eval(f"dict({arguments})"))
    first, config = ArrayRecord(net.state_dict()), ConfigRecord({"lr": 0.1})
    theirs = server.start(grid_of(page), first, num_rounds=rounds, train_config=config).arrays
    settings = {key.replace("-", "_"): value for key, value in re.findall(r"--(\S+) (\S+)", flags)} | changes
    job = {"rounds": rounds, "local_steps": 5, "batch_size": "full", "lr": 0.1, "executor": "reference"}
    ours = widefed.run(model=net, data=clients, **job, **settings).model
    return dict(theirs.to_torch_state_dict()), dict(ours.state_dict())


def agree(theirs, ours):
    return all(torch.allclose(theirs[key], ours[key], rtol=0, atol=1e-9) for key in ours)


def test_the_two_programs_end_with_the_same_weights(page):
    page["server_app"](grid_of(page), None)
    torch.testing.assert_close(torch.load("model.pt"), page["result"].model.state_dict())


@pytest.mark.parametrize("name", ["FedAvg", "FedAvgM", "FedMedian", "FedTrimmedAvg", "Krum"])
def test_a_strategy_that_is_called_the_same_gives_the_same_weights(page, name):
    assert agree(*in_flower_and_widefed(page, name))


def test_multi_krum_differs_only_in_its_weighting(page):
    assert not agree(*in_flower_and_widefed(page, "MultiKrum"))
    page["clients"] = [(x[:20], y[:20]) for x, y in page["clients"]]
    assert agree(*in_flower_and_widefed(page, "MultiKrum"))


@pytest.mark.parametrize("name", ["FedAdagrad", "FedYogi"])
def test_an_adaptive_strategy_differs_only_in_its_first_second_moment(page, name):
    assert not agree(*in_flower_and_widefed(page, name))
    assert agree(*in_flower_and_widefed(page, name, tau="1e-14"))


def test_flowers_adam_also_scales_the_servers_learning_rate(page):
    factor = (1 - 0.99**2) ** 0.5 / (1 - 0.9**2)
    assert f"{factor:.2f} in round 1," in PAGE
    assert not agree(*in_flower_and_widefed(page, "FedAdam", rounds=1, tau="1e-14"))
    assert agree(*in_flower_and_widefed(page, "FedAdam", rounds=1, tau="1e-14", server_lr=0.1 * factor))


def test_the_tables_name_flowers_classes_and_their_parameters(page):
    from flwr.serverapp import strategy

    classes = vars(strategy) | vars(pytest.importorskip("flwr_datasets.partitioner"))
    assert len(ROWS) == 20
    for name, (arguments, _) in ROWS.items():
        assert set(re.findall(r"(\w+)=", arguments)) <= inspect.signature(classes[name]).parameters.keys()
