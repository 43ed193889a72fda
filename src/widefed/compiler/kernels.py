"""Loading widefed's own kernels for a device. Without them, stacks run on PyTorch's kernels alone."""

import functools
import importlib
import sys

import torch

from widefed.compiler.cpu.targets import native_target
from widefed.compiler.rules import Rules
from widefed.errors import one_line

MODULES = {"cpu": "widefed.compiler.cpu.executable", "cuda": "widefed.compiler.gpu.rules"}


def should_have_kernels(device: torch.device) -> bool:
    """Triton and llvmlite are installed with widefed only on Linux."""
    return sys.platform == "linux" and (device.type == "cuda" or native_target() is not None)


@functools.cache
def load_failure(device: torch.device) -> str:
    """Why the kernels are missing on a machine that should have them. Otherwise it is empty."""
    try:
        if should_have_kernels(device):
            importlib.import_module(MODULES[device.type])
    except Exception as error:
        return one_line(error)
    return ""


def generates_kernels(device: torch.device) -> bool:
    """Whether a stack that has `kernel_rules` also gets kernels for its other operations and its updates."""
    return device.type == "cuda"


def kernel_rules(device: torch.device) -> Rules:
    """A GPU's batching rules that call widefed's kernels. They are tried before the general ones."""
    if device.type != "cuda" or not should_have_kernels(device) or load_failure(device):
        return {}
    rules: Rules = importlib.import_module(MODULES["cuda"]).RULES
    return rules
