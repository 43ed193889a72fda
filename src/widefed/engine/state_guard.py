"""Refusing a model that carries state outside its parameters and buffers from one batch to the next.

Such state could be neither kept apart between clients, averaged nor saved. A variable may change if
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
from widefed.engine.learner import Learner
from widefed.engine.snapshot import Snapshot, digest_of, leaves_of
from widefed.engine.tainting import Taint, is_marker
from widefed.engine.variables import Scope, Variable
from widefed.errors import InputError
from widefed.randomness import Purpose, private_globals, seed_globals

TRIAL_ROWS, MOST_TRIAL_ROWS = 3, 64


class StateGuard:
    """Made before the learner's first forward pass.

    `allows_global_counters` admits a global that changes alike for any data, as a count of steps does.
    """

    def __init__(
        self, learner: Learner, data: Examples, batch_size: int, private: bool, allows_global_counters: bool
    ) -> None:
        self._learner, self._data, self._batch_size = learner, data, min(batch_size, MOST_TRIAL_ROWS)
        self._private, self._allows_global_counters = private, allows_global_counters
        self._start = Snapshot(learner.module, learner.loss)

    def check(self, learned: Collection[str]) -> None:
        """Judge what has changed so far, undo it, and from then on guard each use of the learner.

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
            self._judge(changed, suspects)
        # The user's own code may change what lies outside the model, unless that could leak.
        self._start = Snapshot(learner.module, learner.loss, lambda v: self._private or v.scope is Scope.OWN)
        learner.before_use = self._reset

    def _reset(self) -> None:
        """So that each client, and each scoring, starts from the same variables."""
        if changed := self._start.changed():
            if unknown := [each for each in changed if each.path not in self._learner.harmless]:
                self._judge(unknown, [each for each in unknown if each.scope is not Scope.OWN])
            self._start.restore(exact=False, generators=False)

    def _judge(self, changed: list[Variable], suspects: list[Variable]) -> None:
        with _Trial(self._learner, self._data, self._batch_size, self._start).undone() as trial:
            variables, unstable, learned = trial.changes()
            variables |= {each.path: each for each in (*changed, *suspects, *self._start.iterators)}
            learned |= {each.path for each in suspects}
            unstable |= learned | {each.path for each in self._start.iterators}
            unstable -= trial.refilled_among(variables.values())
            read = trial.read_among([variables[path] for path in sorted(unstable)])
            if not read and trial.history_matters():
                read = trial.read_among(list(variables.values())) or list(variables.values())
        for variable in read:
            is_counter = variable.scope is Scope.GLOBAL and variable.path not in learned
            if not (is_counter and self._allows_global_counters):
                raise _refusal(variable)
        self._learner.harmless.update(variables.keys() - {each.path for each in read})


def _refusal(variable: Variable) -> InputError:
    kind = "global or closure variable" if variable.scope is Scope.GLOBAL else "attribute"
    return InputError(
        f"The model or its loss keeps changing state in the {kind} {variable.path}, which would pass from "
        "client to client, and be neither averaged nor saved. Keep it in a tensor that the model creates "
        "with register_buffer. A loss's own buffers do not count."
    )


