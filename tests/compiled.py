"""Compiling a PyTorch function with its gradients for the CPU, and comparing the result with PyTorch's."""

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from widefed.compiler.cpu.arena import Arenas
from widefed.compiler.cpu.executable import Executable
from widefed.compiler.cpu.targets import native_target
from widefed.compiler.cpu.threads import run_jobs
from widefed.compiler.graphs import record_graph, run_graph
from widefed.compiler.ir.program import Call, Program
from widefed.compiler.lowering.graph import lower_graph
from widefed.compiler.rewrites import simplify_forward
from widefed.compiler.torch_internals import leaves_in, mutates

needs_a_target = pytest.mark.skipif(native_target() is None, reason="needs Linux, and AVX2 or arm64")

GUARD_BYTES, POISON = 512, 0xFF  # Bytes of 0xFF are NaN in either real type.
TOLERANCE = 200  # In units of the type's precision, relative to the largest element.


def with_vectors_of(target):
    """This processor with another's tiles. LLVM divides a vector that is too wide among its registers."""
    return native_target()._replace(vector_bytes=target.vector_bytes, registers=target.registers)


def random(*shape, seed=0):
    """NumPy draws it, so a trace takes it for a constant."""
    return torch.from_numpy(np.asarray(np.random.default_rng([seed, *shape]).normal(size=shape)))


def integers(stop, *shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).integers(stop, size=shape))


def with_gradients(function):
    """The function's results, and then the gradients of a weighted sum of them."""

    def both(*inputs):
        inputs = [each.detach().requires_grad_(each.is_floating_point()) for each in inputs]
        results = leaves_in(function(*inputs))
        smooth = [each for each in results if each.requires_grad]
        seeds = [torch.ones_like(y) * random(*y.shape, seed=at).to(y) for at, y in enumerate(smooth)]
        real = [each for each in inputs if each.requires_grad]
        gradients = torch.autograd.grad(smooth, real, seeds, allow_unused=True) if smooth else ()
        return [each.detach() for each in (*results, *gradients) if each is not None]

    return both


class Guarded:
    """A tensor like another, between bytes that spoil a result if they are read, and show a write."""

    def __init__(self, like):
        self._bytes = torch.full([like.nbytes + 2 * GUARD_BYTES], POISON, dtype=torch.uint8)
        inside = self._bytes[GUARD_BYTES:-GUARD_BYTES].view(like.dtype)
        self.tensor = inside.as_strided(like.shape, torch.empty_like(like).stride())

    def is_intact(self):
        return bool((torch.cat([self._bytes[:GUARD_BYTES], self._bytes[-GUARD_BYTES:]]) == POISON).all())


class Compiled:
    """A function from tensors to a list of them, traced and lowered as a step is."""

    def __init__(self, function, inputs, target=None, uses_bfloat16=False):
        self.target = target or native_target()
        with torch.random.fork_rng([]):
            graph = record_graph(function, [each.clone() for each in inputs])
            if any(mutates(node.target) for node in graph.nodes):
                replay = torch.func.functionalize(lambda *values, first=graph: run_graph(first, values))
                graph = record_graph(replay, [each.clone() for each in inputs])
        traced = [torch.empty(n.meta["shape"], dtype=n.meta["dtype"]) for n in graph.output_node().args[0]]
        simplify_forward(graph)
        self._inputs, self._outputs = ([Guarded(each) for each in group] for group in (inputs, traced))
        self.program = program = Program(
            self.target.lanes(torch.promote_types(inputs[0].dtype, torch.float32)), uses_bfloat16
        )
        program.key = program.argument(torch.zeros(1, dtype=torch.int64))
        given, results = (
            [program.argument(each.tensor[None]) for each in group] for group in (self._inputs, self._outputs)
        )
        for pair in zip(results, lower_graph(program, graph, given), strict=True):
            program.write(pair)
        assert all(_stays_in_its_buffers(stage) for stage in program.stages if not isinstance(stage, Call))
        self._executable = None

    @property
    def calls_pytorch(self):
        return any(isinstance(stage, Call) for stage in self.program.stages)

    @property
    def inputs(self):
        """As the last run left them."""
        return [each.tensor for each in self._inputs]

    def __call__(self, *inputs, key=1):
        if not self._executable:
            self._executable = Executable(self.program, self.program.empty([1], torch.int64), self.target)
        for own, given in zip(self.inputs, inputs, strict=True):
            own.copy_(given)
        guarded, arenas = [*self._inputs, *self._outputs], Arenas()
        size = self._executable.arena_bytes
        arena = arenas.of(0, size + GUARD_BYTES).fill_(POISON)
        stacks = [torch.tensor([key]), *(each.tensor[None] for each in guarded)]
        run_jobs(self._executable.jobs(stacks, arenas, {0: np.zeros((1, 1), np.int64)}))
        assert all(each.is_intact() for each in guarded)
        assert (arena[size:] == POISON).all()
        return [each.tensor.clone() for each in self._outputs]


def _stays_in_its_buffers(stage):
    """The guards cannot show an access that leaves one temporary for another."""
    for leaf in (*stage.nodes, *stage.targets):
        if leaf.buffer and leaf.buffer.is_temporary:
            spans = np.multiply(leaf.strides, np.subtract(stage.shape, 1))
            if (
                leaf.offset + spans[spans < 0].sum() < 0
                or leaf.offset + spans[spans > 0].sum() >= leaf.buffer.size
            ):
                return False
    return True


def in_precision(tensors, dtype):
    return [each.to(dtype) if each.is_floating_point() else each for each in tensors]


def assert_close(ours, theirs, dtype):
    assert len(ours) == len(theirs)
    for at, (own, expected) in enumerate(zip(ours, theirs, strict=True)):
        allowed = 0
        if expected.is_floating_point() and expected.numel():
            precision = max(torch.finfo(dtype).eps, torch.finfo(own.dtype).eps)
            allowed = TOLERANCE * precision * max(1, expected.nan_to_num(0, 0, 0).abs().max().item())
        torch.testing.assert_close(
            own.to(expected.dtype),
            expected,
            rtol=0,
            atol=allowed,
            equal_nan=True,
            msg=f"Result {at}: {{}}".format,
        )


def assert_matches(function, *inputs, dtype=torch.float64, target=None, gradients=True, calls_pytorch=False):
    """The compiled function in this precision gives what PyTorch gives in float64."""
    function = with_gradients(function) if gradients else function
    inputs = in_precision(inputs, dtype)
    compiled = Compiled(function, inputs, target)
    assert calls_pytorch is None or compiled.calls_pytorch == calls_pytorch
    exact = [each.clone() for each in in_precision(inputs, torch.float64)]
    with sdpa_kernel(SDPBackend.MATH):
        expected = function(*exact)
    assert_close([*compiled(*inputs), *compiled.inputs], [*expected, *exact], dtype)
    return compiled
