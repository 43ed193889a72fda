"""FedAvg in Flower's simulation engine, on Ray."""

import flower_client
from flwr.app import ArrayRecord, MetricRecord
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from workload import DEVICE, JOB, Stopwatch, accuracy, build_model

client, server = ClientApp(), ServerApp()
client.train()(flower_client.train)


@server.main()
def serve(grid, context):
    grid.pull_interval = 0.02  # The default, 0.1 s, would add its own wait to every round.
    net, stopwatch = build_model(), Stopwatch()

    def score(round_number, arrays):
        if round_number:
            stopwatch.end_round()
            net.load_state_dict(arrays.to_torch_state_dict())
            stopwatch.accuracies = [accuracy(net)]
        stopwatch.start_round()
        return MetricRecord()

    strategy = FedAvg(
        fraction_train=JOB.per_round / JOB.clients,
        fraction_evaluate=0.0,
        min_train_nodes=JOB.per_round,
        min_available_nodes=JOB.clients,
    )
    strategy.start(grid, ArrayRecord(net.state_dict()), JOB.rounds, evaluate_fn=score)
    stopwatch.save()


run_simulation(
    server,
    client,
    JOB.clients,
    backend_config={
        "client_resources": {"num_cpus": 1, "num_gpus": 0.99 / JOB.workers if DEVICE.type == "cuda" else 0},
        "init_args": {"num_cpus": JOB.workers, "_node_ip_address": "127.0.0.1", "log_to_driver": False},
    },
)
