"""Training a grid of runs. Those whose steps have the same shape form a stack, and stacks train in turn."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from widefed import memory
from widefed.engine.choice import Engine
from widefed.engine.footprint import SERVER_COPIES
from widefed.engine.learner import copy_module, named_tensors
from widefed.errors import InputError, one_line, printable
from widefed.federated.callback import Callback
from widefed.federated.experiment import Experiment
from widefed.federated.run import Run
from widefed.io import folder as files
from widefed.io.checkpoint import read_checkpoint
from widefed.io.frozen import copy_on_write
from widefed.io.result import RunRecord, read_result
from widefed.io.resume import resumed
from widefed.randomness import fork_global_rngs
from widefed.ranks import Ranks
from widefed.reporter import Reporter
from widefed.setup.best_round import BEST_ROUND_DEFAULTS, keeps_best_round
from widefed.setup.data_provider import DataProvider
from widefed.setup.device import find_device, repeatable
from widefed.setup.file_data import from_files
from widefed.setup.prepare import bytes_held_in_a_round, require_same_on
from widefed.setup.resolve import resolve_config
from widefed.setup.stacking import engine_for, stack_key
from widefed.studies.folder import lock_run_folders, run_folder
from widefed.studies.preparation import Preparer
from widefed.studies.progress import StudyProgress
from widefed.studies.sweep.grid import Grid
from widefed.studies.sweep.saved_run import SavedRun, read_saved_run, with_saved_steps
from widefed.text import count
from widefed.trainer import Results, fit

# Each run of a stack keeps a lock file open, and a few copies of its model.
MAX_RUNS_PER_STACK = 128
MEMORY_SHARE = 0.25
# What the checks built for later stacks is kept up to this size, and otherwise built again.
CACHE_BYTES = 512 << 20
ENGINE_BYTES = 32 << 20  # An allowance for an engine's graphs and batches, beside its clients' weights.


class Sweep:
    """The constructor checks every run, so that a wrong setting anywhere is refused before any training.

    With `resuming`, it also checks the runs saved in that folder, and `train` continues them.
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
        self.ranks, self._objects, self._callbacks = ranks, objects, callbacks
        ranks.require_same(grids=(grid.base, grid.vary))
        self._points = grid.points()
        self._settings = [grid.settings_at(point) for point in self._points]
        self._progress = StudyProgress(reporter)
        sources = DataProvider(objects, reporter)
        self._preparer = Preparer(objects, sources)
        with fork_global_rngs(torch.device("cpu")):
            for position, settings in enumerate(self._settings):
                with self._naming_errors(position):
                    config = resolve_config(settings, sources.factory)
                sources.some_run_personalises |= config.personalises
        # All the runs get these defaults or none does. The plan records them, so a resumed sweep has its own.
        if not resuming and all(self._keeps_best_round(each, sources) for each in range(len(self._points))):
            grid = replace(grid, base={**grid.base, **BEST_ROUND_DEFAULTS})
            self._settings = [grid.settings_at(point) for point in self._points]
        if resuming:
            self._settings = with_saved_steps(self._settings, resuming)
        self.grid = grid
        self._saved: dict[int, SavedRun] = {}
        self._cached: dict[int, Experiment] = {}
        self._cached_engines: dict[int, Engine] = {}  # By the position of the stack's first run.
        self._cached_bytes = 0
        stacks = self._plan_stacks(resuming)
        own = set([position for stack in stacks for position in stack][ranks.rank :: ranks.size])
        self._stacks = [share for stack in stacks if (share := [each for each in stack if each in own])]
        self._cached = {position: each for position, each in self._cached.items() if position in own}
        self._ended = {key: saved.result for key, saved in self._saved.items() if saved.result and key in own}
        self._training: tuple[dict[int, Run], Results] | None = None  # The stack in training, by position.
        for stack in reversed(self._stacks):
            if self._ended.keys() >= set(stack):
                continue
            with repeatable(find_device(self._settings[stack[0]])):
                engine = engine_for([self._prepare(position) for position in stack], self._progress)
            if self._cached.keys() >= set(stack):
                weights = engine.chunk_size * self._cached[stack[0]].start.weights.nbytes
                if stack is self._stacks[0] or self._reserve(ENGINE_BYTES + SERVER_COPIES * weights):
                    self._cached_engines[stack[0]] = engine

    def train(self, folder: Path | None) -> list[RunRecord]:
        """Return every run's result, in the grid's order."""
        own = [position for stack in self._stacks for position in stack]
        rounds = sum(self._settings[position].rounds for position in own)
        done = sum(self._saved[position].rounds_done for position in own if position in self._saved)
        plan = f"{count(len(own), 'run')} in {count(len(self._stacks), 'stack')}, {rounds:,} rounds in all"
        if self.ranks.size > 1:
            plan = f"{len(self._points):,} runs over {self.ranks.size:,} ranks. The first has {plan}"
        self._progress.start(plan, done, rounds)
        results = self._ended
        try:
            for stack in self._stacks:
                if remaining := [position for position in stack if position not in results]:
                    results |= zip(remaining, self._train_stack(stack, remaining, folder), strict=True)
                    self._training = None
        except Exception as error:
            if self.ranks.size > 1:  # The other ranks learn of it only when they finish their own runs.
                print(f"Rank {self.ranks.rank} has failed: {printable(one_line(error))}.", file=sys.stderr)
            raise
        if self.ranks.size > 1:
            for packed in self.ranks.gather({position: _pack(each) for position, each in results.items()}):
                for position in packed.keys() - results.keys():
                    results[position] = self._unpack(position, *packed[position])
        return [results[position] for position in range(len(self._points))]

    def results_so_far(self, folder: Path | None) -> list[RunRecord | None]:
        """After an interrupt, this rank's results. A run that has not finished a round has None."""
        results: dict[int, RunRecord | None] = dict(self._ended)
        if self._training:
            runs, collected = self._training
            results |= {position: collected.so_far(run) for position, run in runs.items()}
        for position, saved in self._saved.items():
            if folder and saved.rounds_done and position not in results:  # An earlier call trained it.
                with suppress(InputError):
                    results[position] = read_result(run_folder(folder, position))
        return [results.get(position) for position in range(len(self._points))]

    def _name(self, position: int) -> str:
        """Runs that differ only in their seed share a name, unless nothing else varies."""
        point = self._points[position]
        return _spelled({key: value for key, value in point.items() if key != "seed"} or point)

    def _keeps_best_round(self, position: int, sources: DataProvider) -> bool:
        settings = self._settings[position]
        with self._naming_errors(position), fork_global_rngs(torch.device("cpu")):
            return keeps_best_round(settings, self._objects, sources)

    def _unpack(self, position: int, result: RunRecord, tensors: Mapping[str, Tensor]) -> RunRecord:
        with repeatable(find_device(self._settings[position])), torch.no_grad():
            model = copy_module(self._prepare(position).learner.template, share_frozen=True)
            for name, tensor in _changing_tensors(model).items():
                tensor.copy_(tensors[name])
        return replace(result, model=copy_on_write(model))

    def _reserve(self, size: int) -> bool:
        """Whether the cache had room for this many more bytes."""
        if fits := self._cached_bytes + size <= CACHE_BYTES:
            self._cached_bytes += size
        return fits

    def _prepare(self, position: int) -> Experiment:
        with self._naming_errors(position):
            return self._cached.get(position) or self._preparer.prepare(self._settings[position])

    @contextmanager
    def _naming_errors(self, position: int) -> Iterator[None]:
        """Say which run an input error is about. One in the first run is probably about all of them."""
        try:
            yield
        except InputError as error:
            if position == 0:
                raise
            raise InputError(f"With {_spelled(self._points[position])}: {error}") from error.__cause__

    def _plan_stacks(self, resuming: Path | None) -> list[list[int]]:
        """Check each run, and group them by shapes alone, so that a resumed sweep has the same stacks."""
        by_shape: dict[tuple[Any, ...], list[list[int]]] = defaultdict(lambda: [[]])
        total_bytes = 0
        past_horizon = False
        for position, settings in enumerate(self._settings):
            device = find_device(settings)
            with repeatable(device):
                experiment = self._prepare(position)
                require_same_on(self.ranks, experiment)
                saved = resuming and read_saved_run(experiment, run_folder(resuming, position), self._objects)
                if saved:
                    self._saved[position] = saved
                    self._settings[position] = saved.settings
                    if saved.settings != experiment.settings:
                        past_horizon = True
                        self._prepare(position)  # Its schedule or its stages may not allow more rounds.
            template, key = experiment.learner.template, stack_key(experiment)
            size = sum(tensor.nbytes for tensor in _changing_tensors(template).values())
            # Runs of one shape share their frozen weights.
            with_frozen = sum(each.nbytes for each in named_tensors(template).values())
            total_bytes += size if key in by_shape else with_frozen
            memory.require(total_bytes, device, f"keeping {position + 1:,} runs' models", "Split the sweep.")
            run_bytes = SERVER_COPIES * size + bytes_held_in_a_round(experiment)
            if from_files(settings, self._objects):  # They are encoded for each run, and held twice.
                run_bytes += 2 * experiment.federation.train.inputs.nbytes
            runs_that_fit = int(MEMORY_SHARE * memory.total(device)) // run_bytes
            stacks = by_shape[key]
            if len(stacks[-1]) >= max(1, min(MAX_RUNS_PER_STACK, runs_that_fit)):
                stacks.append([])
            stacks[-1].append(position)
            if not resuming and (stacks[-1][0] == 0 or self._reserve(run_bytes + with_frozen - size)):
                self._cached[position] = experiment
        if past_horizon and len(self._saved) < len(self._points):
            raise InputError("Finish this sweep before extending it, or its cosine schedules would differ.")
        return [stack for stacks in by_shape.values() for stack in stacks]

    def _train_stack(self, stack: list[int], remaining: list[int], folder: Path | None) -> list[RunRecord]:
        with ExitStack() as contexts:
            folders = lock_run_folders(folder, remaining, contexts)
            checkpoints = {
                position: read_checkpoint(each / files.CHECKPOINT)
                for position, each in folders.items()
                if files.holds_a_run(each)
            }
            threads = next((checkpoint.threads for checkpoint in checkpoints.values()), None)
            contexts.enter_context(repeatable(find_device(self._settings[stack[0]]), threads))
            experiments = {position: self._prepare(position) for position in stack}
            cached = self._cached_engines.pop(stack[0], None)
            engine = cached or engine_for(list(experiments.values()), self._progress)
            self._cached = {key: each for key, each in self._cached.items() if key not in experiments}
            runs, collected = {}, Results()
            for position in remaining:
                run = Run(experiments[position], engine, folders.get(position), self._name(position))
                runs[position] = resumed(run, checkpoints.get(position))
            self._training = runs, collected
            results = fit(list(runs.values()), self._progress, self._callbacks, folder, collected)
        self._progress.advance(sum(result.settings["rounds"] - len(result.metrics) for result in results))
        return results


def _spelled(point: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in point.items())


def _pack(result: RunRecord) -> tuple[RunRecord, dict[str, Tensor]]:
    """Prepare a result for another rank. A user's module may not pickle, so only its tensors are sent."""
    assert result.model is not None

    def cpu_copies(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}

    personal = {client: cpu_copies(tensors) for client, tensors in result.personal.items()}
    return replace(result, model=None, personal=personal), cpu_copies(_changing_tensors(result.model))


def _changing_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The trained parameters and the buffers."""
    return {name: p for name, p in module.named_parameters() if p.requires_grad} | dict(
        module.named_buffers()
    )
