"""Compile the Triton kernels, and generated ones with every operation of the IR, for an H100.

This needs no GPU, since nothing is launched. It prints the kernels' names.
"""

from types import SimpleNamespace

import torch
import triton
from torch.nn import functional as F
from triton.backends.compiler import GPUTarget

from widefed.algorithms.optimizers import Adam
from widefed.compiler.batching import StackedGraph
from widefed.compiler.gpu import convolution, dense
from widefed.compiler.gpu.runs import fuse_runs
from widefed.compiler.graphs import record_graph
from widefed.compiler.rewrites import simplify_forward
from widefed.compiler.torch_internals import Intercept, aten
from widefed.engine.stacked.optimizer import StackedOptimizer

triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
)
launch = triton.JITFunction.run
REMARKS = {"tf32": "uses TF32", "__assertfail": "asserts", "overflow detected": "checks for overflow"}


def compile_only(kernel, *arguments, **options):
    compiled = launch(kernel, *arguments, **options | {"warmup": True})
    code = compiled.asm["ptx"] + compiled.asm["ttir"]
    print(compiled.name, *(remark for sign, remark in REMARKS.items() if sign in code))


triton.JITFunction.run = compile_only
empty, geometry = torch.empty, [1, 1, 1, 1, 1, 1]
images, filters = empty(2, 3, 8, 8, 5), empty(2, 5, 3, 3, 5)
for weights in (empty(2, 20, 30), empty(2, 30, 20).mT):
    dense.small_matmul(empty(2, 3, 20), weights, empty(2, 30), empty(2, 3, 30), True)
dense.add_outer_products(empty(2, 30, 20), empty(2, 3, 30), empty(2, 3, 20), empty(2))
for back in (False, True):
    convolution.convolve(images, filters, empty(2, 5), [8, 8], geometry, back)
convolution.filter_gradient(images, images, [3, 3], geometry)


def unusual(x, mask, table, indices):
    """The types and the operations that the model below does not have."""
    wide = x.double()
    small = ~indices.to(torch.uint8) * 3 + (indices // 2).to(torch.int16)
    reals = x.tanh().expm1().log1p().floor() ** x, (wide / wide.amax(0)).sqrt().exp().erf().log().abs()
    return *reals, torch.randn_like(x), ~mask & (mask | (small < 2)), table[indices], -small.sum()


def generated(function, *inputs):
    graph = record_graph(function, inputs)
    simplify_forward(graph)
    StackedGraph(graph, fuse_runs(graph, inputs, checked=False))([torch.stack([each] * 2) for each in inputs])


def step(images, scale, labels):
    hidden = F.batch_norm(images, None, None, scale, None, training=True).relu()
    hidden = torch.native_dropout(F.max_pool2d(hidden, 2), 0.5, True)[0]
    loss = F.cross_entropy(hidden.mean((2, 3)), labels)
    return loss, *torch.autograd.grad(loss, scale)


# The kernels do not run, so the flag that says whether the indices were in range is never written.
with Intercept(lambda op, args, kwargs: None if op is aten._assert_async.msg else op(*args, **kwargs)):
    generated(unusual, torch.ones(3, 5), torch.ones(3).bool(), torch.ones(4, 2), torch.ones(3).long())
    generated(step, torch.ones(3, 5, 12, 12), torch.ones(5, requires_grad=True), torch.ones(3).long())
weights = [empty(2, 70, 40)]
optimizer = StackedOptimizer(SimpleNamespace(optimizer=Adam(), clip_grad=1), weights)
optimizer.generate_kernels(checked=False)
optimizer.step(slice(2), [empty(2, 70, 40)], None, None)
