"""Which experiments can train as one stack, and the engine that trains them."""

import math
from collections.abc import Sequence
from typing import Any

from widefed.compiler.torch_internals import module_hooks
from widefed.data.compact import example_shapes
from widefed.engine.choice import Engine, choose_engine
from widefed.engine.python_state.snapshot import digest_of
from widefed.engine.stacked.side_effects import constants_digest
from widefed.engine.work import Workload
from widefed.federated.experiment import Experiment
from widefed.models.builtin import is_built_in
from widefed.models.head import head_names, is_inside
from widefed.models.image_format import ImageConversion
from widefed.models.imported import is_reference
from widefed.models.pretrained import is_pretrained
from widefed.reporter import Reporter

# Runs that agree on these take steps of the same shape, so they can share a stack.
SHAPE_SETTINGS = (
    *(
        "data",
        "model",
        "loss",
        "optimizer",
        "batch_size",
        "local_epochs",
        "local_steps",
        "sampling",
        "clip_grad",
    ),
    *("lora", "freeze", "image_size", "device", "dtype", "executor", "chunk_size"),
)


def stack_key(experiment: Experiment) -> tuple[Any, ...]:
    """What runs must share to train as one stack."""
    settings, federation = experiment.settings, experiment.federation
    shapes = (
        example_shapes(federation.train.inputs),
        federation.train.targets.shape[1:],
        federation.source.outputs,
    )
    return *(getattr(settings, key) for key in SHAPE_SETTINGS), *shapes, _constants(experiment)


def _constants(experiment: Experiment) -> object:
    """An engine takes frozen weights and attributes from its first run, and a seed can change those."""
    settings, model = experiment.settings, experiment.learner.template
    if is_pretrained(settings.model):  # Only its new layers and its conversion of images belong to a run.
        head = head_names(model)
        frozen = [p for name, p in model.named_parameters() if is_inside(name, head) and not p.requires_grad]
        return digest_of(frozen), *(
            repr(hook) for hook in module_hooks(model) if isinstance(hook, ImageConversion)
        )
    if is_reference(settings.model) or (is_built_in(settings.model) and (settings.lora or settings.freeze)):
        return constants_digest(experiment.learner)
    return None


def engine_for(experiments: Sequence[Experiment], reporter: Reporter) -> Engine:
    """One engine for experiments with the same `stack_key`. They then share their frozen parameters."""
    first, *others = experiments
    for each in others:
        each.learner.share_frozen_with(first.learner)
    sets = (data for each in experiments for data in (each.federation.train, each.faulty.flipped_rows))
    own_losses = {loss: each for each in experiments if (loss := each.client_spec.own_loss)}
    workload = Workload(
        work=first.config.work,
        sets=[data for data in sets if data],
        runs=len(experiments),
        clients=sum(math.ceil(each.updates_per_round / each.ranks.size) for each in experiments),
        smallest_lr=min(each.config.lr for each in experiments),
        has_weight_decay=any(each.config.weight_decay for each in experiments),
        step_kinds=frozenset().union(*(each.config.step_kinds for each in experiments)),
        changing_variables=[path for each in experiments for path in each.learner.changed_by_algorithm],
        own_losses=[(loss, each.client_spec.first_setup(each.start)) for loss, each in own_losses.items()],
    )
    settings = first.settings
    return choose_engine(first.learner, workload, settings.executor, settings.chunk_size, reporter.warning)
