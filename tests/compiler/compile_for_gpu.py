"""Compile every Triton kernel for an H100 without running it, and print their names. Needs no GPU."""

from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from widefed.compiler.gpu import convolution, dense, loss, pooling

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
pooling.unpool(*pooling.pool(images, [2, 2]), [8, 8], [2, 2])
loss.cross_entropy(empty(2, 3, 10), empty(2, 3).long())
