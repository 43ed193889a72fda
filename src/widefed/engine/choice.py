"""Choosing the executor and its chunk size. Both follow from shapes and settings, never from a timing."""

import math
from dataclasses import dataclass

import torch

from widefed import memory
from widefed.data.federation import Examples
from widefed.engine.footprint import Footprint
from widefed.engine.learner import Learner
from widefed.engine.reference import ReferenceExecutor
from widefed.engine.stacked.check import check_against_reference
from widefed.engine.stacked.executor import LARGEST_TRACED_ODD_BATCH, StackedExecutor
from widefed.engine.stacked.graphs import Unsupported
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
class Choice:
    executor: Executor
    name: str
    reason: str
    chunk_size: int
    fell_back: bool = False


def choose_executor(
    learner: Learner,
    data: Examples,
    work: LocalWork,
    footprint: Footprint,
    *,
    requested: str,
    cohort_size: int,
    chunk_size: int | None,
    lr: float,
) -> Choice:
    batch = work.largest_batch(int(data.sizes.max()))
    server = SERVER_COPIES * footprint.weights
    memory.require(
        server + footprint.client(batch),
        learner.device,
        f"training one client on batches of {batch:,}",
        "Use a smaller batch_size or a smaller model.",
    )
    reference = ReferenceExecutor(learner, data, work)
    if requested == "reference":
        return Choice(reference, "reference", "it was asked for", 1)

    if TRIAL_COPIES * footprint.weights > memory.total(learner.device) // 2:
        return Choice(reference, "reference", "the model is too large to stack", 1, fell_back=True)
    chunk = min(cohort_size, chunk_size or _chunk_size(footprint.client(batch), cohort_size, learner.device))
    # Each client of a chunk also has a gradient, its flat weights and its update.
    memory.require(
        server
        + max(chunk * (footprint.client(batch) + 3 * footprint.weights), TRIAL_COPIES * footprint.weights),
        learner.device,
        f"training {chunk:,} clients at once",
        "Use a smaller chunk_size, or the reference executor.",
    )
    try:
        check_against_reference(learner, data, work, lr)
        stacked = StackedExecutor(learner, data, work, chunk)
        stacked.trace(min(batch, work.batch_size or LARGEST_TRACED_ODD_BATCH))
    except Unsupported as error:
        return Choice(reference, "reference", str(error), 1, fell_back=True)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # The reference has run this model, so the fault lies in stacking it.
        return Choice(reference, "reference", f"the model could not be stacked ({one_line(error)})", 1, True)
    reason = "the model's operations stack, and a trial matched the reference"
    return Choice(stacked, "batched", reason, chunk)


def _chunk_size(bytes_per_client: int, cohort_size: int, device: torch.device) -> int:
    """The cohort in the fewest equal chunks that fit the device's budget."""
    budget = int(GPU_CHUNK_SHARE * memory.total(device)) if device.type == "cuda" else CPU_CHUNK_BYTES
    chunks = math.ceil(cohort_size / max(1, budget // bytes_per_client))
    return math.ceil(cohort_size / chunks)