class _Trial:
    """Forward and backward passes in two variants, which differ in rows, weights and random draws."""

    def __init__(self, learner: Learner, data: Examples, batch_size: int, start: Snapshot) -> None:
        self._learner, self._data, self._batch_size, self._start = learner, data, batch_size, start
        self._model, self._entry = learner.state(), self._snapshot()

    def _snapshot(self) -> Snapshot:
        return Snapshot(self._learner.module, self._learner.loss)

    @contextmanager
    def undone(self) -> Iterator["_Trial"]:
        learner, before_use = self._learner, self._learner.before_use
        learner.before_use = None
        try:
            with (
                private_globals(learner.device),
                warnings.catch_warnings(action="ignore"),
                redirect_stdout(io.StringIO()),
            ):
                yield self
        finally:
            self._entry.restore()
            learner.load(self._model)
            learner.before_use = before_use

    def _pass(self, training: bool, variant: int, rows: int = TRIAL_ROWS) -> list[Tensor]:
        learner, data, weights = self._learner, self._data, self._model.weights
        # A layer that starts at zero would hide every difference before it.
        shake = torch.randn(weights.shape, generator=torch.Generator().manual_seed(variant)).to(weights)
        learner.load(replace(self._model, weights=weights + 0.01 * shake))
        seed_globals(learner.device, variant, Purpose.SETUP)
        inputs, targets = data.take(data.rows[(np.arange(rows) + variant * len(data) // 2) % len(data)])
        learner.train()
        if training:
            loss, gradients = learner.gradients(inputs, targets)
            results = [loss, *(each.to_dense() for each in gradients if each is not None)]
        else:
            with torch.no_grad():
                outputs = learner.eval()(inputs)
                results = [learner.loss(outputs, targets)]
                results += [outputs] if isinstance(outputs, Tensor) or is_marker(outputs) else []
        return [*results, *learner.state().buffers.values()]

    def _go_back(self) -> None:
        """The start may cover fewer variables than there are."""
        self._entry.restore()
        self._start.restore()

    def changes(self) -> tuple[dict[str, Variable], set[str], set[str]]:
        """The variables that passes change, by path.

        Then the paths of those that change again when a pass is repeated, and of those that differ between
        the variants.
        """
        self._go_back()
        start, variables = self._snapshot(), {}
        unstable: set[str] = set()
        learned: set[str] = set()

        def values_after(training: bool, variant: int) -> set[tuple[str, bytes]]:
            self._pass(training, variant)
            changed = {each.path: each for each in start.changed(exact=True)}
            variables.update(changed)
            return {(path, digest_of(each.get(), start.registered)) for path, each in changed.items()}

        for training in (True, False):
            start.restore()
            once, twice = values_after(training, 0), values_after(training, 0)
            start.restore()
            unstable.update(path for path, _ in once ^ twice)
            learned.update(path for path, _ in once ^ values_after(training, 1))
        return variables, unstable, learned

    def refilled_among(self, variables: Collection[Variable]) -> set[str]:
        """The paths of lists and dicts of tensors that hold the last pass's values, whatever came before.

        Hooks collect features so. A marker could not follow them, so `history_matters` decides alone.
        """
        self._go_back()
        start = self._snapshot()

        def after(*variants: int) -> dict[str, bytes]:
            start.restore()
            for variant in variants:
                self._pass(True, variant)
            return {
                each.path: digest_of(held, start.registered)
                for each in variables
                if isinstance(held := each.get(), list | dict)
                and all(isinstance(leaf, Tensor) for leaf in leaves_of(held, set()))
            }

        first, second, first_again, second_again = after(0), after(1), after(1, 0), after(0, 1)
        start.restore()
        return {
            path
            for path in first.keys() & second.keys()
            if first_again.get(path) == first[path] != second[path] == second_again.get(path)
        }

    def _go_on(self, modes: Iterable[bool]) -> None:
        self._entry.restore()
        for training in modes:
            self._pass(training, 0)

    def read_among(self, variables: list[Variable]) -> list[Variable]:
        """Those on whose earlier value a pass depends."""
        if not variables or not self._reads(variables):
            return []
        return [each for each in variables if self._reads([each])] or variables

    def _reads(self, variables: list[Variable]) -> bool:
        for first, rows in ((True, max(self._batch_size, TRIAL_ROWS)), (False, TRIAL_ROWS)):
            self._go_on((first, not first))
            unmarked = self._snapshot()
            taint = Taint(variables, unmarked.variables)
            try:
                # The entries of a dict come before the dict.
                for each in sorted(variables, key=lambda each: -len(each.path)):
                    taint.mark(each, self._start.unchanged_entries(each.get()))
                for training in (first, first, not first):
                    if any(map(is_marker, self._pass(training, 1, rows))):
                        return True
            except Exception:  # The marker has gone where only the value would do.
                return True
            finally:
                unmarked.restore()
            if taint.was_read:
                return True
        return False

    def history_matters(self) -> bool:
        """Whether a pass gives other results after other passes than at the start."""
        for training in (True, False):
            self._go_back()
            self._entry.restore_generators()
            expected = self._pass(training, 1)
            for earlier in ((), (True,), (True, False)):
                self._go_on(earlier)
                self._entry.restore_generators()
                found = self._pass(training, 1)
                if len(found) != len(expected) or not all(map(_agree, found, expected)):
                    return True
        return False


def _agree(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, 1e-4, 1e-7, equal_nan=True)
