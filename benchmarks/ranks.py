"""Two ranks of one thread against one, on MNIST.

    python benchmarks/ranks.py [MODEL]

A round's time is the median without evaluation, leaving out the first, over three interleaved repeats. It
exits 1 if two ranks are not 1.6 times as fast.
"""

import os
import subprocess
import sys
import tempfile

import numpy as np

import widefed

JOB = "--data mnist --clients 100 --per-round 10 --batch-size 10 --local-epochs 5 --lr 0.01 --rounds 20"
LOOPBACK = "--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"


def measured(model, ranks):
    with tempfile.TemporaryDirectory() as folder:
        launcher = f"-m torch.distributed.run {LOOPBACK} --nproc-per-node={ranks}".split()
        command = ["-m", "widefed", "run", *JOB.split(), "--model", model, "--device", "cpu", "--out", folder]
        environment = {**os.environ, "OMP_NUM_THREADS": "1"}
        subprocess.run(
            [sys.executable, *launcher, *command], env=environment, check=True, capture_output=True
        )
        return widefed.load(folder)


def main(model="cnn1"):
    seconds = {1: [], 2: []}
    for ranks in (1, 2) * 3:
        result = measured(model, ranks)
        seconds[ranks] += result.metrics["train_seconds"].tolist()[1:]
    one, two = (np.median(each) for each in seconds.values())
    print(f"{model}: {one:.3g} s a round on one rank and {two:.3g} s on two, {one / two:.2f} times as fast")
    print(f"The all-reduce carries {4 * result.summary['parameters'] / 1e6:.3g} MB")
    return int(one < 1.6 * two)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
