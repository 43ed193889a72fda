"""Training a grid of runs. Those whose steps have the same shape train as one stack; the stacks queue."""

import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from widefed import memory
from widefed.engine.choice import SERVER_COPIES, Engine
from widefed.engine.learner import copy_module, named_tensors
from widefed.errors import InputError, one_line, printable
from widefed.federated.callback import Callback
from widefed.federated.experiment import Experiment
from widefed.federated.run import Run
from widefed.io import folder as files
from widefed.io.checkpoint import read_checkpoint
from widefed.io.result import Result
from widefed.io.resume import resumed
from widefed.randomness import private_globals
from widefed.ranks import Ranks
from widefed.reporter import Reporter
from widefed.setup.data_provider import DataProvider
from widefed.setup.device import find_device, repeatable
from widefed.setup.file_data import from_files
from widefed.setup.prepare import bytes_held_in_a_round, prepare, require_same_on
from widefed.setup.resolve import resolve_config
from widefed.setup.stacking import engine_for, stack_key
from widefed.studies.progress import StudyProgress
from widefed.studies.sweep.folder import run_folder
from widefed.studies.sweep.grid import Grid
from widefed.studies.sweep.saved_run import SavedRun, read_saved_run
from widefed.trainer import fit

# Each run of a stack keeps a lock file open, and a few copies of its model.
MOST_RUNS_TOGETHER = 128
MEMORY_SHARE = 0.25

T = TypeVar("T")


