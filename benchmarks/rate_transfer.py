"""Does the best learning rate of a narrow network serve a wide one? This trains on skewed MNIST.

    python benchmarks/rate_transfer.py [SCALING ...]

Each learning rate is twice the one before. A cell is the validation loss, averaged over rounds 20, 25 and 30
and over three seeds. It exits with status 1 unless the best mean-field learning rates are within one step.
"""

import sys

import numpy as np

import widefed

JOB = {
    "data": "mnist",
    "partition": "shards",
    "clients": 100,
    "local_steps": 10,
    "batch_size": 20,
    "rounds": 30,
}
LRS = [0.0125 * 2**step for step in range(7)]
WIDTHS, SEEDS = [128, 8192], [0, 1, 2]


def loss_at(model, lr):
    """Infinite if any seed diverges."""
    losses = []
    for seed in SEEDS:
        try:
            result = widefed.run(
                **JOB, model=model, lr=lr, seed=seed, validation=0.05, eval_every=5, progress=False
            )
        except widefed.Diverged:
            return np.inf
        losses.append(result.metrics["validation_loss"].dropna().iloc[-3:].mean())
    return np.mean(losses)


def main(scalings):
    print("| Scaling, width |", " | ".join(f"{lr:g}" for lr in LRS), "|")
    print("| --- " * (1 + len(LRS)) + "|")
    best = {}
    for scaling in scalings:
        for width in WIDTHS:
            losses = [loss_at(f"wide:width={width},scaling={scaling}", lr) for lr in LRS]
            best[scaling, width] = int(np.argmin(losses))
            cells = [f"**{each:.3g}**" if each == min(losses) else f"{each:.3g}" for each in losses]
            print(f"| {scaling}, {width:,} |", " | ".join(cells), "|", flush=True)
    return int("mean-field" in scalings and np.ptp([best["mean-field", width] for width in WIDTHS]) > 1)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["mean-field", "standard"]))
