"""numba compiles with the same copy of LLVM, and neither library may disturb the other."""

import importlib.util
import subprocess
import sys

import pytest
from compiled import needs_a_target

pytestmark = [needs_a_target, pytest.mark.skipif(not importlib.util.find_spec("numba"), reason="needs numba")]

# Each call compiles new code. numba gives LLVM its own addresses for the C library's functions, and a
# kernel in float64 calls those too.
SCRIPT = """
import math, sys

def use_numba(size):
    import numba, numpy

    @numba.njit
    def total(numbers):
        return numpy.exp(numbers).sum()

    assert math.isclose(total(numpy.arange(float(size))), (math.e**size - 1) / (math.e - 1))

def use_widefed(size):
    import widefed

    model = f"wide-mlp:width={size}"
    summary = widefed.run(data="digits", model=model, dtype="float64", rounds=1, device="cpu").summary
    assert "widefed's kernels" in summary["executor_reason"] and not summary["fallbacks"], summary

for size in (3, 16):
    for library in sys.argv[1:]:
        globals()[f"use_{library}"](size)
"""


@pytest.mark.parametrize("order", [("numba", "widefed"), ("widefed", "numba")], ids=" then ".join)
def test_both_compile_in_one_process(order, tmp_path):
    ended = subprocess.run(
        [sys.executable, "-c", SCRIPT, *order], cwd=tmp_path, capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr
