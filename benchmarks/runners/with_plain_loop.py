"""FedAvg as a researcher would write it in PyTorch alone. A sweep is its runs, one after another."""

import itertools

import torch
from workload import JOB, Stopwatch, accuracy, build_model, train_client

torch.set_num_threads(JOB.threads)
watch = Stopwatch()
for lr, seed in itertools.product(JOB.rates, JOB.seeds):
    net = build_model(seed)
    weights = [parameter.detach() for parameter in net.parameters()]
    shared = [tensor.clone() for tensor in weights]
    for _ in range(JOB.rounds):
        watch.start_round()
        sums, examples = [torch.zeros_like(tensor) for tensor in weights], 0
        for client in torch.randperm(JOB.clients)[: JOB.per_round].tolist():
            torch._foreach_copy_(weights, shared)
            size = train_client(net, client, lr)
            torch._foreach_add_(sums, weights, alpha=size)
            examples += size
        shared = torch._foreach_div(sums, examples)
        watch.end_round()
        torch._foreach_copy_(weights, shared)
        score = accuracy(net)
    watch.accuracies.append(score)
watch.save()
