"""Flower's client. Its workers import this module, so each builds its model and maps the data once."""

import functools

import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from workload import JOB, build_model, train_client


@functools.cache
def _net():
    torch.set_num_threads(JOB.threads)
    return build_model()


def train(message, context):
    net = _net()
    net.load_state_dict(message.content["arrays"].to_torch_state_dict())
    size = train_client(net, int(context.node_config["partition-id"]), JOB.lrs[0])
    reply = {"arrays": ArrayRecord(net.state_dict()), "metrics": MetricRecord({"num-examples": size})}
    return Message(RecordDict(reply), reply_to=message)
