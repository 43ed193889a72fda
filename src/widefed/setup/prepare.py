"""Building an experiment from settings, with every check that comes before training."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from widefed import memory
from widefed.algorithms.accounting import import_pld
from widefed.config.settings import FROM_PYTHON, OBJECT_SETTINGS, Settings, cohort_size
from widefed.config.toml import as_table
from widefed.data.compact import example_shapes
from widefed.data.federation import Federation
from widefed.data.preprocessing import TextInputs
from widefed.data.trees import tree_map
from widefed.engine.learner import Learner, logits_of, named_tensors
from widefed.engine.python_state.guard import StateGuard
from widefed.engine.stacked.side_effects import outside_state
from widefed.errors import InputError
from widefed.federated.experiment import Experiment
from widefed.federated.resolved_config import ResolvedConfig
from widefed.models.builtin import architecture, is_built_in, spelled_out
from widefed.models.families import Wide, WideAndDeep
from widefed.models.initialisation import DEFAULT_INIT, Initialisation
from widefed.models.pretrained import is_pretrained
from widefed.randomness import Purpose, seed_global_rngs
from widefed.ranks import ALONE, Ranks
from widefed.setup.adaptation import (
    check_adaptation,
    read_lora,
    require_trained_output,
    trains_only_new_layers,
)
from widefed.setup.augmentation import augmented, check_augmentation
from widefed.setup.data_defaults import with_data_defaults, with_dp_sgd_defaults, with_table_defaults
from widefed.setup.data_provider import DataProvider
from widefed.setup.device import find_device
from widefed.setup.early_stopping import check_early_stopping, validate_early_stopping, with_possible_keep
from widefed.setup.factory import Factory
from widefed.setup.losses import (
    BINARY,
    LOSSES,
    fitted_loss,
    for_labels,
    has_several_binary_labels,
    predicting_labels,
    usual_loss,
    with_real_targets,
)
from widefed.setup.metrics import check_metric_names, with_metrics
from widefed.setup.model_defaults import with_model_defaults
from widefed.setup.model_inputs import fitted_to_model, for_reading
from widefed.setup.model_validation import materialise, protecting_original, validate_model
from widefed.setup.partitioning import read_partition
from widefed.setup.resolve import calibrated, resolve_config, resolved_settings, with_own_lr
from widefed.setup.secret_rows import one_row_per_group, with_classes_of_model
from widefed.setup.trackers import check_trackers
from widefed.setup.validation import validate_config, validate_experiment
from widefed.version import __version__

DEFAULT_COHORT = 10


def check_settings(
    settings: Settings, objects: Mapping[str, Any], sources: DataProvider
) -> tuple[Settings, ResolvedConfig, torch.device, str]:
    """The checks and the defaults that need no data. The last result is the name of the weights' type."""
    _require_objects(settings, objects)
    check_metric_names(settings, objects)
    check_trackers(settings)
    device, factory = find_device(settings), sources.factory
    # Wrong names are refused before any download.
    settings = with_own_lr(settings, objects.get("optimizer"))
    config = resolve_config(settings, factory)
    settings = with_data_defaults(with_possible_keep(settings, config), config)
    check_early_stopping(settings)
    config = resolve_config(settings, factory)
    validate_config(config, resolved_settings(settings, config))
    if config.privacy and config.privacy.accountant == "pld":
        import_pld()
    read_partition(settings)
    check_augmentation(settings)
    _check_model_settings(settings)
    factory.check("model", settings.model)
    _check_init(settings.model, config.init)
    factory.check("loss", settings.loss)
    precision = settings.dtype or _own_precision(objects.get("model"))
    dtype = getattr(torch, precision)
    for name in ("lr", "server_lr", "weight_decay"):
        if (value := getattr(settings, name)) and value > torch.finfo(dtype).max:
            raise InputError(f"{name} ({value:g}) is too large for {precision}.")
    return settings, config, device, precision


