"""A thread's copy of the module, and finding out whether copies can run side by side."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from widefed.compiler.draws import constant_draws
from widefed.compiler.rules import empty_stack
from widefed.compiler.torch_internals import Intercept, is_random
from widefed.data.federation import Examples
from widefed.engine.learner import Learner, trained_parameters
from widefed.engine.python_state.snapshot import Snapshot
from widefed.engine.python_state.variables import Scope, Variable
from widefed.randomness import fork_global_rngs, python_generators

PROBE_ROWS = 4
TOLERANCE = 1e-3  # Between the losses in two layouts.
# All threads draw from PyTorch's global generator, so a layer that draws has it to itself while it runs.
_GENERATOR_LOCK = threading.RLock()


class Plan(NamedTuple):
    channels_last: bool  # For convolutions' filters. A model that takes a `view` of an image cannot use it.
    drawing_layers: frozenset[str]  # The qualified names of their classes.


def filters_laid_out(like: Tensor, slots: int, channels_last: bool) -> Tensor:
    return empty_stack(like, slots) if channels_last else like.new_empty((slots, *like.shape))


class Worker:
    def __init__(self, learner: Learner, drawing_layers: frozenset[str] = frozenset()) -> None:
        self.learner = learner.with_template(learner.template, learner.loss)
        self.generator = torch.empty(0)  # The state of the client's.
        self._others: list[Tensor] = []  # The generator's state before each layer that is now running.
        module = self.learner.train()
        # A variable that the threads share must stay as it is, however harmless its changes otherwise are.
        self._variables = Snapshot(
            module,
            learner.loss,
            lambda each: each.scope is not Scope.OWN or each.path not in learner.harmless,
            restorable=False,
        )
        for layer in module.modules():
            if type(layer).__qualname__ in drawing_layers:
                layer.register_forward_pre_hook(self._take_generator, prepend=True)
                layer.register_forward_hook(self._return_generator, always_call=True)

    def changed_variables(self) -> list[Variable]:
        return self._variables.changed() + self._variables.generators_used()

    @contextmanager
    def holding(self, weights: Sequence[Tensor], buffers: Sequence[Tensor]) -> Iterator[None]:
        """The module trains in the memory of `weights`, and `buffers` are written at the end."""
        for parameter, memory in zip(self.learner.parameters, weights, strict=True):
            parameter.data = memory
        with torch.no_grad():
            for own, given in zip(self.learner.buffers().values(), buffers, strict=True):
                own.copy_(given)
            yield
            for own, given in zip(self.learner.buffers().values(), buffers, strict=True):
                given.copy_(own)

    def _take_generator(self, *_call: object) -> None:
        _GENERATOR_LOCK.acquire()
        self._others.append(torch.get_rng_state())
        if len(self._others) == 1:
            torch.set_rng_state(self.generator)

    def _return_generator(self, *_call: object) -> None:
        before = self._others.pop()
        if not self._others:
            self.generator = torch.get_rng_state()
            torch.set_rng_state(before)
        _GENERATOR_LOCK.release()


def plan_threads(learner: Learner, data: Examples) -> Plan | None:
    """None if the model keeps state in Python, or draws other than from PyTorch's generator in a layer."""
    with fork_global_rngs(learner.device), suppress(RuntimeError):  # A scripted layer takes no hooks.
        worker, generators = Worker(learner), python_generators()
        loss = partial(_loss, worker, data)
        with _layers_that_draw(worker.learner.module) as drawing:
            expected = loss(channels_last=False)
        if None in drawing or worker.changed_variables() or generators != python_generators():
            return None
        channels_last = False
        with suppress(RuntimeError):
            has_filters = any(each.ndim == 4 for each in learner.parameters)
            channels_last = has_filters and bool(loss(channels_last=True).isclose(expected, TOLERANCE))
        return Plan(channels_last, frozenset(type(layer).__qualname__ for layer in drawing))
    return None


def _loss(worker: Worker, data: Examples, channels_last: bool) -> Tensor:
    """Of a step from the template's weights, which also takes the gradient."""
    learner, (inputs, targets) = worker.learner, data.first_rows(PROBE_ROWS)
    trained = (each.detach() for each in trained_parameters(learner.template))
    weights = [filters_laid_out(each, 1, channels_last)[0].copy_(each) for each in trained]
    buffers = [learner.template.get_buffer(name).clone() for name in learner.buffer_names]
    with worker.holding(weights, buffers), constant_draws():
        return learner.gradients(learner.without_padding(inputs), targets)[0]


@contextmanager
def _layers_that_draw(module: nn.Module) -> Iterator[set[nn.Module | None]]:
    """None stands for a draw in the loss or in the backward pass.

    It also stands for any draw of a model that sets the generator, as activation checkpointing does. To show
    that, the generator is moved on after every operation.
    """
    running: list[nn.Module | None] = [None]
    found: set[nn.Module | None] = set()
    state, was_set = torch.get_rng_state(), False

    def handle(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        nonlocal state, was_set
        before = torch.get_rng_state()
        was_set |= not before.equal(state)
        result = op(*args, **kwargs)
        if is_random(op) and not before.equal(torch.get_rng_state()):  # Attention may have no dropout.
            found.add(running[-1])
        torch.rand((), device="cpu")
        state = torch.get_rng_state()
        return result

    def leave(*_call: object) -> None:
        running.pop()

    with ExitStack() as hooks:
        for layer in module.modules():
            hooks.enter_context(
                layer.register_forward_pre_hook(lambda own, _: running.append(own), prepend=True)
            )
            hooks.enter_context(layer.register_forward_hook(leave))
        with Intercept(handle):
            yield found
    if found and was_set:
        found.add(None)
