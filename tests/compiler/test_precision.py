"""TF32 and bfloat16 are off for both sides of the equivalence check, however they were turned on."""

import subprocess
import sys
from pathlib import Path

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

# The flags belong to the process, and PyTorch cannot put all of them back.
SCRIPT = """
import sys, torch
from helpers import random_clients, run
from torch import backends
from widefed.compiler.precision import full_precision

cudnn, mkldnn = backends.cudnn, backends.mkldnn
cublas = backends.cuda.matmul
families = {"cuda": [cublas, cudnn.conv, cudnn.rnn], "cpu": [mkldnn.matmul, mkldnn.conv, mkldnn.rnn]}

def attempt(read):
    try:
        return read()
    except RuntimeError:
        return "raises"

def flags():
    older = lambda: cudnn.allow_tf32, lambda: cublas.allow_tf32, torch.get_float32_matmul_precision
    newer = [each.fp32_precision for each in (*families["cuda"], *families["cpu"], cudnn, backends)]
    return [*map(attempt, older), *newer, cudnn.enabled, cudnn.benchmark, cudnn.deterministic]

def is_full(device):
    return all(each.fp32_precision == "ieee" for each in families[device])

cudnn.benchmark = cudnn.deterministic = True
for setting in sys.argv[1:]:
    exec(setting)
    before = flags()
    for device in families:
        with full_precision(torch.device(device)):
            assert is_full(device) and flags()[-3:] == [True] * 3, setting
            assert not cublas.allow_tf32
            if device == "cuda":
                with cudnn.flags(enabled=False):  # As a user's model may.
                    pass
                assert is_full(device), setting
        assert flags() == before, (setting, before, flags())

class Probe(torch.nn.Linear):
    def forward(self, x):
        assert x.dtype == torch.float32 or is_full("cpu")
        return super().forward(x)

assert run(model=Probe(6, 3), data=random_clients([20, 20])).summary["executor"] == "batched"
assert flags() == before
"""


def test_the_check_pins_every_flag_and_puts_it_back():
    subprocess.run([sys.executable, "-c", SCRIPT, *SETTINGS], cwd=Path(__file__).parents[1], check=True)
