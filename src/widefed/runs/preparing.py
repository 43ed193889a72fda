"""Building an experiment and its engine from settings, with every check that comes before training."""

import hashlib
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from widefed import memory
from widefed.algorithms.participation import FedBuff
from widefed.data.federation import Federation, Source
from widefed.engine.binary import OnLabels, is_pytorchs_binary_loss
from widefed.engine.choice import Demand, Engine, choose_engine
from widefed.engine.internals import overridden
from widefed.engine.learner import Learner, named_tensors
from widefed.engine.precision import cudnn_without_tf32
from widefed.engine.reference import ReferenceExecutor
from widefed.engine.stacked.side_effects import constants_digest, outside_state
from widefed.engine.stacked.watching import WatchingExecutor
from widefed.engine.state_guard import StateGuard
from widefed.errors import InputError
from widefed.launch import find_launch
from widefed.models.builtin import is_built_in, spelled_out
from widefed.models.imported import is_reference
from widefed.randomness import Purpose, private_globals, seed_globals
from widefed.ranks import ALONE, Ranks
from widefed.runs.config import as_table
from widefed.runs.dealing import read_partition
from widefed.runs.experiment import Experiment
from widefed.runs.losses import BINARY, LOSSES, fitted_loss, has_several_binary_labels, usual_loss
from widefed.runs.observer import Observer
from widefed.runs.preflight import keeping_away_from, materialise, preflight
from widefed.runs.problem_defaults import with_problem_defaults
from widefed.runs.recipe import read_recipe
from widefed.runs.settings import FROM_PYTHON, OBJECT_SETTINGS, Settings, cohort_size
from widefed.runs.soundness import require_sound_experiment, require_sound_recipe
from widefed.runs.sources import Sources
from widefed.runs.table_defaults import with_table_defaults
from widefed.version import __version__

DEFAULT_COHORT = 10
# Runs that agree on these take steps of the same shape, so they can share a stack.
SHAPE_SETTINGS = (
    *("data", "model", "loss", "optimizer", "batch_size", "local_epochs", "local_steps", "sampling"),
    *("device", "dtype", "executor", "chunk_size"),
)


