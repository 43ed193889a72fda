"""Choosing the executor and its chunk size. Both follow from shapes and settings, never from a timing."""

import math
from dataclasses import dataclass

import torch

from widefed import memory
from widefed.data.federation import Examples
from widefed.engine.evaluation import Evaluator
from widefed.engine.footprint import measure_footprint
from widefed.engine.learner import Learner
from widefed.engine.reference import ReferenceExecutor
from widefed.engine.stacked.check import check_against_reference
from widefed.engine.stacked.executor import StackedExecutor
from widefed.engine.stacked.graphs import Unsupported
from widefed.engine.stacked.stack import LARGEST_TRACED_ODD_BATCH, Stack
from widefed.engine.work import Executor, LocalWork
from widefed.errors import one_line

# A CPU chunk is kept to about a last-level cache; a GPU chunk to a share of the card's total memory.
CPU_CHUNK_BYTES = 32 << 20
GPU_CHUNK_SHARE = 0.2

# Beside a client's own state: the template, the working copy and its gradient, the global weights
# before and after a round, the running sum, and a checkpoint being written.
SERVER_COPIES = 8
# The trial holds three clients' weights, gradients and optimiser state, and two learners, in float64.
TRIAL_COPIES = 50


@dataclass(frozen=True)
class Demand:
    """What the runs that train together will ask of an executor."""

    work: LocalWork
    runs: int
    clients: int  # In all their cohorts.
    largest_batch: int
    smallest_lr: float
    decays: bool


@dataclass(frozen=True)
class Engine:
    executor: Executor
    evaluator: Evaluator
    name: str
    reason: str
    chunk_size: int = 1
    fell_back: bool = False


def choose_engine(
    learner: Learner, data: Examples, demand: Demand, requested: str, chunk_size: int | None
) -> Engine:
    work, batch, device = demand.work, demand.largest_batch, learner.device
    footprint = measure_footprint(learner, data, work.optimizer)
    server = SERVER_COPIES * demand.runs * footprint.weights
    purpose = f"training one client on batches of {batch:,}"
    memory.require(server + footprint.client(batch), device, purpose, "Use a smaller batch_size or model.")

    def reference(reason: str) -> Engine:
        executor, evaluator = ReferenceExecutor(learner, work), Evaluator(learner, footprint, data)
        return Engine(executor, evaluator, "reference", reason, fell_back=requested != "reference")

    if requested == "reference":
        return reference("it was asked for")
    trial = TRIAL_COPIES * footprint.weights
    if trial > memory.total(device) // 2:
        return reference("the model is too large to stack")
    chunk = min(demand.clients, chunk_size or _chunk_size(footprint.client(batch), demand.clients, device))
    # Each client of a chunk also has a gradient, its flat weights and its update.
    needed = server + max(trial, chunk * (footprint.client(batch) + 3 * footprint.weights))
    remedy = "Use a smaller chunk_size, or the reference executor."
    memory.require(needed, device, f"training {chunk:,} clients at once", remedy)
    try:
        check_against_reference(learner, data, work, demand.smallest_lr, demand.decays)
        stack = Stack(learner, data, work, chunk, batch)
        stack.trace(min(batch, work.batch_size or LARGEST_TRACED_ODD_BATCH))
    except Unsupported as error:
        return reference(str(error))
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # The reference has run this model, so the fault lies in stacking it.
        return reference(f"the model could not be stacked ({one_line(error)})")
    reason = "the model's operations stack, and a trial matched the reference"
    return Engine(StackedExecutor(stack, work), Evaluator(learner, footprint, data), "batched", reason, chunk)


def _chunk_size(bytes_per_client: int, cohort_size: int, device: torch.device) -> int:
    """The cohort in the fewest equal chunks that fit the device's budget."""
    budget = int(GPU_CHUNK_SHARE * memory.total(device)) if device.type == "cuda" else CPU_CHUNK_BYTES
    chunks = math.ceil(cohort_size / max(1, budget // bytes_per_client))
    return math.ceil(cohort_size / chunks)
