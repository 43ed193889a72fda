"""Everything that a run needs, built from its settings and checked before the first round."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from widefed import memory
from widefed.data.federation import Federation
from widefed.engine.choice import Choice, choose_executor
from widefed.engine.evaluation import Evaluator
from widefed.engine.footprint import measure_footprint
from widefed.engine.internals import overridden
from widefed.engine.learner import Learner, ModelState
from widefed.errors import InputError
from widefed.models.builtin import architecture
from widefed.randomness import Purpose, private_globals, seed_globals
from widefed.runs.losses import named_loss, own_loss, usual_loss
from widefed.runs.observer import Observer
from widefed.runs.preflight import keeping_away_from, materialise, preflight
from widefed.runs.recipe import Recipe, read_recipe
from widefed.runs.settings import FROM_PYTHON, OBJECT_SETTINGS, Settings, cohort_size
from widefed.runs.sources import build_model, copy_model, load_federation

DEFAULT_COHORT = 10


@dataclass(frozen=True)
class Experiment:
    settings: Settings  # Fully resolved.
    recipe: Recipe
    federation: Federation
    learner: Learner
    start: ModelState
    evaluator: Evaluator
    engine: Choice
    cohort_size: int

    @property
    def parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.learner.template.parameters())

    def describe(self) -> str:
        settings = self.settings
        model = type(self.learner.template).__name__ if settings.model == FROM_PYTHON else settings.model
        data = "your data" if settings.data == FROM_PYTHON else settings.data
        return (
            f"{model} ({self.parameters:,} parameters) on {data}: {settings.clients:,} clients, "
            f"{self.cohort_size:,} a round, {self.engine.name} executor on {settings.device}"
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
            for family in ("conv", "rnn"):
                undo.enter_context(overridden(getattr(cudnn, family), fp32_precision="ieee"))
        if threads is not None and threads != torch.get_num_threads():
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        yield


def prepare(settings: Settings, objects: Mapping[str, Any], observer: Observer) -> Experiment:
    """`objects` holds the settings that were given as Python objects. Call this inside `repeatable`."""
    _require_objects(settings, objects)
    recipe = read_recipe(settings)
    device = find_device(settings)
    if "model" in objects:
        template: nn.Module | None = copy_model(objects["model"])
    else:
        template = None
        architecture(settings.model)  # A wrong name is refused before any download.
    precision = settings.dtype or _own_precision(template)
    dtype = getattr(torch, precision)
    for name in ("lr", "server_lr", "weight_decay"):
        if (value := getattr(settings, name)) and value > torch.finfo(dtype).max:
            raise InputError(f"{name} ({value:g}) is too large for {precision}.")

    seed_globals(device, settings.seed, Purpose.SETUP)
    federation, settings = load_federation(recipe.resolve(settings), objects, dtype, observer)
    clients = len(federation.names)
    per_round = settings.per_round or min(clients, DEFAULT_COHORT)
    cohort = cohort_size(per_round, clients)
    loss_name = settings.loss or usual_loss(federation.train.targets)
    loss = own_loss(objects["loss"], device, dtype) if "loss" in objects else named_loss(loss_name)

    seed_globals(device, settings.seed, Purpose.INITIAL_WEIGHTS)
    federation = _place(federation, device, dtype, real_inputs=template is None)
    template = (build_model(settings.model, federation) if template is None else template).to(device, dtype)
    with keeping_away_from(objects.get("model")):
        materialise(template, federation.train)
        learner = Learner(template, loss)
        if not learner.parameters:
            raise InputError("The model has no parameters to train.")
        start = learner.state()
        preflight(learner, federation, recipe.work)

    footprint = measure_footprint(learner, federation.train, recipe.work.optimizer)
    engine = choose_executor(
        learner,
        federation.train,
        recipe.work,
        footprint,
        requested=settings.executor,
        cohort_size=cohort,
        chunk_size=settings.chunk_size,
        lr=recipe.lr,
    )
    if engine.fell_back:
        observer.note(f"Training one client at a time, which is slower, because {engine.reason}.")
    settings = settings.changed(per_round=per_round, loss=loss_name, device=device.type, dtype=precision)
    return Experiment(
        settings,
        recipe,
        federation,
        learner,
        start,
        Evaluator(learner, footprint, federation.train),
        engine,
        cohort,
    )


def _require_objects(settings: Settings, objects: Mapping[str, Any]) -> None:
    missing = [key for key in OBJECT_SETTINGS if getattr(settings, key) == FROM_PYTHON and key not in objects]
    if missing:
        raise InputError(
            "This run was given Python objects, which a file cannot hold. Pass them again from Python, as "
            f"in widefed.resume(folder, {', '.join(f'{key}=…' for key in missing)})."
        )


def _own_precision(template: nn.Module | None) -> str:
    """A module that its author made float64 is not rounded down unasked."""
    double = template is not None and any(p.dtype == torch.float64 for p in template.parameters())
    return "float64" if double else "float32"


def _place(federation: Federation, device: torch.device, dtype: torch.dtype, real_inputs: bool) -> Federation:
    """Put the data on the device once. Built-in models take whole-number inputs as reals."""
    tensors = [split.inputs for split in federation.splits]
    moving = [
        t
        for t in tensors
        if t.device != device or (t.dtype != dtype and (real_inputs or t.is_floating_point()))
    ]
    needed = sum(tensor.numel() for tensor in moving) * dtype.itemsize
    memory.require(needed, device, "holding the data", "Use fewer or smaller examples.")
    return federation.to(device, dtype, real_inputs)
