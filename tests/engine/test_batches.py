"""Inputs that are dicts or tuples, and batch sources, on both executors against a plain PyTorch loop."""

import copy
import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from engine.executor_helpers import everyone, local_work, weights_by_client
from helpers import seeded
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector

from widefed.data.federation import Examples
from widefed.engine import evaluation
from widefed.engine.choice import choose_engine
from widefed.engine.learner import Learner
from widefed.engine.objective import Objective
from widefed.engine.work import StepKind, Workload

# At a batch size of 40, the last batches are stacked (3 and 3), traced alone (5) and run by the module (37).
SIZES, WORK = [123, 83, 77, 45], local_work(40, epochs=3)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.dense, self.head = nn.Embedding(7, 4), nn.Linear(2, 4), nn.Linear(4, 3)

    def forward(self, tokens, mask, numbers):
        numbers = numbers if isinstance(numbers, torch.Tensor) else numbers["left"] - numbers["right"]
        return self.head(((self.embedding(tokens) * mask[..., None]).sum(1) + self.dense(numbers)).relu())


# Each gives the inputs that the engine holds. The dict's keys are not in the order of the arguments.
FORMS = {
    "tuple": lambda tokens, mask, numbers: (tokens, mask, numbers),
    "dict": lambda tokens, mask, numbers: {"numbers": numbers, "tokens": tokens, "mask": mask},
    "nested": lambda tokens, mask, numbers: (tokens, mask, {"left": 2 * numbers, "right": numbers}),
}


def columns(seed=0):
    """Tokens, a mask, numbers and labels."""
    generator, rows = torch.Generator().manual_seed(seed), sum(SIZES)
    return [
        torch.randint(7, (rows, 5), generator=generator),
        torch.rand(rows, 5, generator=generator) < 0.7,
        torch.randn(rows, 2, generator=generator),
        torch.randint(3, (rows,), generator=generator),
    ]


def examples(form, seed=0):
    *inputs, labels = columns(seed)
    return Examples.in_order(FORMS[form](*inputs), labels, SIZES).to(torch.device("cpu"), torch.float64)


def network():
    return seeded(Masked).double()


def engine_on(sets, executor):
    learner = Learner(network(), F.cross_entropy)
    start = learner.state()
    workload = Workload(WORK, sets, len(sets), 4 * len(sets), 0.1, False, frozenset({StepKind.PLAIN}))
    return choose_engine(learner, workload, executor, None, pytest.fail), start


def plain_loop(client, seed=0, noise=lambda _client, _epoch, _step: 0.0):
    net, (tokens, mask, numbers, labels) = network(), columns(seed)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    held, per_epoch = np.arange(SIZES[client]) + sum(SIZES[:client]), -(-SIZES[client] // 40)
    for step, rows in enumerate(itertools.chain(*WORK.batches(held, 3 * per_epoch, 0, 1, client))):
        optimizer.zero_grad()
        shifted = numbers[rows].double() + noise(client, step // per_epoch, step)
        F.cross_entropy(net(tokens[rows], mask[rows], shifted), labels[rows]).backward()
        optimizer.step()
    return parameters_to_vector(net.parameters())


def assert_trains_to(expected, sets, executor):
    engine, start = engine_on(sets, executor)
    tasks = [task for data in sets for task in everyone(start, data, WORK)]
    for _ in range(2):  # The second time, the steps are replayed.
        found = weights_by_client(engine.executor, tasks)
        torch.testing.assert_close(found, torch.stack(expected), rtol=0, atol=1e-12)
    assert (engine.name, engine.fallbacks) == ("batched" if executor == "auto" else "reference", [])


@pytest.mark.parametrize("form", FORMS)
def test_a_tree_of_inputs_trains_as_in_a_plain_loop(form, executor):
    assert_trains_to([plain_loop(client) for client in range(4)], [examples(form)], executor)


def test_runs_with_different_trees_share_a_stack(level):
    expected = [plain_loop(client, seed) for seed in (0, 1) for client in range(4)]
    assert_trains_to(expected, [examples("dict", seed) for seed in (0, 1)], "auto")


def keyed_noise(client, epoch, step):
    return 0.1 * client - 0.2 * epoch + 0.03 * step


class Augmented:
    """A whole batch source. It transforms all the batches that it is asked for at once."""

    def __call__(self, pool, rows, keys):
        inputs, targets = pool.take(rows.ravel())
        noise = np.repeat([keyed_noise(key.client, key.epoch, key.step) for key in keys], rows.shape[1])
        return inputs | {"numbers": inputs["numbers"] + torch.from_numpy(noise)[:, None]}, targets


def test_a_new_batch_source_gets_each_batchs_key(executor, monkeypatch):
    monkeypatch.setattr("widefed.engine.stacked.pools.MAX_STAGED_ROWS", 170)
    data = replace(examples("dict"), batch_source=Augmented())
    assert_trains_to([plain_loop(client, noise=keyed_noise) for client in range(4)], [data], executor)


@pytest.mark.parametrize("executor", ["auto", "reference"])
@pytest.mark.parametrize("form", FORMS)
def test_a_tree_of_inputs_is_evaluated_as_by_the_module(form, executor, monkeypatch, compiled_evaluation):
    monkeypatch.setitem(evaluation.BATCH_BYTES, "cpu", 50_000)
    data, (tokens, mask, numbers, labels) = examples(form), columns()
    engine, start = engine_on([data], executor)
    losses = F.cross_entropy(network()(tokens, mask, numbers.double()), labels, reduction="none")
    expected = [each.mean().item() for each in losses.split(SIZES)]
    assert engine.evaluator.score(start, data).by_holder()[0] == pytest.approx(expected, abs=1e-12)
    assert (bool(compiled_evaluation), engine.fallbacks) == (executor == "auto", [])


@pytest.mark.parametrize("form", FORMS)
def test_the_objective_differentiates_a_tree_of_inputs(form):
    learner, (tokens, mask, numbers, labels) = Learner(network(), F.cross_entropy), columns()
    objective = Objective(learner, learner.state(), examples(form), 0.0)
    batches = list(np.arange(20).reshape(2, 10))
    ((_, _, gradients),) = objective.gradients(learner.state().weights, batches)
    assert objective._stacks(np.stack(batches))
    for rows, gradient in zip(batches, gradients, strict=True):
        net = copy.deepcopy(learner.template)
        F.cross_entropy(net(tokens[rows], mask[rows], numbers[rows].double()), labels[rows]).backward()
        torch.testing.assert_close(gradient, parameters_to_vector(each.grad for each in net.parameters()))
