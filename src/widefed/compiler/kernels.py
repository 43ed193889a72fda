"""Loading widefed's own kernels for a device. Without them, stacks run on PyTorch's kernels alone."""

import functools
import sys

import torch

from widefed.compiler.rules import Rules
from widefed.errors import one_line


def kernel_rules(device: torch.device) -> Rules:
    """The rules that call widefed's kernels. They are tried before the general ones."""
    return _loaded(device)[0]


def load_failure(device: torch.device) -> str:
    """Why the kernels are missing on a machine that should have them. Otherwise it is empty."""
    return _loaded(device)[1]


@functools.cache
def _loaded(device: torch.device) -> tuple[Rules, str]:
    try:
        if device.type == "cuda":
            from widefed.compiler.gpu.rules import RULES
        elif torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512"):
            from widefed.compiler.cpu.rules import RULES
        else:
            return {}, ""
    except Exception as error:
        # Triton and llvmlite are installed with widefed only on Linux.
        return {}, one_line(error) if sys.platform == "linux" else ""
    return RULES, ""
