"""The traced steps of a stack. Each shape of batch and loss has one for every way through its branches."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, fx

from widefed.compiler.batching import StackedGraph
from widefed.compiler.graphs import Branches
from widefed.compiler.rewrites import simplify
from widefed.data.federation import Pair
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
    # Each has its inputs' positions among the leaves of `StepInputs`, and the value that it must have.
    conditions: list[tuple[StackedGraph, list[int], bool]]
    graph: Graph | None  # None if the step cannot be traced this way.

    def holds_for(self, leaves: Sequence[Tensor]) -> list[bool]:
        holds = [True] * len(leaves[0])
        for condition, positions, taken in self.conditions:
            if any(holds):
                values = condition([leaves[position] for position in positions])[0].flatten().tolist()
                holds = [so_far and bool(value) == taken for so_far, value in zip(holds, values, strict=True)]
        return holds


class StepGraphs(Generic[Graph]):
    """Which graph a client takes depends only on its inputs, never on what was traced before."""

    def __init__(
        self, learner: Learner, prepare: Callable[[fx.Graph, StepForm, list[Tensor]], Graph]
    ) -> None:
        """`prepare` makes a traced graph ready to run. It also gets a copy of the graph's inputs."""
        self._learner, self._prepare = learner, prepare
        self._variants: dict[StepForm, list[_Variant[Graph]]] = defaultdict(list)
        self.errors: dict[int, Exception] = {}  # By batch size, the first reason that tracing failed.

    def has_one_graph(self, form: StepForm) -> bool:
        """Whether a step of this form is known to have no branches."""
        return any(not variant.conditions for variant in self._variants[form])

    def find(self, form: StepForm, clients: int, inputs: Callable[[], StepInputs]) -> list[Graph | None]:
        """Each client's graph, which is traced if it is new."""
        variants = self._variants[form]
        if self.has_one_graph(form):
            return [variants[-1].graph] * clients
        given = inputs()
        found: dict[int, Graph | None] = {}
        for variant in variants:
            if len(found) < clients:
                holds = variant.holds_for(tree_leaves(given))
                found |= {row: variant.graph for row in range(clients) if holds[row]}
        for row in range(clients):
            if row not in found:
                variants.append(variant := self._trace(form, given, row))
                holds = variant.holds_for(tree_leaves(given))
                found |= {other: variant.graph for other in range(clients) if holds[other] or other == row}
        return [found[row] for row in range(clients)]

    def _trace(self, form: StepForm, inputs: StepInputs, row: int) -> _Variant[Graph]:
        learner, branches = self._learner, Branches()
        prepared = None
        try:
            with fork_global_rngs(learner.device):
                values, batch = _copy_of_row(inputs, row)
                graph = trace_gradients(learner, batch, branches, form.own_loss, values)
                simplify(graph)
                spare_buffers = [buffer.clone() for buffer in learner.buffers().values()]
                arguments = [*learner.parameters, *spare_buffers, *tree_leaves(_copy_of_row(inputs, row))]
                prepared = self._prepare(graph, form, arguments)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            self.errors.setdefault(form.batch_size, error.with_traceback(None))
        first = len(learner.parameters) + len(learner.buffer_names)
        conditions = [
            (StackedGraph(each.condition, {}), [position - first for position in each.inputs], each.taken)
            for each in branches.passed
        ]
        return _Variant(conditions, prepared)


def _copy_of_row(inputs: StepInputs, row: int) -> StepInputs:
    copied: StepInputs = tree_map(lambda rows: rows[row].clone(memory_format=torch.contiguous_format), inputs)
    return copied