def find_device(settings: Settings) -> torch.device:
    if settings.device == "cpu" or (settings.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise InputError("device is cuda, but PyTorch finds no CUDA GPU here. Use cpu or auto.")
    return torch.device("cuda", torch.cuda.current_device())


@contextmanager
def repeatable(device: torch.device, threads: int | None = None) -> Iterator[None]:
    """The process-wide state that a run's bits depend on. All of it is put back afterwards."""
    cudnn = torch.backends.cudnn
    with private_globals(device), ExitStack() as undo:
        if device.type == "cuda":  # cuDNN would otherwise pick kernels by timing them, and round to TF32.
            undo.enter_context(overridden(cudnn, benchmark=False, deterministic=True))
            undo.enter_context(cudnn_without_tf32())
        # Sums are split among threads, so the same bits need the same number of them.
        fits = threads and threads <= (os.cpu_count() or 1) and not find_launch()
        if threads and fits and threads != torch.get_num_threads():
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        yield


def prepare(
    settings: Settings, objects: Mapping[str, Any], sources: Sources, ranks: Ranks = ALONE
) -> Experiment:
    """`objects` holds the settings that were given as Python objects. Call this inside `repeatable`."""
    _require_objects(settings, objects)
    device, makers = find_device(settings), sources.makers
    # Wrong names are refused before any download.
    settings = with_problem_defaults(settings, read_recipe(settings, makers))
    recipe = read_recipe(settings, makers)
    require_sound_recipe(recipe, recipe.resolve(settings))
    read_partition(settings)
    makers.check("model", settings.model)
    makers.check("loss", settings.loss)
    precision = settings.dtype or _own_precision(objects.get("model"))
    dtype = getattr(torch, precision)
    for name in ("lr", "server_lr", "weight_decay"):
        if (value := getattr(settings, name)) and value > torch.finfo(dtype).max:
            raise InputError(f"{name} ({value:g}) is too large for {precision}.")

    federation, settings = sources.federate(settings, device, dtype, recipe.personalises)
    settings = with_table_defaults(settings, recipe, federation)
    recipe = read_recipe(settings, makers)
    clients = len(federation.names)
    per_round = settings.per_round or min(clients, DEFAULT_COHORT)
    cohort = cohort_size(per_round, clients)
    if recipe.privacy:
        from widefed.algorithms.accounting import calibrated  # Its library is slow to import.

        recipe = replace(recipe, privacy=calibrated(recipe.privacy, cohort / clients, settings.rounds))
    settings = recipe.resolve(settings)
    loss_name, loss = settings.loss, None
    if loss_name is not None and loss_name not in LOSSES:
        loss = makers.loss(loss_name, device, dtype)
        if is_pytorchs_binary_loss(loss) and _has_binary_labels(federation.source):
            loss = OnLabels(loss)
    elif (
        loss_name in (None, BINARY)
        and is_built_in(settings.model)
        and has_several_binary_labels(federation.source)
    ):
        loss_name, federation = BINARY, _with_real_targets(federation, dtype)

    seed_globals(device, settings.seed, Purpose.INITIAL_WEIGHTS)
    shape = federation.train.inputs.shape[1:]
    template = makers.model(settings.model, shape, federation.source.outputs).to(device, dtype)
    with keeping_away_from(objects.get("model")):
        sample = federation.train.first_rows(2)[0]
        if recipe.privacy:  # A layer may set itself up from its first batch.
            sample = torch.zeros_like(sample)
        try:
            outputs, learned = materialise(template, sample, federation.train)
        except InputError as error:
            if settings.data != Settings.model_fields["data"].default:
                raise
            raise InputError(f"{error} The data are {settings.data}, unless you set data.") from error
        loss_name = loss_name or usual_loss(federation.source, outputs)
        if loss is None:
            loss = fitted_loss(loss_name, federation.source, template, sample, outputs)
        if loss_name == BINARY:
            federation = _predicting_labels(federation)
        learner = Learner(template, loss)
        if not learner.parameters:
            raise InputError("The model has no parameters to train.")
        start = learner.state()
        batch_size = recipe.work.largest_batch(int(federation.train.sizes.max()))
        # One process that takes the clients in turn counts its steps as a plain PyTorch loop would.
        in_turn = settings.executor == "reference" and ranks.size == 1 and not recipe.privacy
        guard = StateGuard(learner, federation.train, batch_size, bool(recipe.privacy), in_turn)
        preflight(learner, federation, recipe.work)
    guard.check(learned)

    settings = settings.changed(
        model=spelled_out(settings.model),
        per_round=per_round,
        loss=loss_name,
        device=device.type,
        dtype=precision,
    )
    experiment = Experiment(settings, recipe, federation, learner, start, cohort, ranks)
    before = outside_state(learner)
    require_sound_experiment(experiment)  # It makes the algorithm's dry run.
    learner.changed_by_algorithm = [each.path for each in before.changed()]
    remedy = "Use a smaller per_round or model."
    memory.require(bytes_held_in_a_round(experiment), device, "holding a round's updates and states", remedy)
    return experiment


def _has_binary_labels(source: Source) -> bool:
    return (source.train.has_labels and source.outputs == 2) or has_several_binary_labels(source)


def _with_real_targets(federation: Federation, dtype: torch.dtype) -> Federation:
    """A built-in model then gets an output for each of a row's labels."""
    reals = {id(split.targets): split.targets.to(dtype) for split in federation.source.splits}
    return federation.mapped(lambda examples: replace(examples, targets=reals[id(examples.targets)]))


def _predicting_labels(federation: Federation) -> Federation:
    """So that `predict` reads each output as the logit of a label, which arrays alone do not tell."""
    fitted = federation.source.preprocessing
    if fitted is None:
        return federation
    form = {"labels": True, "multi_label": federation.train.targets[0].numel() > 1}
    fitted = fitted.model_copy(update={"target": fitted.target.model_copy(update=form)})
    return replace(federation, source=replace(federation.source, preprocessing=fitted))


def require_same_on(ranks: Ranks, experiment: Experiment) -> None:
    if ranks.size == 1:
        return
    weights = hashlib.sha256()
    for tensor in named_tensors(experiment.learner.template).values():
        weights.update(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes())
    ranks.require_same(
        versions_of_widefed=__version__,
        settings=as_table(experiment.settings),
        data=experiment.fingerprint,
        first_weights=weights.digest(),
    )


def bytes_held_in_a_round(experiment: Experiment) -> int:
    """Beyond FedAvg's running sum: gathered updates, new client states, and the models of clients at work."""
    recipe, model = experiment.recipe, experiment.start.weights.nbytes
    copies = 4 * (not recipe.aggregator.is_weighted_sum) + recipe.compressor.feeds_back + recipe.personalises
    in_flight = experiment.cohort_size * model * isinstance(recipe.algorithm, FedBuff)
    return experiment.updates_per_round * (copies * model + experiment.rehearsal.state_bytes) + in_flight


def stack_key(experiment: Experiment) -> tuple[Any, ...]:
    """What runs must share to train as one stack."""
    settings, federation = experiment.settings, experiment.federation
    shapes = federation.train.inputs.shape[1:], federation.train.targets.shape[1:], federation.source.outputs
    # An engine takes frozen weights and attributes from its first run, and a seed can change those.
    constants = constants_digest(experiment.learner) if is_reference(settings.model) else None
    return *(getattr(settings, key) for key in SHAPE_SETTINGS), *shapes, constants


def engine_for(experiments: Sequence[Experiment], observer: Observer) -> Engine:
    """One engine for experiments with the same `stack_key`."""
    first = experiments[0]
    work = first.recipe.work
    demand = Demand(
        work=work,
        runs=len(experiments),
        clients=sum(math.ceil(each.updates_per_round / each.ranks.size) for each in experiments),
        sizes=np.concatenate([each.federation.train.sizes for each in experiments]),
        smallest_lr=min(each.recipe.lr for each in experiments),
        decays=any(each.settings.weight_decay for each in experiments),
        steppings=frozenset().union(*(each.recipe.steppings for each in experiments)),
    )
    settings = first.settings
    changing = [path for each in experiments for path in each.learner.changed_by_algorithm]
    engine = choose_engine(
        first.learner,
        [data for each in experiments for data in (each.federation.train, each.flipped_labels) if data],
        demand,
        "reference" if changing else settings.executor,
        settings.chunk_size,
        observer.note,
    )

    def note_fallback() -> None:
        observer.note(f"Training one client at a time, which is slower, because {engine.reason}.")

    def fall_back(path: str) -> None:
        # The runs hold this engine already, and their summaries must name the executor that finished them.
        reason = f"the model reads {path}, which changes during the run"
        engine.name, engine.reason, engine.chunk_size = "reference", reason, 1
        note_fallback()

    if changing and settings.executor != "reference":
        fall_back(changing[0])
    elif engine.fell_back:
        note_fallback()
    elif engine.name != "reference" and (traced_with := outside_state(first.learner)).variables:
        reference = ReferenceExecutor(first.learner, work)
        engine = replace(
            engine, executor=WatchingExecutor(engine.executor, reference, traced_with, fall_back)
        )
    return engine


def _require_objects(settings: Settings, objects: Mapping[str, Any]) -> None:
    missing = [key for key in OBJECT_SETTINGS if getattr(settings, key) == FROM_PYTHON and key not in objects]
    if missing:
        raise InputError(
            "This run was given Python objects, which a file cannot hold. Pass them again from Python, as "
            f"in widefed.resume(folder, {', '.join(f'{key}=…' for key in missing)})."
        )


def _own_precision(template: object) -> str:
    """A module that its author made float64 is not rounded down unasked."""
    double = isinstance(template, nn.Module) and any(p.dtype == torch.float64 for p in template.parameters())
    return "float64" if double else "float32"
