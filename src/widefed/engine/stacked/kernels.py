"""Which of widefed's own kernels can run here. Without them, the stacked path uses PyTorch's alone."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

Rules = Mapping[Any, Callable[..., Any]]


@functools.cache
def kernel_rules(device: torch.device) -> Rules:
    """Stacking rules that go before the general ones."""
    try:
        return _gpu_rules(device) if device.type == "cuda" else _cpu_rules()
    except Exception:  # Such as a GPU too old for Triton, or no C compiler for its launcher.
        return {}


def _cpu_rules() -> Rules:
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return {}
    from widefed.engine.stacked.cpu import rules

    return rules.RULES


def _gpu_rules(device: torch.device) -> Rules:
    from widefed.engine.stacked.gpu import rules

    rules.cross_entropy(torch.zeros(1, 1, 2, device=device), torch.zeros(1, 1, device=device).long())
    return rules.RULES