def prepare(
    settings: Settings, objects: Mapping[str, Any], sources: DataProvider, ranks: Ranks = ALONE
) -> Experiment:
    """`objects` holds the settings that were given as Python objects. Call this inside `repeatable`."""
    settings, config, device, precision = check_settings(settings, objects, sources)
    factory, dtype = sources.factory, getattr(torch, precision)
    pretrained, side = factory.pretrained(settings.model), settings.image_size
    federation, settings = sources.federate(
        for_reading(settings, pretrained), device, dtype, config.personalises
    )
    federation = one_row_per_group(federation, settings)
    federation, settings = augmented(
        federation, settings.changed(image_size=settings.image_size or side), objects
    )
    federation, settings = fitted_to_model(federation, settings, pretrained)
    settings = with_table_defaults(settings, config, federation)
    fitted = federation.source.preprocessing
    reads_text = fitted is not None and isinstance(fitted.inputs, TextInputs)
    settings = with_model_defaults(settings, config, reads_text)
    settings = with_dp_sgd_defaults(settings, resolve_config(settings, factory), federation)
    config = resolve_config(settings, factory)
    clients = len(federation.names)
    per_round = settings.per_round or min(clients, DEFAULT_COHORT)
    cohort = cohort_size(per_round, clients)
    config = calibrated(config, cohort / clients, settings.rounds)
    settings = resolved_settings(settings, config).changed(
        per_round=per_round, device=device.type, dtype=precision
    )

    learner, federation, loss = _build_learner(settings, config, federation, factory, ranks, device, dtype)
    lora = None if settings.lora is None else read_lora(settings.lora).parameters
    settings = settings.changed(model=spelled_out(settings.model), lora=lora, loss=loss)
    experiment = Experiment(settings, config, federation, learner, cohort, ranks)
    validate_early_stopping(experiment)
    experiment = with_metrics(experiment, objects)
    before = outside_state(learner)
    experiment = _with_noise(experiment)
    validate_experiment(experiment)  # It makes the algorithm's dry run.
    learner.changed_by_algorithm = [each.path for each in before.changed()]
    remedy = (
        "Use a smaller model or fewer clients."
        if experiment.neighbours
        else "Use a smaller per_round or model."
    )
    memory.require(bytes_held_in_a_round(experiment), device, "holding a round's updates and states", remedy)
    return experiment


def _with_noise(experiment: Experiment) -> Experiment:
    """DP-SGD's noise depends on each client's steps, which under a deadline depend on the model's size."""
    if not experiment.budgets:
        return experiment
    settings, config = experiment.settings, experiment.config
    privacy = experiment.budgets.calibrated(
        settings.rounds, experiment.updates_per_round, config.strategy.is_asynchronous
    )
    return replace(
        experiment, settings=settings.changed(privacy=str(privacy)), config=replace(config, privacy=privacy)
    )


def _build_learner(
    settings: Settings,
    config: ResolvedConfig,
    federation: Federation,
    factory: Factory,
    ranks: Ranks,
    device: torch.device,
    dtype: torch.dtype,
) -> tuple[Learner, Federation, str]:
    """The validated model and loss, the data as that loss needs them, and its name."""
    secret = settings.rows_are_secret
    loss_name, loss = settings.loss, None
    if loss_name is not None and loss_name not in LOSSES:
        loss = for_labels(factory.loss(loss_name, device, dtype), federation.source)
    elif (
        loss_name in (None, BINARY)
        and (is_built_in(settings.model) or is_pretrained(settings.model))
        and has_several_binary_labels(federation.source)
    ):
        loss_name, federation = BINARY, with_real_targets(federation, dtype)

    seed_global_rngs(device, settings.seed, Purpose.INITIAL_WEIGHTS)
    template = factory.model(
        settings.model,
        example_shapes(federation.train.inputs)[0],
        federation.source.outputs,
        fitted=federation.source.preprocessing,
        image_size=settings.image_size,
        init=config.init,
        lora=settings.lora,
        freeze=settings.freeze,
    ).to(device, dtype)
    with protecting_original(factory.objects.get("model")):
        sample = federation.train.first_rows(2)[0]
        if secret:  # A layer may set itself up from its first batch.
            sample = tree_map(torch.zeros_like, sample)
        try:
            outputs, learned = materialise(template, sample, federation.train)
        except InputError as error:
            if settings.data != Settings.model_fields["data"].default:
                raise
            raise InputError(f"{error} The data are {settings.data}, unless you set data.") from error
        if trains_only_new_layers(settings.lora, settings.freeze) and not is_pretrained(settings.model):
            require_trained_output(template, sample)
        # Validation finds out whether a user's loss needs the logits too.
        reads_logits, logits = loss is None, logits_of(outputs)
        loss_name = loss_name or usual_loss(federation.source, logits)
        if loss is None:
            loss = fitted_loss(
                loss_name, federation.source, template, sample, logits, settings.protects_examples
            )
        if loss_name == BINARY:
            federation = predicting_labels(federation)
        learner = Learner(template, loss, reads_logits)
        if not learner.parameters:
            raise InputError("The model has no parameters to train.")
        batch_size = config.work.largest_batch(int(federation.train.sizes.max()))
        # One process that takes the clients in turn counts its steps as a plain PyTorch loop would.
        in_turn = settings.executor == "reference" and ranks.size == 1 and not secret
        guard = StateGuard(learner, federation.train, batch_size, secret, in_turn)
        validate_model(learner, federation, config.work)
    guard.check(learned)
    if settings.protects_examples and settings.model == FROM_PYTHON:
        federation = with_classes_of_model(federation, logits, learner.labels.class_axis)
    return learner, federation, loss_name


