"""Recurrent layers as one operation, against PyTorch's own layers and autograd."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from helpers import assert_same_model, random_clients, run, seeded
from torch import nn
from torch.utils.checkpoint import checkpoint

from widefed.compiler.batching import StackedGraph
from widefed.compiler.cpu.arena import Arenas
from widefed.compiler.cpu.executable import Executable
from widefed.compiler.cpu.targets import native_target
from widefed.compiler.cpu.threads import run_jobs
from widefed.compiler.graphs import Branches, record_graph
from widefed.compiler.ir.program import Call, Program
from widefed.compiler.lowering.graph import lower_graph
from widefed.compiler.recurrent.layers import WholeRecurrences
from widefed.compiler.recurrent.ops import recurrence, recurrence_backward
from widefed.compiler.torch_internals import leaves_in
from widefed.engine.learner import Learner
from widefed.engine.stacked.tracing import trace_gradients, trace_outputs

KINDS = {"lstm": nn.LSTM, "gru": nn.GRU, "tanh": nn.RNN, "relu": partial(nn.RNN, nonlinearity="relu")}


def random_case(kind, seed, hidden=(1, 5), batch=(1, 2), **fixed):
    """A function from a layer's inputs, initial states and parameters to its results and gradients."""
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    options = {name: choose([False, True]) for name in ("bias", "batch_first", "bidirectional")}
    layer = KINDS[kind](3, choose(hidden), **options | {"num_layers": choose([1, 2, 3])} | fixed).double()
    inputs = torch.randn(choose([1, 4]), choose(batch), 3).double()
    initial = [torch.randn_like(each) for each in leaves_in(layer(inputs)[1])]
    names = [name for name, _ in layer.named_parameters()]

    def step(inputs, *rest, order=1):
        states = tuple(rest[:2]) if kind == "lstm" else rest[0]
        parameters = dict(zip(names, rest[len(initial) :], strict=True))
        results = leaves_in(torch.func.functional_call(layer, parameters, (inputs, states)))
        for left in reversed(range(order)):
            loss = sum(each.sigmoid().sum() for each in results)
            results += torch.autograd.grad(loss, (inputs, *rest), create_graph=left > 0)
        return results

    return step, [each.detach().requires_grad_() for each in (inputs, *initial, *layer.parameters())]


def assert_close(ours, theirs):
    torch.testing.assert_close(list(ours), list(theirs), rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", KINDS)
def test_a_stack_gives_each_client_pytorchs_results_and_gradients(kind, seed):
    step, arguments = random_case(kind, seed)
    with WholeRecurrences():
        graph = record_graph(step, arguments)
    assert {recurrence, recurrence_backward} <= {node.target for node in graph.nodes}
    stacks = [torch.randn(2, *each.shape).double() for each in arguments]
    results = StackedGraph(graph, {})(stacks)
    for client in range(2):
        assert_close([each[client] for each in results], step(*(s[client].requires_grad_() for s in stacks)))


def compiled_results(step, arguments, like):
    with WholeRecurrences():
        graph = record_graph(step, arguments)
    program = Program(native_target().lanes(arguments[0].dtype))
    stacks = [each.detach()[None] for each in arguments]
    results = [torch.full((1, *each.shape), torch.nan, dtype=each.dtype) for each in like]
    values = lower_graph(program, graph, [program.argument(each) for each in stacks])
    for result, value in zip(results, values, strict=True):
        program.write((program.argument(result), value))
    executable = Executable(program, program.empty([1], torch.int64), native_target())
    assert not any(isinstance(stage, Call) for stage in executable.stages)
    run_jobs(executable.jobs(stacks + results, Arenas(), {0: np.zeros((1, 1), np.int64)}))
    return [each[0] for each in results]


@pytest.mark.skipif(not native_target(), reason="needs a processor that kernels are generated for")
@pytest.mark.parametrize(("seed", "hidden"), [(0, 64), (1, 5), (2, 1)])
@pytest.mark.parametrize("kind", KINDS)
def test_the_compiled_loops_give_pytorchs_results_and_gradients(kind, seed, hidden):
    step, arguments = random_case(kind, seed, [hidden], (1, 7), num_layers=1 + (hidden == 1))
    expected = step(*arguments)
    assert_close(compiled_results(step, arguments, expected), expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("dropout", "order"), [(0.4, 1), (0.0, 2)])
def test_dropout_between_layers_and_second_derivatives(kind, dropout, order):
    step, arguments = random_case(kind, 0, num_layers=3, dropout=dropout)
    expected = seeded(lambda: step(*arguments, order=order))
    with WholeRecurrences():
        assert_close(seeded(lambda: step(*arguments, order=order)), expected)


class Net(nn.Module):
    def __init__(self, layer, wiring=lambda layer, x: layer(x)[0]):
        super().__init__()
        self.first, self.layer, self.head = nn.Linear(2, 3), layer, nn.Linear(4, 3)
        self.wiring = wiring

    def forward(self, x):
        return self.head(self.wiring(self.layer, self.first(x).transpose(0, 1))[-1])


def test_the_graph_does_not_grow_with_the_sequence():
    net = Net(nn.LSTM(3, 4, 2, dropout=0.5), lambda layer, x: layer(x)[0].relu_())
    learner = Learner(net, nn.functional.cross_entropy)

    def operations(length):
        inputs = torch.randn(2, length, 2)
        graphs = (
            trace_gradients(learner, (inputs, torch.tensor([0, 1]))),
            trace_outputs(learner, inputs, Branches()),
        )
        return [node.target for graph in graphs for node in graph.nodes]

    short = operations(2)
    assert short == operations(30)
    assert (short.count(recurrence), short.count(recurrence_backward)) == (4, 2)


def continued(layer, x):
    return layer(x[2:], layer(x[:2])[1])[0]


NETS = {
    "both directions": lambda: Net(nn.LSTM(3, 2, 2, bidirectional=True)),
    "frozen": lambda: Net(nn.GRU(3, 4).requires_grad_(False)),
    "called twice": lambda: Net(nn.LSTM(3, 4, bias=False), continued),
    "only the last cell": lambda: Net(nn.LSTM(3, 4), lambda layer, x: layer(x)[1][1]),
    "projected": lambda: Net(nn.LSTM(3, 5, proj_size=4)),
    "checkpointed": lambda: Net(nn.LSTM(3, 4), lambda layer, x: checkpoint(layer, x, use_reentrant=False)[0]),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", NETS)
def test_it_trains_as_on_the_reference_executor(name):
    data = random_clients([12, 12, 7], shape=(4, 2))
    job = {"model": seeded(NETS[name]), "data": data, "batch_size": 2, "rounds": 2, "dtype": "float32"}
    batched = run(**job, lr=0.1)
    assert (batched.summary["executor"], batched.summary["fallbacks"]) == ("batched", [])
    assert_same_model(batched.model, run(**job, lr=0.1, executor="reference").model, 1e-5)
    assert (batched.model.first.weight - job["model"].first.weight).abs().max() > 1e-4
