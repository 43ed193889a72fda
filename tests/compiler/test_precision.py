"""TF32 and bfloat16 are off for both sides of the equivalence check, however they were turned on."""

import torch
from helpers import random_clients, run
from processes import forked
from torch import backends
from torch.backends import cudnn, mkldnn

from widefed.compiler.precision import full_precision

SETTINGS = [
    "pass",
    "backends.cudnn.allow_tf32 = False",
    "backends.cuda.matmul.allow_tf32 = True",
    "torch.set_float32_matmul_precision('medium')",
    "backends.fp32_precision = 'tf32'",
    "backends.cudnn.conv.fp32_precision = 'ieee'",
    "backends.cuda.matmul.fp32_precision = 'tf32'",
    "backends.mkldnn.conv.fp32_precision = 'bf16'",
]
CUBLAS = backends.cuda.matmul
GROUPS = {"cuda": [CUBLAS, cudnn.conv, cudnn.rnn], "cpu": [mkldnn.matmul, mkldnn.conv, mkldnn.rnn]}


def attempt(read):
    try:
        return read()
    except RuntimeError:
        return "raises"


def flags():
    older = lambda: cudnn.allow_tf32, lambda: CUBLAS.allow_tf32, torch.get_float32_matmul_precision
    newer = [each.fp32_precision for each in (*GROUPS["cuda"], *GROUPS["cpu"], cudnn, backends)]
    return [*map(attempt, older), *newer, cudnn.enabled, cudnn.benchmark, cudnn.deterministic]


def is_full(device):
    return all(each.fp32_precision == "ieee" for each in GROUPS[device])


class Probe(torch.nn.Linear):
    def forward(self, x):
        assert x.dtype == torch.float32 or is_full("cpu")
        return super().forward(x)


def try_every_setting():
    cudnn.benchmark = cudnn.deterministic = True
    for setting in SETTINGS:
        exec(setting)
        before = flags()
        for device in GROUPS:
            with full_precision(torch.device(device)):
                assert is_full(device), setting
                assert flags()[-3:] == [True] * 3, setting
                assert not CUBLAS.allow_tf32
                if device == "cuda":
                    with cudnn.flags(enabled=False):  # As a user's model may.
                        pass
                    assert is_full(device), setting
            assert flags() == before, (setting, before, flags())
    assert run(model=Probe(6, 3), data=random_clients([20, 20])).summary["executor"] == "batched"
    assert flags() == before


def test_the_check_pins_every_flag_and_puts_it_back(tmp_path):
    """In a process of its own, because PyTorch cannot put all of these flags back."""
    with forked(try_every_setting, folder=tmp_path) as process:
        assert process.wait() == 0, process.output
