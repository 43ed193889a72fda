"""What an algorithm sees of single messages, of clients' ids and rows, and of the model."""

import numpy as np
import pytest
import torch
from helpers import assert_same_model, exactly, pushing, random_clients, run

import widefed
from widefed.algorithms import FedAvg
from widefed.algorithms.compression import RandK

pytestmark = pytest.mark.usefixtures("without_reports")
DATA = random_clients([3, 0, 9, 5])
JOB = {"model": "linear", "data": DATA, "dtype": "float64", "rounds": 2}


class MeanByHand(FedAvg):
    reads_messages = True

    def server_update(self, server, aggregate):
        return server.weights + server.examples @ server.messages["update"] / server.examples.sum(), {}


def test_the_server_gets_each_message_in_client_order(executor):
    seen = {}

    class Reporting(MeanByHand):
        def client_update(self, client, trained):
            models, rows = map(client.model_with, trained), client.rows()
            first = [model(x[:1])[0] for model, (x, _) in zip(models, rows, strict=True)]
            return {
                "update": trained - client.start,
                "id": client.id.to(trained),
                "first": torch.stack(first),
            }

        def server_update(self, server, aggregate):
            models = [server.model_with(server.weights + update) for update in server.messages["update"]]
            seen.update(server.messages, senders=server.senders, clients=server.clients, models=models)
            return super().server_update(server, aggregate)

    result = run(**JOB, algorithm=Reporting(), executor=executor)
    assert_same_model(result.model, run(**JOB, executor="reference").model, 1e-12)
    assert seen["senders"].tolist() == seen["id"].flatten().tolist() == [0, 2, 3]
    assert seen["clients"] == 4
    for model, client, outputs in zip(seen["models"], (0, 2, 3), seen["first"], strict=True):
        assert model(DATA[client][0])[0].tolist() == exactly(outputs.tolist())


def test_a_rejected_message_is_not_among_them():
    class FailingAtTwo(MeanByHand):
        def client_update(self, client, trained):
            return {"update": trained.where(trained != 2, torch.nan)}

    with pytest.warns(widefed.RunWarning, match="rejected"):
        result = run(**pushing((1,), (2,), (7,)), algorithm=FailingAtTwo(), executor="reference")
    assert result.model.x.item() == 4


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"algorithm": MeanByHand(), "privacy": "gaussian:noise=1"}, "reads each client's message"),
        (
            {"algorithm": type("Unmarked", (MeanByHand,), {"reads_messages": False})()},
            "reads_messages = True",
        ),
    ],
)
def test_single_messages_need_the_attribute_and_no_privacy(settings, reason):
    with pytest.raises(widefed.InputError, match=reason):
        run(**JOB, **settings)


def test_randk_sends_k_entries_and_is_unbiased():
    update = torch.arange(1.0, 9).expand(4000, -1)
    sent = RandK(0.25).apply(update, [np.random.default_rng(0)] * len(update))
    assert sent.count_nonzero(1).unique().tolist() == [2]
    torch.testing.assert_close(sent.mean(0), update[0], rtol=0.1, atol=0)
    unscaled = RandK(0.25, feedback=True).apply(update[:1], [np.random.default_rng(0)])
    assert torch.equal(4 * unscaled[0], sent[0])
