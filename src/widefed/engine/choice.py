"""Choosing the executor and its chunk size. Both follow from shapes and settings, never from a timing."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from weakref import WeakMethod

import torch

from widefed import memory
from widefed.compiler.failures import StepFailed
from widefed.compiler.graphs import Unsupported
from widefed.compiler.kernels import kernel_rules, load_failure
from widefed.compiler.replay import STEPS_BEFORE_CAPTURE
from widefed.data.federation import Examples, Indices
from widefed.engine.evaluation import Evaluator
from widefed.engine.footprint import Footprint, measure_footprint
from widefed.engine.ladder import Ladder, Level
from widefed.engine.learner import Learner
from widefed.engine.reference import ReferenceExecutor
from widefed.engine.stacked.check import check_against_reference
from widefed.engine.stacked.executor import StackedExecutor
from widefed.engine.stacked.pools import Pools
from widefed.engine.stacked.stack import LARGEST_TRACED_ODD_BATCH, Stack, takes_few_full_batches
from widefed.engine.work import Executor, LocalWork, StepKind
from widefed.errors import one_line

# For each CPU thread: every step passes over the clients' state, which should stay in cache.
STATE_BYTES_PER_THREAD = 4 << 20
ACTIVATION_BYTES_PER_THREAD = 32 << 20
# Clients too large for the cache still go several to a thread, which was measured faster, up to this size.
LARGEST_CHUNK_BYTES = 256 << 20
GPU_CHUNK_SHARE = 0.2

# Beside a client's own state: the template, the working copy and its gradient, the global weights
# before and after a round, the running sum, and a checkpoint being written.
SERVER_COPIES = 8
# The trial holds three clients' weights, gradients and optimiser state, and two learners, in float64.
TRIAL_COPIES = 50


@dataclass(frozen=True)
class Workload:
    """What the runs that train together will ask of an executor."""

    work: LocalWork
    runs: int
    clients: int  # In all their cohorts.
    sizes: Indices  # Of every client of every run.
    smallest_lr: float
    decays: bool
    step_kinds: frozenset[StepKind]


@dataclass
class Engine:
    executor: Executor
    evaluator: Evaluator
    name: str
    reason: str
    chunk_size: int = 1
    fell_back: bool = False
    ladder: Ladder | None = None  # `executor`, or what it wraps. The fields above follow it as it steps down.

    def __post_init__(self) -> None:
        if self.ladder:
            self.ladder.on_step_down = WeakMethod(self._follow)

    def _follow(self, level: Level, reason: str) -> None:
        self.reason = reason
        if level is Level.REFERENCE:
            self.name, self.chunk_size = "reference", 1


def choose_engine(
    learner: Learner,
    sets: Sequence[Examples],
    workload: Workload,
    requested: str,
    chunk_size: int | None,
    notify: Callable[[str], None],
) -> Engine:
    """`sets` has each run's training rows. `notify` is told in one line when the kernels step down."""
    work, device, data = workload.work, learner.device, sets[0]
    batch = work.largest_batch(int(workload.sizes.max()))
    footprint = measure_footprint(learner, data, work.optimizer)
    server = SERVER_COPIES * workload.runs * footprint.weights
    purpose = f"training one client on batches of {batch:,}"
    memory.require(server + footprint.client(batch), device, purpose, "Use a smaller batch_size or model.")

    def reference(reason: str, slower: bool = True) -> Engine:
        executor, evaluator = ReferenceExecutor(learner, work), Evaluator(learner, footprint, data)
        return Engine(executor, evaluator, "reference", reason, fell_back=slower)

    if requested == "reference":
        return reference("it was asked for", slower=False)
    trial = TRIAL_COPIES * footprint.weights
    if trial > memory.total(device) // 2:
        return reference("the model is too large to stack")
    chunk = min(workload.clients, chunk_size or _chunk_size(footprint, batch, workload.clients, device))
    if chunk == 1 < workload.clients and not chunk_size and takes_few_full_batches(work):
        return reference("one client's full batch is as much as a stack should hold", slower=False)
    # Each client of a chunk also has a gradient, its flat weights and its update, and perhaps a correction.
    copies = 3 if workload.step_kinds == {StepKind.PLAIN} else 7
    needed = server + max(trial, chunk * (footprint.client(batch) + copies * footprint.weights))
    remedy = "Use a smaller chunk_size, or the reference executor."
    memory.require(needed, device, f"training {chunk:,} clients at once", remedy)
    pools = Pools(sets, chunk * batch)

    def build(level: Level) -> Executor:
        if level is Level.REFERENCE:
            return ReferenceExecutor(learner, work)
        patience = math.inf if level is Level.WITHOUT_REPLAY else STEPS_BEFORE_CAPTURE
        own = level is Level.OWN_KERNELS
        stack = Stack(learner, pools.joined, work, chunk, batch, patience, own_kernels=own, checked=True)
        stack.trace(min(batch, work.batch_size or LARGEST_TRACED_ODD_BATCH))
        return StackedExecutor(stack, work, pools)

    try:
        check_against_reference(
            learner, data, work, workload.smallest_lr, workload.decays, workload.step_kinds
        )
        ladder = Ladder(build, *_first_level(device), notify)
    except Unsupported as error:
        return reference(str(error))
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # The reference has run this model, so the fault lies in stacking it.
        cause = error if isinstance(error, StepFailed) else one_line(error)
        return reference(f"the model could not be stacked ({cause})")
    if load_failure(device):
        notify(ladder.notice)
    evaluator = Evaluator(learner, footprint, data)
    evaluator.speed_up(data)
    return Engine(ladder, evaluator, "batched", ladder.reason, chunk, ladder=ladder)


def _first_level(device: torch.device) -> tuple[Level, str]:
    """And why it is not the fastest."""
    if kernel_rules(device):
        return Level.OWN_KERNELS, ""
    if failure := load_failure(device):
        return Level.PYTORCH_KERNELS, f"widefed's kernels could not be loaded ({failure})"
    return Level.PYTORCH_KERNELS, "widefed has no kernels for this machine"


def _chunk_size(footprint: Footprint, batch_size: int, clients: int, device: torch.device) -> int:
    """The clients in the fewest equal chunks that fit the device's budget."""
    if device.type == "cuda":
        fitting = int(GPU_CHUNK_SHARE * memory.total(device)) // footprint.client(batch_size)
        return _equal_share(clients, fitting)
    threads = torch.get_num_threads()
    past_cache = LARGEST_CHUNK_BYTES // footprint.client(batch_size)
    by_state = threads * STATE_BYTES_PER_THREAD // footprint.state
    by_activations = threads * ACTIVATION_BYTES_PER_THREAD // (batch_size * footprint.per_example)
    # Optimiser state brings temporaries of its size, which are slow to allocate for many clients at once.
    several = 5 if footprint.state < 2 * footprint.weights else 2
    fitting = min(
        max(by_state, min(several * threads, past_cache)), max(by_activations, min(2 * threads, past_cache))
    )
    chunk = _equal_share(clients, fitting)
    # Products are shared among threads a client at a time.
    return chunk if chunk < threads else math.ceil(chunk / threads) * threads


def _equal_share(clients: int, most: int) -> int:
    return math.ceil(clients / math.ceil(clients / max(1, most)))
