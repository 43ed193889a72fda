"""The peak memory of whole runs on large files, beside that of a run on almost nothing.

python benchmarks/memory.py [SCALE]
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

MAKE = """
import sys, numpy as np, pandas as pd
folder, scale, rng = sys.argv[1], float(sys.argv[2]), np.random.default_rng(0)
for name, rows in (("tiny", 200), ("towns", int(1e6 * scale))):
    town = rng.integers(min(1000, rows // 20), size=rows)
    table = pd.DataFrame(rng.normal(size=(rows, 3)).round(3)).assign(town=town, y=town % 2)
    table.assign(town="town " + table["town"].astype(str)).to_csv(f"{folder}/{name}.csv", index=False)
rows = int(1e5 * scale)
pixels, labels = rng.integers(256, size=(rows, 32, 32, 3), dtype=np.uint8), rng.integers(10, size=rows)
np.savez(f"{folder}/images.npz", x=pixels, y=labels)
np.savez(f"{folder}/flat.npz", x=pixels.reshape(rows, -1), y=labels)
"""
JOBS = {
    "A table of 200 rows": ("tiny.csv", "--target", "y"),
    "A table with a column of 1,000 categories": ("towns.csv", "--target", "y"),
    "Images of 32×32×3 bytes": ("images.npz", "--clients", "100"),
    "The same as flat rows": ("flat.npz", "--clients", "100"),
}


def peak_bytes(*arguments):
    """Linux counts the resident set in KiB."""
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return usage.ru_maxrss * 1024


if __name__ == "__main__":
    print("| Data | File (MB) | Peak (MB) | Beyond the first run, over the file |\n" + "| --- " * 4 + "|")
    with tempfile.TemporaryDirectory() as folder:
        peak_bytes("-c", MAKE, folder, sys.argv[1] if sys.argv[1:] else 1)
        least = None
        for name, (file, *flags) in JOBS.items():
            data = Path(folder, file)
            peak = peak_bytes(
                "-m", "widefed", "run", "--data", data, *flags, "--rounds", 2, "--out", data.with_suffix("")
            )
            ratio = f"{(peak - least) / data.stat().st_size:.1f}×" if least else ""
            print(f"| {name} | {data.stat().st_size / 1e6:.0f} | {peak / 1e6:,.0f} | {ratio} |", flush=True)
            least = least or peak
