"""Flower's client. Its workers import this module, so each builds its model and maps the data once."""

import math

import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from workload import JOB, PLAN, data, local_trainer


def train(message, context):
    torch.set_num_threads(PLAN.threads)
    trainer, config, client = local_trainer(), JOB.config, int(context.node_config["partition-id"])
    size = int(data().offsets[client + 1] - data().offsets[client])
    trainer.model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    trainer.train(client, config.epochs * math.ceil(size / config.batch_size), config.lr)
    reply = {
        "arrays": ArrayRecord(trainer.model.state_dict()),
        "metrics": MetricRecord({"num-examples": size}),
    }
    return Message(RecordDict(reply), reply_to=message)
