"""The traced steps of a stack. Each shape of batch and loss has one for every way through its branches."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, fx

from widefed.compiler.conditions import Conditions
from widefed.compiler.graphs import Branches
from widefed.compiler.rewrites import simplify
from widefed.data.federation import Indices, Pair
from widefed.data.trees import tree_leaves, tree_map
from widefed.engine.learner import Learner
from widefed.engine.own_loss import ClientValues, OwnLoss
from widefed.engine.stacked.tracing import trace_gradients
from widefed.randomness import fork_global_rngs

# What a step reads beside the model's state, with a row for each of some clients.
StepInputs = tuple[ClientValues, Pair]
Graph = TypeVar("Graph")


class StepForm(NamedTuple):
    batch_size: int
    width: int | None  # The columns of padded texts that are kept.
    own_loss: OwnLoss | None


@dataclass(frozen=True)
class _Variant(Generic[Graph]):
    conditions: Conditions
    graph: Graph | None  # None if the step cannot be traced this way.


class StepGraphs(Generic[Graph]):
    """Which graph a client takes depends only on its inputs, never on what was traced before."""

    def __init__(
        self,
        learner: Learner,
        prepare: Callable[[fx.Graph, StepForm, list[Tensor]], Graph],
        autocast: bool = False,
    ) -> None:
        """`prepare` makes a traced graph ready to run. It also gets a copy of the graph's inputs."""
        self._learner, self._prepare, self._autocast = learner, prepare, autocast
        self._variants: dict[StepForm, list[_Variant[Graph]]] = defaultdict(list)
        self.errors: dict[int, Exception] = {}  # By batch size, the first reason that tracing failed.

    def has_one_graph(self, form: StepForm) -> bool:
        """Whether a step of this form is known to have no branches."""
        return any(not variant.conditions for variant in self._variants[form])

    def only_graph(self, form: StepForm) -> Graph | None:
        """For a form that `has_one_graph`."""
        return self._variants[form][-1].graph

    def find(self, form: StepForm, clients: int, inputs: Callable[[], StepInputs]) -> list[Graph | None]:
        """Each client's graph, which is traced if it is new."""
        if self.has_one_graph(form):
            return [self.only_graph(form)] * clients
        given = inputs()
        graphs, chosen = self.find_each(
            form, clients, tree_leaves(given), lambda row: tree_map(lambda rows: rows[row], given)
        )
        return [graphs[position] for position in chosen.tolist()]

    def find_each(
        self,
        form: StepForm,
        count: int,
        leaves: Sequence[Tensor],
        inputs_of: Callable[[int], StepInputs],
    ) -> tuple[list[Graph | None], Indices]:
        """The form's graphs, and the position among them of each of `count` steps'.

        `leaves` has those of `StepInputs`, with a row for each step. `inputs_of` gives one step's.
        """
        variants, chosen, position = self._variants[form], np.full(count, -1), 0
        while (waiting := chosen < 0).any():
            if position == len(variants):
                chosen[first := int(waiting.argmax())] = position
                variants.append(self._trace(form, inputs_of(first)))
            chosen[waiting & variants[position].conditions.hold_for(leaves)] = position
            position += 1
        return [variant.graph for variant in variants], chosen

    def _trace(self, form: StepForm, inputs: StepInputs) -> _Variant[Graph]:
        self._learner.arenas.make_room()
        learner, branches = self._learner, Branches()
        prepared = None
        try:
            with fork_global_rngs(learner.device):
                values, batch = _copy_of(inputs)
                graph = trace_gradients(learner, batch, branches, form.own_loss, values, self._autocast)
                simplify(graph)
                spare_buffers = [buffer.clone() for buffer in learner.buffers().values()]
                arguments = [*learner.parameters, *spare_buffers, *tree_leaves(_copy_of(inputs))]
                prepared = self._prepare(graph, form, arguments)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            self.errors.setdefault(form.batch_size, error.with_traceback(None))
        first = len(learner.parameters) + len(learner.buffer_names)
        return _Variant(Conditions(branches.passed, first), prepared)


def _copy_of(inputs: StepInputs) -> StepInputs:
    copied: StepInputs = tree_map(lambda each: each.clone(memory_format=torch.contiguous_format), inputs)
    return copied
