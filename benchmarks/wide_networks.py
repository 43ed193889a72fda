"""The speed and memory of the wide-network experiments.

    python benchmarks/wide_networks.py [--device cuda]

The time without batching is that of one repeat of every width, multiplied by the number of repeats. The
script exits with status 1 if a limit is missed.
"""

import argparse
import subprocess
import sys
import tempfile
import time

import psutil

import widefed

REPEATS = 30
EXACT_RISK_CODE = (
    "from widefed import wide; n = wide.Network.random(20_000, 100); wide.population_risk(n.a, n.w, "
    "n.a[:10], n.w[:10])"
)


def seconds(experiment, **settings):
    began = time.perf_counter()
    widefed.flow(experiment, progress=False, **settings)
    return time.perf_counter() - began


def peak_gigabytes(code):
    process, peak = psutil.Popen([sys.executable, "-c", code], stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.01)
    assert process.returncode == 0
    return peak / 1e9


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = vars(parser.parse_args())
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        batched = seconds("teacher-student", repeats=REPEATS, out=first, **device)
        trajectories = seconds("trajectories", teacher=1900, widths=2000, out=second, **device)
    unbatched = REPEATS * seconds("teacher-student", repeats=1, **device)
    memory = peak_gigabytes(EXACT_RISK_CODE)
    print(
        f"teacher-student, widths 1-30, {REPEATS} repeats: {batched:.0f} s, {unbatched / batched:.1f} times "
        "as fast as one run at a time"
    )
    print(f"The (1900, 2000) trajectories: {trajectories:.0f} s")
    print(f"The exact risk of 20,000 neurons in 100 dimensions: {memory:.2f} GB for the whole process")
    return int(not (max(batched, trajectories) < 180 and unbatched >= 10 * batched and memory < 2))


if __name__ == "__main__":
    sys.exit(main())
