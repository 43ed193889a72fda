"""Refusing a model that carries state outside its parameters and buffers from one batch to the next.

Such state could not be kept apart between clients, averaged or saved. A variable may change if
nothing depends on it, or if it is a cache: the same for any data, and without effect on the results.
"""

import io
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from widefed.data.federation import Examples
from widefed.engine.learner import Learner, ModelState
from widefed.engine.python_state.snapshot import Snapshot, leaves_of
from widefed.engine.python_state.taint import TaintTracker, is_tainted
from widefed.engine.python_state.variables import Scope, Variable
from widefed.errors import InputError
from widefed.randomness import Purpose, fork_global_rngs, seed_global_rngs

PROBE_ROWS, MAX_PROBE_ROWS = 3, 64


class StateGuard:
    """Create it before the learner's first forward pass.

    `allows_global_counters` accepts a global that changes in the same way for any data, such as a step count.
    """

    def __init__(
        self, learner: Learner, data: Examples, batch_size: int, private: bool, allows_global_counters: bool
    ) -> None:
        self._learner, self._data, self._batch_size = learner, data, min(batch_size, MAX_PROBE_ROWS)
        self._private, self._allows_global_counters = private, allows_global_counters
        self._start = Snapshot(learner.module, learner.loss)

    def check(self, learned: Collection[str]) -> None:
        """Validate what has changed so far, undo it, and from then on check each use of the learner.

        `learned` has the paths of variables that took their values from the data before this guard existed.
        """
        start, learner = self._start, self._learner
        if self._private and (generators := start.generators_used()):
            raise InputError(
                f"Under privacy, the model cannot draw from its own generator {generators[0].path}, whose "
                "position would pass from one client to the next. Use PyTorch's global generator."
            )
        changed = start.changed(exact=True)
        start.restore()
        suspects = [each for each in start.variables if each.path in learned]
        if changed or suspects or start.iterators:
            self._validate(changed, suspects)
        # The user's own code may change what lies outside the model, unless that could leak.
        self._start = Snapshot(learner.module, learner.loss, lambda v: self._private or v.scope is Scope.OWN)
        learner.before_use = self._reset

    def _reset(self) -> None:
        """Make each client, and each evaluation, start from the same variables."""
        if changed := self._start.changed():
            if unknown := [each for each in changed if each.path not in self._learner.harmless]:
                self._validate(unknown, [each for each in unknown if each.scope is not Scope.OWN])
            self._start.restore(exact=False, generators=False)

    def _validate(self, changed: list[Variable], suspects: list[Variable]) -> None:
        with _StateProbe(self._learner, self._data, self._batch_size, self._start).rolled_back() as probe:
            variables, unstable, learned = probe.changes()
            variables |= {each.path: each for each in (*changed, *suspects, *self._start.iterators)}
            learned |= {each.path for each in suspects}
            unstable |= learned | {each.path for each in self._start.iterators}
            unstable -= probe.refilled_among([variables[path] for path in unstable])
            read = probe.read_among([variables[path] for path in sorted(unstable)])
            if not read and probe.history_matters():
                read = probe.read_among(list(variables.values())) or list(variables.values())
        for variable in read:
            is_counter = variable.scope is Scope.GLOBAL and variable.path not in learned
            if not (is_counter and self._allows_global_counters):
                raise _state_error(variable)
        self._learner.harmless.update(variables.keys() - {each.path for each in read})


def _state_error(variable: Variable) -> InputError:
    kind = "global or closure variable" if variable.scope is Scope.GLOBAL else "attribute"
    return InputError(
        f"The model or its loss keeps changing state in the {kind} {variable.path}, which would pass from "
        "client to client, and would not be averaged or saved. Keep it in a tensor that the model creates "
        "with register_buffer. A loss's own buffers do not count."
    )


