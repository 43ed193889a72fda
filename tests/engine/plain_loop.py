"""FedAvg on full batches in plain PyTorch, which shares no code with widefed."""

import copy

import torch
from torch.nn import functional as F


def federated_average(model, clients, optimizer, steps, rounds=2, loss=None, before_step=None):
    """`optimizer(parameters, round)` makes a client's. `loss(model, x, y, **context)` may be its loss."""
    model, total = copy.deepcopy(model), sum(len(y) for _, y in clients)
    for number in range(1, rounds + 1):
        average = {name: torch.zeros_like(each) for name, each in model.named_parameters()}
        for client, (x, y) in enumerate(clients):
            local = copy.deepcopy(model).train()
            own = optimizer([each for each in local.parameters() if each.requires_grad], number)
            for step in range(steps):

                def closure(local=local, own=own, x=x, y=y, client=client, step=step, number=number):
                    own.zero_grad()
                    context = {"start": model, "client": client, "step": step, "round": number}
                    value = loss(local, x, y, **context) if loss else F.cross_entropy(local(x), y)
                    value.backward()
                    if before_step:
                        before_step(local)
                    return value

                own.step(closure)
            for name, each in local.named_parameters():
                average[name] += each.detach() * len(y) / total
        model.load_state_dict(average, strict=False)
    return model
