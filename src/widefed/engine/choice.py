"""Choosing the executor and its chunk size from shapes and settings, never from a timing."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from widefed import memory
from widefed.compiler.failures import StepFailed
from widefed.compiler.graphs import Unsupported
from widefed.compiler.kernels import kernel_rules, load_failure
from widefed.engine.evaluation import Evaluator
from widefed.engine.footprint import Footprint, measure_footprint
from widefed.engine.ladder import VARIABLE_CHANGES, FallbackExecutor, Ladder, Level
from widefed.engine.learner import Learner
from widefed.engine.padding_check import ignores_padding
from widefed.engine.reference import ReferenceExecutor
from widefed.engine.stacked.equivalence_check import check_against_reference
from widefed.engine.stacked.executor import StackedExecutor
from widefed.engine.stacked.pools import Pools
from widefed.engine.stacked.side_effects import outside_state, state_of_loss
from widefed.engine.stacked.stack import LARGEST_TRACED_ODD_BATCH, Stack, takes_few_full_batches
from widefed.engine.work import Executor, StepKind, Workload
from widefed.errors import one_line

# Every step reads all the clients' state, so each CPU thread's share of it should stay in cache.
STATE_BYTES_PER_THREAD = 4 << 20
ACTIVATION_BYTES_PER_THREAD = 32 << 20
# Up to this size, a thread gets several clients even if they overflow its cache, which measured faster.
LARGEST_CHUNK_BYTES = 256 << 20
GPU_CHUNK_SHARE = 0.2

# Copies of the weights outside the clients: the template, the working copy and its gradient, the global
# weights before and after a round, the running sum, and a checkpoint being written.
SERVER_COPIES = 8
# The equivalence check holds two learners, and three clients with gradients and optimiser state, in float64.
CHECK_COPIES = 50


@dataclass(frozen=True)
class Engine:
    """An executor and an evaluator. The properties follow the ladder, and go into summary.json."""

    executor: Executor
    evaluator: Evaluator
    # A deployed run trains at its sites, so it gives a name and a reason in place of the ladder's.
    given_name: str = ""
    given_reason: str = ""
    ladder: Ladder = field(default_factory=Ladder)

    @property
    def name(self) -> str:
        return self.given_name or ("reference" if self.ladder.level is Level.REFERENCE else "batched")

    @property
    def reason(self) -> str:
        return self.given_reason or self.ladder.reason

    @property
    def chunk_size(self) -> int:
        return 1 if self.ladder.level is Level.REFERENCE else self.ladder.stacked_clients

    @property
    def fallbacks(self) -> list[dict[str, str]]:
        return [dict(each) for each in self.ladder.fallbacks]


def choose_engine(
    learner: Learner, workload: Workload, requested: str, chunk_size: int | None, warn: Callable[[str], None]
) -> Engine:
    """`requested` is the setting `executor`. `warn` gets one line whenever training steps down."""
    work, device, data = workload.work, learner.device, workload.sets[0]
    batch = work.largest_batch(max(int(each.sizes.max()) for each in workload.sets))
    learner.ignores_padding = ignores_padding(learner, data)
    footprint = measure_footprint(learner, data, work.optimizer)
    server_bytes = SERVER_COPIES * workload.runs * footprint.weights
    client_bytes, check_bytes = footprint.client(batch), CHECK_COPIES * footprint.weights
    purpose = f"training one client on batches of {batch:,}"
    memory.require(server_bytes + client_bytes, device, purpose, "Use a smaller batch_size or model.")

    def reference(ladder: Ladder) -> Engine:
        return Engine(ReferenceExecutor(learner, work), Evaluator(learner, footprint, data), ladder=ladder)

    def fall_back(reason: str) -> Engine:
        ladder.step_down(Level.REFERENCE, reason)
        ladder.announce()
        return reference(ladder)

    if requested == "reference":
        return reference(Ladder(start_reason="it was asked for"))
    chunk = min(workload.clients, chunk_size or _chunk_size(footprint, batch, workload.clients, device))
    if kernel_rules(device) or load_failure(device):
        ladder = Ladder(Level.OWN_KERNELS, "", warn, chunk)
    else:
        ladder = Ladder(Level.PYTORCH_KERNELS, "widefed has no kernels for this machine", warn, chunk)
    if workload.changing_variables:
        return fall_back(VARIABLE_CHANGES.format(workload.changing_variables[0]))
    if work.optimizer.needs_closure:
        return fall_back("the optimiser evaluates the loss by itself")
    if check_bytes > memory.total(device) // 2:
        return fall_back("the model is too large to stack")
    if chunk == 1 < workload.clients and not chunk_size and takes_few_full_batches(work):
        return reference(Ladder(start_reason="one client's full batch is as much as a stack should hold"))
    # Each client of a chunk also has a gradient, its flat weights and its update, and perhaps a correction.
    copies = 3 if workload.step_kinds == {StepKind.PLAIN} and not workload.own_losses else 7
    needed = server_bytes + max(check_bytes, chunk * (client_bytes + copies * footprint.weights))
    remedy = "Use a smaller chunk_size, or the reference executor."
    memory.require(needed, device, f"training {chunk:,} clients at once", remedy)
    pools = Pools(workload.sets, chunk * batch)

    def build(level: Level) -> Executor:
        if level is Level.REFERENCE:
            return ReferenceExecutor(learner, work)
        stack = Stack(learner, pools.joined, work, chunk, batch, level, checked=True)
        stack.trace(min(batch, work.batch_size or LARGEST_TRACED_ODD_BATCH))
        return StackedExecutor(stack, pools)

    try:
        check_against_reference(learner, workload)
        if failure := load_failure(device):
            ladder.step_down(Level.PYTORCH_KERNELS, f"widefed's kernels could not be loaded ({failure})")
        stacked = build(ladder.level)
    except Unsupported as error:
        return fall_back(str(error))
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # The model has run unstacked, so the fault lies in stacking it.
        cause = error if isinstance(error, StepFailed) else one_line(error)
        return fall_back(f"the model could not be stacked ({cause})")
    ladder.announce()
    evaluator = Evaluator(learner, footprint, data)
    evaluator.trace(data, ladder)
    traced_with = [outside_state(learner), *(state_of_loss(loss) for loss, _ in workload.own_losses)]
    return Engine(FallbackExecutor(ladder, build, stacked, traced_with), evaluator, ladder=ladder)


def _chunk_size(footprint: Footprint, batch_size: int, clients: int, device: torch.device) -> int:
    """The size that splits the clients into the fewest equal chunks that fit the device's budget."""
    if device.type == "cuda":
        fitting = int(GPU_CHUNK_SHARE * memory.total(device)) // footprint.client(batch_size)
        return _equal_share(clients, fitting)
    threads = torch.get_num_threads()
    past_cache = LARGEST_CHUNK_BYTES // footprint.client(batch_size)
    by_state = threads * STATE_BYTES_PER_THREAD // footprint.state
    by_activations = threads * ACTIVATION_BYTES_PER_THREAD // (batch_size * footprint.per_example)
    # Optimiser state brings temporaries of its size, which are slow to allocate for many clients at once.
    several = 5 if footprint.state < 2 * footprint.weights else 2
    # The allocator maps very large activations anew at every step, so a thread then takes one client.
    least = 2 * threads if by_activations >= threads else threads
    fitting = min(
        max(by_state, min(several * threads, past_cache)), max(by_activations, min(least, past_cache))
    )
    chunk = _equal_share(clients, fitting)
    # Each thread takes whole clients, so a multiple of the number of threads leaves none idle.
    return chunk if chunk < threads else math.ceil(chunk / threads) * threads


def _equal_share(clients: int, most: int) -> int:
    return math.ceil(clients / math.ceil(clients / max(1, most)))
