"""FedAvg in Flower's simulation engine, on Ray."""

import flower_client
import torch
from flwr.app import ArrayRecord, MetricRecord
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from workload import DEVICE, JOB, PER_ROUND, PLAN, Stopwatch, accuracy, local_trainer

client, server = ClientApp(), ServerApp()
client.train()(flower_client.train)


@server.main()
def serve(grid, context):
    grid.pull_interval = 0.02  # The default, 0.1 s, would add its own wait to every round.
    torch.set_num_threads(PLAN.workers * PLAN.threads)  # The clients are idle while the server works.
    net, stopwatch = local_trainer().model, Stopwatch()

    def score(round_number, arrays):
        if round_number:
            stopwatch.end_round()
        if round_number and JOB.test_rows:
            net.load_state_dict(arrays.to_torch_state_dict())
            stopwatch.accuracies = [accuracy()]
        stopwatch.start_round()
        return MetricRecord()

    strategy = FedAvg(
        fraction_train=PER_ROUND / JOB.clients,
        fraction_evaluate=0.0,
        min_train_nodes=PER_ROUND,
        min_available_nodes=JOB.clients,
    )
    strategy.start(grid, ArrayRecord(net.state_dict()), PLAN.rounds, evaluate_fn=score)
    stopwatch.save()


run_simulation(
    server,
    client,
    JOB.clients,
    backend_config={
        "client_resources": {"num_cpus": 1, "num_gpus": 0.99 / PLAN.workers if DEVICE.type == "cuda" else 0},
        "init_args": {"num_cpus": PLAN.workers, "_node_ip_address": "127.0.0.1", "log_to_driver": False},
    },
)
