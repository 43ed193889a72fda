"""A dry run of a local step with the algorithm's own loss and the chosen optimiser, on the real model."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from widefed.algorithms.torch_optimizers import TorchOptimizer
from widefed.data.trees import tree_leaves, tree_map
from widefed.engine.learner import ModelState
from widefed.engine.reference import ReferenceExecutor
from widefed.engine.work import ClientTask, TaskSetup
from widefed.errors import InputError, one_line
from widefed.federated.experiment import Experiment
from widefed.randomness import Purpose, fork_global_rngs, seed_global_rngs

ROWS = 4


def dry_run_local_step(experiment: Experiment, start: ModelState | None = None) -> float:
    """Refuse a loss or an optimiser that fails. Returns a number that changes if either of them does."""
    config, learner, spec = experiment.config, experiment.learner, experiment.client_spec
    work = replace(config.work, batch_size=ROWS, epochs=None, steps=2)
    if not (spec.own_loss or isinstance(work.optimizer, TorchOptimizer) or work.clip_grad):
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
    seed_global_rngs(learner.device, task.seed, Purpose.SETUP)
    modes = [layer.training for layer in learner.train().modules()]
    try:
        loss = task.own_loss.of_client(learner, values)(*task.data.first_rows(ROWS))
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{name} failed on a batch of {ROWS} rows ({one_line(error)}).") from error
    if not isinstance(loss, Tensor) or loss.ndim or not loss.requires_grad:
        raise InputError(f"{name} must return one number as a tensor, which depends on the model's weights.")
    pairs = zip(tree_leaves(values), tree_leaves(given), strict=True)
    if not all(torch.allclose(now, then, 0, 0, equal_nan=True) for now, then in pairs):
        raise InputError(f"{name} changes the client's tensors. To change its state, use remember.")
    if modes != [layer.training for layer in learner.module.modules()]:
        raise InputError(f"{name} switches the model between train() and eval(). Put each layer's mode back.")