class Sweep:
    """Building one checks every run, so that a wrong setting anywhere is refused before any training.

    With `resuming`, it also checks the runs in that folder, and will go on from where they are.
    Each rank trains some of every stack's runs, and writes their folders.
    """

    def __init__(
        self,
        grid: Grid,
        objects: Mapping[str, Any],
        reporter: Reporter,
        ranks: Ranks,
        callbacks: Sequence[Callback] = (),
        resuming: Path | None = None,
    ) -> None:
        self.ranks, self._callbacks = ranks, callbacks
        ranks.require_same(grids=(grid.base, grid.vary))
        self._objects, self._points = objects, grid.points()
        self._settings = [grid.settings_at(point) for point in self._points]
        self._progress = StudyProgress(reporter)
        self._sources = DataProvider(objects, reporter)
        with private_globals(torch.device("cpu")):
            configs = (
                self._naming(point, resolve_config, each, self._sources.factory)
                for point, each in enumerate(self._settings)
            )
            self._sources.some_run_personalises = any(config.personalises for config in configs)
        self._resuming = resuming
        self._ended: dict[int, Result] = {}
        self._done: dict[int, int] = {}
        self._unstarted = self._past_horizon = False
        # The first stack's experiments and engine are kept from the checks. The others' are made again.
        self._kept: dict[int, Experiment] = {}
        self._kept_engine: Engine | None = None
        stacks = self._plan_stacks()
        own = set([position for stack in stacks for position in stack][ranks.rank :: ranks.size])
        self._stacks = [share for stack in stacks if (share := [each for each in stack if each in own])]
        self._kept = {position: each for position, each in self._kept.items() if position in own}
        if self._unstarted and self._past_horizon:
            raise InputError(
                "Finish this sweep before extending it, or its runs would get unequal cosine schedules."
            )
        for stack in reversed(self._stacks):
            if self._ended.keys() >= set(stack):
                continue
            with repeatable(find_device(self._settings[stack[0]])):
                engine = engine_for([self._prepare(position) for position in stack], self._progress)
            if self._kept and stack is self._stacks[0]:
                self._kept_engine = engine

    def train(self, folder: Path | None) -> list[Result]:
        """Every run's result, in the grid's order."""
        own = [position for stack in self._stacks for position in stack]
        stacks = f"{len(self._stacks):,} stack{'s' * (len(self._stacks) > 1)}"
        rounds = sum(self._settings[position].rounds for position in own)
        others = f"{len(self._points):,} runs over {self.ranks.size:,} ranks. The first has " * (
            self.ranks.size > 1
        )
        self._progress.done = sum(self._done.get(position, 0) for position in own)
        self._progress.begin(
            f"{others}{len(own):,} run{'s' * (len(own) != 1)} in {stacks}, {rounds:,} rounds in all", rounds
        )
        results = {position: self._ended[position] for position in own if position in self._ended}
        for stack in self._stacks:
            if going := [position for position in stack if position not in results]:
                try:
                    results |= dict(zip(going, self._train_stack(stack, going, folder), strict=True))
                except Exception as error:
                    if self.ranks.size > 1:  # The others hear of it only when they are done.
                        print(
                            f"Rank {self.ranks.rank} has failed: {printable(one_line(error))}.",
                            file=sys.stderr,
                        )
                    raise
        if self.ranks.size > 1:
            parcels = self.ranks.gather({position: _packed(each) for position, each in results.items()})
            for position, parcel in (each for theirs in parcels for each in theirs.items()):
                if position not in results:
                    results[position] = self._unpacked(position, *parcel)
        return [results[position] for position in range(len(self._points))]

    def _unpacked(self, position: int, result: Result, tensors: Mapping[str, Tensor]) -> Result:
        with repeatable(find_device(self._settings[position])), torch.no_grad():
            model = copy_module(self._prepare(position).learner.template)
            for name, tensor in named_tensors(model).items():
                tensor.copy_(tensors[name])
        return replace(result, model=model)

    def _prepare(self, position: int) -> Experiment:
        if position in self._kept:
            return self._kept[position]
        return self._naming(position, prepare, self._settings[position], self._objects, self._sources)

    def _naming(self, position: int, function: Callable[..., T], *arguments: Any) -> T:
        """Call `function`, and say in a refusal which run it is about."""
        try:
            return function(*arguments)
        except InputError as error:
            if position == 0:
                raise
            point = ", ".join(f"{key}={value}" for key, value in self._points[position].items())
            raise InputError(f"With {point}: {error}") from error.__cause__

    def _plan_stacks(self) -> list[list[int]]:
        """The runs' positions, grouped by shapes alone, so that a resumed sweep has the same stacks."""
        alike: dict[tuple[Any, ...], list[list[int]]] = defaultdict(lambda: [[]])
        kept_bytes = 0
        for position, settings in enumerate(self._settings):
            device = find_device(settings)
            with repeatable(device):
                experiment = self._prepare(position)
                require_same_on(self.ranks, experiment)
                if self._resuming:
                    folder = run_folder(self._resuming, position)
                    self._go_on_from(read_saved_run(experiment, folder, self._objects), position, experiment)
            size = sum(tensor.nbytes for tensor in named_tensors(experiment.learner.template).values())
            kept_bytes += size
            memory.require(kept_bytes, device, f"keeping {position + 1:,} runs' models", "Split the sweep.")
            # Data from files are encoded for each split, and a stack holds those twice.
            own_data = from_files(settings, self._objects) * 2 * experiment.federation.train.inputs.nbytes
            held = SERVER_COPIES * size + own_data + bytes_held_in_a_round(experiment)
            fitting = int(MEMORY_SHARE * memory.total(device)) // held
            stacks = alike[stack_key(experiment)]
            if len(stacks[-1]) >= max(1, min(MOST_RUNS_TOGETHER, fitting)):
                stacks.append([])
            stacks[-1].append(position)
            if stacks[-1][0] == 0 and not self._resuming:
                self._kept[position] = experiment
        return [stack for stacks in alike.values() for stack in stacks]

    def _go_on_from(self, saved: SavedRun | None, position: int, experiment: Experiment) -> None:
        if saved is None:
            self._unstarted = True
            return
        self._past_horizon |= saved.settings != experiment.settings
        self._settings[position] = saved.settings
        if saved.settings != experiment.settings:  # Its schedule or its ε may not allow more rounds.
            with repeatable(experiment.learner.device):
                self._prepare(position)
        self._done[position] = saved.rounds_done
        if saved.result:
            self._ended[position] = saved.result

    def _train_stack(self, stack: Sequence[int], going: Sequence[int], folder: Path | None) -> list[Result]:
        with ExitStack() as held:
            folders = {position: run_folder(folder, position) for position in going} if folder else {}
            for each in folders.values():
                held.enter_context(files.sole_writer(each))
            checkpoints = {
                position: read_checkpoint(each / files.CHECKPOINT)
                for position, each in folders.items()
                if files.holds_a_run(each)
            }
            threads = next((checkpoint.threads for checkpoint in checkpoints.values()), None)
            held.enter_context(repeatable(find_device(self._settings[stack[0]]), threads))
            experiments = {position: self._prepare(position) for position in stack}
            engine = self._kept_engine or engine_for(list(experiments.values()), self._progress)
            self._kept, self._kept_engine = {}, None
            runs = [
                resumed(Run(experiments[position], engine, folders.get(position)), checkpoints.get(position))
                for position in going
            ]
            results = fit(runs, self._progress, self._callbacks)
        self._progress.advance(sum(result.settings["rounds"] - len(result.metrics) for result in results))
        return results


def _packed(result: Result) -> tuple[Result, dict[str, Tensor]]:
    """For another rank. A user's module need not survive pickling, so only its tensors go."""
    assert result.model is not None

    def copies(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}

    personal = {client: copies(own) for client, own in result.personal.items()}
    return replace(result, model=None, personal=personal), copies(named_tensors(result.model))
