"""Choosing the executor and its chunk size from shapes and settings, never from a timing."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from widefed import memory
from widefed.compiler.cpu.targets import native_target
from widefed.compiler.failures import StepFailed
from widefed.compiler.graphs import Unsupported
from widefed.compiler.kernels import load_failure, should_have_kernels
from widefed.engine.chunks import compiled_chunk_size, stacked_chunk_size
from widefed.engine.evaluation import Evaluator
from widefed.engine.footprint import measure_footprint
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
from widefed.errors import InputError, one_line

# Copies of the weights outside the clients: the user's, the working copy and its gradient, the global weights
# and the running sum.
SERVER_COPIES = 5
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
    if not should_have_kernels(device):
        ladder = Ladder(Level.PYTORCH_KERNELS, "widefed has no kernels for this machine", warn)
    else:
        ladder = Ladder(Level.OWN_KERNELS, "", warn)
    if workload.changing_variables:
        return fall_back(VARIABLE_CHANGES.format(workload.changing_variables[0]))
    if work.optimizer.needs_closure:
        return fall_back("the optimiser evaluates the loss by itself")
    if failure := load_failure(device):
        ladder.step_down(Level.PYTORCH_KERNELS, f"widefed's kernels could not be loaded ({failure})")
    target = native_target() if device.type == "cpu" and ladder.level is Level.OWN_KERNELS else None
    stacked_chunk = min(
        workload.clients, chunk_size or stacked_chunk_size(footprint, batch, workload.clients, device)
    )
    if stacked_chunk == 1 < workload.clients and not chunk_size and takes_few_full_batches(work):
        return reference(Ladder(start_reason="one client's full batch is as much as a stack should hold"))

    def pools_for(chunk: int, working_bytes: int) -> Pools:
        # Each client of a chunk also has its flat weights, and perhaps a gradient and a correction.
        copies = 2 if workload.step_kinds == {StepKind.PLAIN} and not workload.own_losses else 6
        needed = server_bytes + chunk * (footprint.state + copies * footprint.weights) + working_bytes
        remedy = "Use a smaller chunk_size, or the reference executor."
        memory.require(needed, device, f"training {chunk:,} clients at once", remedy)
        ladder.stacked_clients = chunk
        return Pools(workload.sets, chunk * batch)

    @functools.cache
    def check_stacking() -> None:
        if check_bytes > memory.total(device) // 2:
            raise Unsupported("the model is too large to stack")
        memory.require(
            server_bytes + check_bytes, device, "checking the stacked model", "Use the reference executor."
        )
        check_against_reference(learner, workload)

    def build(level: Level) -> Executor:
        if level is Level.REFERENCE:
            return ReferenceExecutor(learner, work)
        if target and level is Level.OWN_KERNELS:
            from widefed.engine.compiled.stack import CompiledStack  # It needs llvmlite.

            chunk = min(workload.clients, chunk_size or compiled_chunk_size(footprint, workload.clients))
            pools = pools_for(chunk, min(chunk, torch.get_num_threads()) * batch * footprint.per_example)
            compiled = CompiledStack(learner, pools.joined, workload, chunk, batch, target)
            compiled.prepare(workload)
            return StackedExecutor(compiled, pools)
        pools = pools_for(stacked_chunk, stacked_chunk * batch * footprint.per_example)
        check_stacking()
        stack = Stack(learner, pools.joined, work, stacked_chunk, batch, level, checked=True)
        stack.trace(min(batch, work.batch_size or LARGEST_TRACED_ODD_BATCH))
        return StackedExecutor(stack, pools)

    def first_executor() -> Executor:
        try:
            return build(ladder.level)
        except StepFailed as failure:
            if not target:
                raise
            ladder.step_down_after(failure)
        return build(ladder.level)

    try:
        stacked = first_executor()
    except Unsupported as error:
        return fall_back(str(error))
    except (MemoryError, torch.OutOfMemoryError, InputError):
        raise
    except Exception as error:  # The model has run unstacked, so the fault lies in stacking it.
        cause = error if isinstance(error, StepFailed) else one_line(error)
        return fall_back(f"the model could not be stacked ({cause})")
    ladder.announce()
    evaluator = Evaluator(learner, footprint, data)
    if target:
        evaluator.compile_for(target, ladder)
    learner.eval()  # This empties the caches that the guard resets, which would later look like changes.
    traced_with = [outside_state(learner), *(state_of_loss(loss) for loss, _ in workload.own_losses)]
    return Engine(FallbackExecutor(ladder, build, stacked, traced_with), evaluator, ladder=ladder)