def require_same_on(ranks: Ranks, experiment: Experiment) -> None:
    if ranks.size == 1:
        return
    weights = hashlib.sha256()
    for tensor in named_tensors(experiment.learner.template).values():
        weights.update(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes())
    ranks.require_same(
        versions_of_widefed=__version__,
        settings=as_table(experiment.settings),
        data=experiment.federation.fingerprint,
        initial_weights=weights.digest(),
        edges=experiment.neighbours and experiment.neighbours.graph.digest,
    )


def bytes_held_in_a_round(experiment: Experiment) -> int:
    """Beyond FedAvg's running sum: gathered updates, new client states, and the models of pending clients."""
    config, model = experiment.config, sum(each.nbytes for each in experiment.learner.parameters)
    copies = 0 if config.aggregator.is_weighted_sum and not config.algorithm.reads_messages else 4
    copies += sum(stage.keeps_client_state for stage in config.stages) + config.personalises
    if config.strategy.is_decentralised:  # What each client has, what it sends, and the result of mixing.
        copies += 6 if config.strategy.tracks_gradients else 3
    pending = experiment.cohort_size * model if config.strategy.is_asynchronous else 0
    return experiment.updates_per_round * (copies * model + experiment.dry_run.state_bytes) + pending


def _check_model_settings(settings: Settings) -> None:
    check_adaptation(settings.lora, settings.freeze)
    discards = is_pretrained(settings.model) and not trains_only_new_layers(settings.lora, settings.freeze)
    if settings.start == "independent" and (discards or settings.lora is not None):
        raise InputError(
            "With start independent, each client draws new weights, which would discard pretrained ones and "
            "lora's start at 0. Leave start out, or set freeze to backbone."
        )


def _check_init(model: str, init: Initialisation) -> None:
    if init == DEFAULT_INIT:
        return
    if is_pretrained(model):
        raise InputError(f"init would discard the pretrained weights of {model}. Leave init out.")
    if not is_built_in(model):
        raise InputError(
            "init applies only to the built-in networks, such as mlp1 and cnn1. Leave it out, and draw the "
            "weights of your own model in its code."
        )
    family = architecture(model)
    if isinstance(family, WideAndDeep) or (isinstance(family, Wide) and family.scaling != "standard"):
        raise InputError(f"The scaling of {model} defines its first weights, so leave init out.")


def _require_objects(settings: Settings, objects: Mapping[str, Any]) -> None:
    missing = [key for key in OBJECT_SETTINGS if getattr(settings, key) == FROM_PYTHON and key not in objects]
    if missing:
        raise InputError(
            "This run was given Python objects, which a file cannot hold. Pass them again from Python, as "
            f"in widefed.resume(folder, {', '.join(f'{key}=…' for key in missing)})."
        )


def _own_precision(template: object) -> str:
    """A module that its author made float64 stays float64 unless `dtype` is set."""
    double = isinstance(template, nn.Module) and any(p.dtype == torch.float64 for p in template.parameters())
    return "float64" if double else "float32"
