"""The CPU's elementary functions, its threads, and its code for other processors."""

import math
import re

import numpy as np
import pytest
import torch
from compiled import Compiled, in_precision, integers, needs_a_target, random, with_gradients
from helpers import thread_count
from torch.nn import functional as F

from widefed.compiler.cpu import executable, jit
from widefed.compiler.cpu.images import look_up_kernel
from widefed.compiler.cpu.render import render
from widefed.compiler.cpu.targets import AVX2, AVX512, AVX512_BF16, NEON
from widefed.compiler.ir.expressions import Buffer
from widefed.compiler.ir.fusion import optimised

pytestmark = needs_a_target

# Below this the exponential is taken as 0. It is about twice the smallest normal number.
UNDERFLOW = 2.5e-38


@pytest.mark.parametrize(
    ("name", "most_ulps"),
    [("exp", 2), ("expm1", 4), ("log", 3), ("log1p", 4), ("tanh", 4), ("erf", 5), ("sigmoid", 4)],
)
def test_a_function_in_float32_is_within_a_few_units_in_the_last_place(name, most_ulps):
    of_every_size = np.arange(0, 1 << 32, 20011).astype(np.uint32).view(np.float32)
    special = np.float32([0, -0.0, 1, -1, 1e-45, 88.72, 88.73, math.inf, -math.inf, math.nan])
    dense = (np.linspace(-bound, bound, 50000, dtype=np.float32) for bound in (2, 100))
    x, function = torch.from_numpy(np.concatenate([of_every_size, special, *dense])), getattr(torch, name)
    (ours,), exact = Compiled(lambda x: [function(x)], [x])(x), function(x.double())
    finite = exact.float().isfinite()
    torch.testing.assert_close(ours[~finite], exact.float()[~finite], equal_nan=True)
    errors, exact = (ours - exact)[finite].abs(), exact[finite].abs()
    ulps = errors / torch.from_numpy(np.spacing(exact.float().numpy()))
    assert ulps[exact > UNDERFLOW].max() <= most_ulps
    assert errors[exact <= UNDERFLOW].max() <= UNDERFLOW


def network(images, first, second, table, dense, tokens):
    """It has Winograd's loop, a strided convolution, norms, pooling, a scatter, attention and a loss."""
    hidden = F.batch_norm(F.conv2d(images, first, stride=2), None, None, training=True).relu()
    hidden = F.max_pool2d(F.dropout2d(F.conv2d(hidden, second, padding=1), 0.2), 2).flatten(2).mT
    words = F.layer_norm(F.embedding(tokens, table), [32])
    features = F.gelu(F.scaled_dot_product_attention(words, hidden, hidden)).mean(1)
    return F.cross_entropy(features @ dense, tokens[:, 0])


SHAPES = (8, 3, 25, 25), (32, 3, 3, 3), (32, 32, 3, 3), (10, 32), (32, 10)
INPUTS = in_precision([*(random(*shape) / 4 for shape in SHAPES), integers(10, 8, 7)], torch.float32)


def test_the_bits_do_not_depend_on_the_threads(monkeypatch):
    monkeypatch.setattr(executable, "SHARED_POINTS", 0)
    compiled, results = Compiled(with_gradients(network), INPUTS), []
    for threads in (1, 2, 3):
        with thread_count(threads):
            results.append(compiled(*INPUTS))
    assert all(each.isfinite().all() and each.any() for each in results[0])
    assert all(all(map(torch.equal, results[0], others)) for others in results[1:])


def stages_of(function, inputs, target):
    program = Compiled(with_gradients(function), inputs, target, target == AVX512_BF16).program
    errors = Buffer(1, torch.int64)
    return optimised(program.finished(errors), errors)


def assembly_of(stages, target, *other_kernels):
    kernels = [*(render(stage, target) for stage in stages), *other_kernels]
    module = jit.module_of(kernels, [f"kernel{at}" for at in range(len(kernels))])
    assembly = jit.target_machine(target).emit_assembly(module)
    assert assembly.count("\nkernel") == len(kernels)
    assert not re.search(r"\t(bl|callq)\t", assembly)  # Nothing is left to a library.
    return assembly


@pytest.mark.parametrize(
    ("target", "instruction"),
    [(NEON, r"fmla\tv\d+\.4s"), (AVX2, r"vfmadd\d+ps\t.*%ymm"), (AVX512, r"vfmadd\d+ps\t.*%zmm")],
    ids=["arm64", "AVX2", "AVX-512"],
)
def test_a_whole_step_compiles_with_fused_products_in_the_widest_vectors(target, instruction):
    stages = stages_of(network, INPUTS, target)
    assert any(stage.loop for stage in stages)
    images = look_up_kernel(torch.Size([3, 28, 28]), torch.uint8, torch.float32)
    assert re.search(instruction, assembly_of(stages, target, images))


def test_products_in_bfloat16_compile_to_the_instructions_of_avx512():
    assembly = assembly_of(stages_of(F.linear, [random(32, 64).float()] * 2, AVX512_BF16), AVX512_BF16)
    assert re.search(r"vcvtne2ps2bf16\t.*%zmm", assembly)
    assert re.search(r"vdpbf16ps\t.*%zmm", assembly)
