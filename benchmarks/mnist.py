"""Accuracy on real MNIST, and the batched executor's speed against the reference in the same run.

    python benchmarks/mnist.py

It takes about five minutes on two cores, and exits 1 if a target is missed.
"""

import sys
import tempfile
import time

import widefed

WORKLOAD = {
    "data": "mnist",
    "partition": "iid",
    "clients": 100,
    "per_round": 10,
    "local_epochs": 5,
    "batch_size": 10,
    "lr": 0.01,
}


def measure(model, rounds, executor):
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        result = widefed.run(**WORKLOAD, model=model, rounds=rounds, executor=executor, out=folder)
        whole = time.perf_counter() - began
    summary = result.summary
    print(
        f"{model}, {summary['executor']} on {summary['device']}: {summary['test_accuracy']:.2%} after "
        f"{rounds} rounds; training {summary['train_seconds']:.1f} s, median round "
        f"{result.metrics['train_seconds'].median():.3f} s, whole run {whole:.1f} s, of which checkpoints "
        f"{summary['checkpoint_seconds'] / whole:.1%}",
        flush=True,
    )
    return result


def main():
    batched, reference = (measure("mlp2", 100, executor).summary for executor in ("auto", "reference"))
    speedup = reference["train_seconds"] / batched["train_seconds"]
    curve = measure("cnn1", 40, "auto").metrics
    passing = curve.loc[curve["test_accuracy"] > 0.98, "round"]
    print(f"mlp2 trains {speedup:.2f} times as fast as on the reference")
    print(f"cnn1 first passes 98% in round {passing.min()}")
    return 0 if batched["test_accuracy"] >= 0.97 and speedup >= 3 and len(passing) else 1


if __name__ == "__main__":
    sys.exit(main())
