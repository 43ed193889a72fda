"""Which of widefed's own kernels can run here. Without them, the stacked path uses PyTorch's alone."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from widefed.errors import one_line

Rules = Mapping[Any, Callable[..., Any]]


def kernel_rules(device: torch.device) -> Rules:
    """Stacking rules that go before the general ones."""
    return _loaded(device)[0]


def load_failure(device: torch.device) -> str:
    """Why the kernels are missing on a machine that should have them, or nothing."""
    return _loaded(device)[1]


@functools.cache
def _loaded(device: torch.device) -> tuple[Rules, str]:
    vectors = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    try:
        if device.type == "cuda":
            from widefed.compiler.gpu.rules import RULES
        elif vectors:
            from widefed.compiler.cpu.rules import RULES
        else:
            return {}, ""
    except Exception as error:
        # Triton and llvmlite are installed with widefed on Linux alone.
        return {}, one_line(error) if sys.platform == "linux" else ""
    return RULES, ""
