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
room, geometry = torch.empty, [1, 1, 1, 1, 1, 1]
images, filters = room(2, 3, 8, 8, 5), room(2, 5, 3, 3, 5)
for weights in (room(2, 20, 30), room(2, 30, 20).mT):
    dense.small_matmul(room(2, 3, 20), weights, room(2, 30), room(2, 3, 30), True)
dense.add_outer_products(room(2, 30, 20), room(2, 3, 30), room(2, 3, 20), room(2))
for back in (False, True):
    convolution.convolve(images, filters, room(2, 5), [8, 8], geometry, back)
convolution.filter_gradient(images, images, [3, 3], geometry)
pooling.unpool(*pooling.pool(images, [2, 2]), [8, 8], [2, 2])
loss.cross_entropy(room(2, 3, 10), room(2, 3).long())