class _StateProbe:
    """Runs forward and backward passes in two variants, which differ in rows, weights and random draws."""

    def __init__(self, learner: Learner, data: Examples, batch_size: int, start: Snapshot) -> None:
        self._learner, self._data, self._batch_size, self._start = learner, data, batch_size, start
        self._model = learner.state()
        self._variants = [self._perturbed(seed) for seed in (0, 1)]
        self._entry = self._snapshot()

    def _perturbed(self, seed: int) -> ModelState:
        """A layer that starts at zero would hide every difference before it."""
        weights = self._model.weights
        noise = torch.randn(weights.shape, generator=torch.Generator().manual_seed(seed)).to(weights)
        return replace(self._model, weights=noise.mul_(0.01).add_(weights))

    def _snapshot(self) -> Snapshot:
        return Snapshot(self._learner.module, self._learner.loss)

    @contextmanager
    def rolled_back(self) -> Iterator["_StateProbe"]:
        learner, before_use = self._learner, self._learner.before_use
        learner.before_use = None
        try:
            with (
                fork_global_rngs(learner.device),
                warnings.catch_warnings(action="ignore"),
                redirect_stdout(io.StringIO()),
            ):
                yield self
        finally:
            self._entry.restore()
            learner.load(self._model)
            learner.before_use = before_use

    def _run_pass(self, training: bool, variant: int, rows: int = PROBE_ROWS) -> list[Tensor]:
        learner, data = self._learner, self._data
        learner.load(self._variants[variant])
        seed_global_rngs(learner.device, variant, Purpose.SETUP)
        inputs, targets = data.take(data.rows[(np.arange(rows) + variant * len(data) // 2) % len(data)])
        learner.train()
        if training:
            loss, gradients = learner.gradients(inputs, targets)
            results = [loss, *(each.to_dense() for each in gradients if each is not None)]
        else:
            with torch.no_grad():
                outputs = learner.outputs_of(learner.eval(), inputs)
                results = [learner.loss(outputs, targets)]
            if isinstance(outputs, Tensor) or is_tainted(outputs):
                results.append(outputs)
        return [*results, *(buffer.detach().clone() for buffer in learner.buffers().values())]

    def _restore_start(self) -> None:
        """Restore both, because `start` may cover only some of the variables."""
        self._entry.restore()
        self._start.restore()

    def changes(self) -> tuple[dict[str, Variable], set[str], set[str]]:
        """Returns the variables that passes change, by path, and two sets of their paths.

        Unstable variables change again when a pass is repeated. Learned ones differ between the variants.
        """
        self._restore_start()
        start = self._snapshot()
        variables: dict[str, Variable] = {}
        unstable: set[str] = set()
        learned: set[str] = set()

        def values_after(training: bool, variant: int) -> set[tuple[str, bytes]]:
            self._run_pass(training, variant)
            changed = {each.path: each for each in start.changed(exact=True)}
            variables.update(changed)
            return {(path, start.digest(each.get())) for path, each in changed.items()}

        for training in (True, False):
            start.restore()
            once, twice = values_after(training, 0), values_after(training, 0)
            start.restore()
            unstable.update(path for path, _ in once ^ twice)
            learned.update(path for path, _ in once ^ values_after(training, 1))
        return variables, unstable, learned

    def refilled_among(self, variables: Collection[Variable]) -> set[str]:
        """The paths of lists and dicts of tensors that hold the last pass's values, whatever came before.

        Hooks collect features this way. A taint cannot follow them, so `history_matters` decides alone.
        """
        self._restore_start()
        start = self._snapshot()

        def after(*variants: int) -> dict[str, bytes]:
            start.restore()
            for variant in variants:
                self._run_pass(True, variant)
            return {
                each.path: start.digest(held)
                for each in variables
                if isinstance(held := each.get(), list | dict)
                and all(isinstance(leaf, Tensor) for leaf in leaves_of(held, set()))
            }

        first = after(0) if variables else {}
        second, first_again, second_again = (after(1), after(1, 0), after(0, 1)) if first else ({}, {}, {})
        start.restore()
        return {
            path
            for path in first.keys() & second.keys()
            if first_again.get(path) == first[path] != second[path] == second_again.get(path)
        }

    def _warm_up(self, modes: Iterable[bool]) -> None:
        self._entry.restore()
        for training in modes:
            self._run_pass(training, 0)

    def read_among(self, variables: list[Variable]) -> list[Variable]:
        """The variables on whose earlier value a pass depends."""
        if not variables or not self._reads(variables):
            return []
        return [each for each in variables if self._reads([each])] or variables

    def _reads(self, variables: list[Variable]) -> bool:
        for first, rows in ((True, max(self._batch_size, PROBE_ROWS)), (False, PROBE_ROWS)):
            self._warm_up((first, not first))
            untainted = self._snapshot()
            tracker = TaintTracker(variables, untainted.variables)
            try:
                # The entries of a dict come before the dict.
                for each in sorted(variables, key=lambda each: -len(each.path)):
                    tracker.taint(each, self._start.unchanged_entries(each.get()))
                for training in (first, first, not first):
                    if any(map(is_tainted, self._run_pass(training, 1, rows))):
                        return True
            except Exception:  # A tainted value was used where the real one is needed.
                return True
            finally:
                untainted.restore()
            if tracker.was_read:
                return True
        return False

    def history_matters(self) -> bool:
        """Whether a pass gives other results after other passes than at the start."""
        for training in (True, False):
            self._restore_start()
            self._entry.restore_generators()
            expected = self._run_pass(training, 1)
            for earlier in ((), (True,), (True, False)):
                self._warm_up(earlier)
                self._entry.restore_generators()
                found = self._run_pass(training, 1)
                if len(found) != len(expected) or not all(map(_agree, found, expected)):
                    return True
        return False


def _agree(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, 1e-4, 1e-7, equal_nan=True)
