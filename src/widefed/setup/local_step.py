"""A dry run of a local step with the algorithm's own loss and the chosen optimiser, on the real model."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from widefed.algorithms.torch_optimizers import TorchOptimizer
from widefed.data.trees import tree_leaves, tree_map
from widefed.engine.learner import BatchLoss, ModelState
from widefed.engine.reference import ReferenceExecutor
from widefed.engine.stacked.side_effects import state_of_loss
from widefed.engine.work import ClientTask, TaskSetup
from widefed.errors import InputError, one_line
from widefed.federated.experiment import Experiment
from widefed.models.builtin import is_built_in
from widefed.randomness import fork_global_rngs

ROWS = 4


def has_own_step(experiment: Experiment) -> bool:
    """Whether the run has an own loss, one of PyTorch's optimisers, or clipping on a user's model.

    Trying the step loads `torch.optim`, which takes a second.
    """
    work = experiment.config.work
    may_fail_to_clip = work.clip_grad and not is_built_in(experiment.settings.model)
    return bool(
        experiment.client_spec.own_loss or isinstance(work.optimizer, TorchOptimizer) or may_fail_to_clip
    )


def dry_run_local_step(experiment: Experiment, start: ModelState | None = None) -> float:
    """Refuse a loss or an optimiser that fails. Returns a number that changes if either of them does."""
    config, learner, spec = experiment.config, experiment.learner, experiment.client_spec
    work = replace(config.work, batch_size=ROWS, epochs=None, steps=2, is_private=False)
    if not has_own_step(experiment):
        return 0.0
    train, setup = experiment.federation.train, spec.first_setup(start or experiment.start)
    data = replace(train, batch_source=None).regroup([train.rows[np.arange(ROWS) % len(train)]])
    plan = np.array([0]), np.array([2]), experiment.settings.seed, 1, config.lr, config.weight_decay
    task, before = ClientTask(lambda _: setup, data, *plan, own_loss=spec.own_loss), learner.state()
    try:
        with fork_global_rngs(learner.device):
            if task.own_loss:
                _check_loss(experiment, task, setup)
            (trained,) = ReferenceExecutor(learner, work).train([task])
    except InputError:
        raise
    except Exception as error:
        culprit = (
            f"The optimizer, or the loss of {config.algorithm_name}," if task.own_loss else "The optimizer"
        )
        raise InputError(f"{culprit} failed in a local step on this model ({one_line(error)}).") from error
    finally:
        learner.load(before)
    return float(trained.loss_sums.double().nan_to_num(0, 0, 0).abs())


@torch.enable_grad()
def _check_loss(experiment: Experiment, task: ClientTask, setup: TaskSetup) -> None:
    assert task.own_loss is not None
    learner, name = experiment.learner, f"{experiment.config.algorithm_name}.loss"
    given = tree_map(
        lambda rows: rows[0], task.client_values(learner, experiment.config.work, setup, task.cohort)
    )
    values = tree_map(torch.clone, given)
    learner.load(setup.start)
    modes = [layer.training for layer in learner.train().modules()]
    batch_loss = task.own_loss.of_client(learner, values)
    _evaluate(batch_loss, task, name)  # It may fill a cache.
    before = state_of_loss(task.own_loss)
    loss = _evaluate(batch_loss, task, name)
    if not isinstance(loss, Tensor) or loss.ndim or not loss.requires_grad:
        raise InputError(f"{name} must return one number as a tensor, which depends on the model's weights.")
    trained = list(map(id, learner.parameters))
    if set(map(id, _parameters_behind(loss))).difference(trained):
        raise InputError(
            f"{name} has gradients for parameters that are not those of its argument model, and would never "
            "be trained. Use that argument in place of your original module, and freeze a teacher or run it "
            "under no_grad."
        )
    if [id(each) for each in learner.module.parameters() if each.requires_grad] != trained:
        raise InputError(f"{name} replaces or freezes some of the model's parameters. Put them back.")
    pairs = zip(tree_leaves(values), tree_leaves(given), strict=True)
    if not all(torch.allclose(now, then, 0, 0, equal_nan=True) for now, then in pairs):
        raise InputError(f"{name} changes the client's tensors. To change its state, use remember.")
    if modes != [layer.training for layer in learner.module.modules()]:
        raise InputError(f"{name} switches the model between train() and eval(). Put each layer's mode back.")
    for variable in before.changed() + before.generators_used():
        if experiment.settings.rows_are_secret or not isinstance(variable.get(), list):  # A list is a log.
            raise InputError(
                f"{name} changes {variable.path}, which would pass from one client to the next, and be lost "
                "at a resume. Use client.step, client.round, client.state and PyTorch's global generator."
            )


def _evaluate(loss: BatchLoss, task: ClientTask, name: str) -> object:
    inputs, targets = task.data.first_rows(ROWS)
    try:
        return loss(inputs, targets)
    except InputError:
        raise
    except Exception as error:
        hint = "" if isinstance(inputs, Tensor) else " For these inputs, call client.outputs(model, inputs)."
        raise InputError(f"{name} failed on a batch of {ROWS} rows ({one_line(error)}).{hint}") from error


def _parameters_behind(loss: Tensor) -> list[nn.Parameter]:
    seen, pending = set(), [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [source for source, _ in node.next_functions]
    leaves = (getattr(node, "variable", None) for node in seen)
    return [each for each in leaves if isinstance(each, nn.Parameter)]
