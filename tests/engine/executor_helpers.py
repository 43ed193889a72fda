"""Executors and tasks made directly, without a run around them."""

from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from widefed.algorithms.optimizers import SGD
from widefed.compiler.cpu.targets import native_target
from widefed.data.federation import Examples
from widefed.engine.builder import Builder
from widefed.engine.ladder import Ladder, Level
from widefed.engine.learner import Learner
from widefed.engine.reference import ReferenceExecutor
from widefed.engine.stacked.executor import StackedExecutor
from widefed.engine.stacked.pools import Pools
from widefed.engine.stacked.stack import Stack
from widefed.engine.work import ClientTask, LocalWork, StepKind, TaskSetup, Workload


def local_work(batch_size, epochs=None, steps=None):
    return LocalWork(SGD(), batch_size, epochs, steps)


def stacked_executor(learner, data, work, steps_before_capture):
    slots = len(data.sizes)
    pools = Pools([data], slots * work.batch_size)
    with mock.patch("widefed.engine.stacked.stack.STEPS_BEFORE_CAPTURE", steps_before_capture):
        stack = Stack(learner, pools.joined, work, slots, work.batch_size, Level.OWN_KERNELS, checked=False)
    return StackedExecutor(stack, pools)


KINDS = ["reference", "stacked", "compiled"]


def executor_of(kind, learner, data, work):
    """A stack captures a step at its second use."""
    if kind == "stacked":
        return stacked_executor(learner, data, work, 1)
    if kind == "reference":
        return ReferenceExecutor(learner, work)
    if not native_target():
        pytest.skip("widefed has no kernels for this processor")
    slots = len(data.sizes)
    workload = Workload(work, [data], 1, slots, 0.1, True, frozenset({StepKind.PLAIN}))
    return Builder(learner, workload, slots).build(Ladder(Level.OWN_KERNELS))


def everyone(start, data, work, round_number=1):
    """One task, in which every client trains at a learning rate of 0.1."""
    clients, steps = np.arange(len(data.sizes)), work.usual_steps(data.sizes)
    return [ClientTask(lambda _: TaskSetup(start), data, clients, steps, 0, round_number, 0.1, 0.0)]


def set_up(net, clients, dtype=torch.float32):
    inputs, targets = map(torch.cat, zip(*clients, strict=True))
    data = Examples.in_order(inputs, targets, [len(labels) for _, labels in clients])
    return Learner(net, F.cross_entropy), data.to(torch.device("cpu"), dtype)


def weights_by_client(executor, tasks):
    """Each client's flat weights after local training, in the order of tasks and clients."""
    found = {
        (trained.task_index, client): weights.clone()
        for trained in executor.train(tasks)
        for client, weights in zip(trained.clients.tolist(), trained.weights, strict=True)
    }
    return torch.stack([found[key] for key in sorted(found)])
