"""The processors for which kernels are generated. Nothing else in the renderer depends on one."""

import platform
import sys
from typing import NamedTuple

import torch

from widefed.compiler.torch_internals import has_bfloat16_products


class Target(NamedTuple):
    triple: str
    processor: str  # The oldest that has these registers, so LLVM need not know the real one.
    vector_bytes: int
    registers: int
    features: str = ""  # Beyond the processor's.

    def lanes(self, dtype: torch.dtype) -> int:
        return self.vector_bytes // dtype.itemsize


AVX512 = Target("x86_64-unknown-linux-gnu", "x86-64-v4", 64, 32)
AVX512_BF16 = AVX512._replace(features="+avx512bf16")
AVX2 = Target("x86_64-unknown-linux-gnu", "x86-64-v3", 32, 16)
NEON = Target("aarch64-unknown-linux-gnu", "generic", 16, 32)


def native_target() -> Target | None:
    if sys.platform != "linux":
        return None
    if platform.machine() == "aarch64":
        return NEON
    widest = AVX512_BF16 if has_bfloat16_products() else AVX512
    return {"AVX512": widest, "AVX2": AVX2}.get(torch.backends.cpu.get_cpu_capability())
