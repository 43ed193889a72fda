"""widefed's other targets of speed and memory, each as a ratio to a baseline that takes turns with it.

    python benchmarks/targets.py [NAME...]

`lora` and `head` need the `pretrained` extra, and download their models. `bf16` needs a CPU that has it.
Run it on an idle Linux machine. It exits 1 if a target is missed.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import job_models as models
import torch
from interleaving import AfterRound, interleave, print_header, print_row
from jobs import DIGIT, TEN, Job, sgd
from loop import CORES
from pretrained_jobs import HEAD, LORA
from sides import evaluating_in_loop, in_loop, in_widefed
from torch.utils.flop_counter import FlopCounterMode

FEDSAM = f"{Path(__file__).absolute().parents[1] / 'examples' / 'fedsam.py'}:FedSAM"


@dataclass(frozen=True)
class Figure:
    """`at_least` bounds the baseline over widefed, and `at_most` bounds widefed over the baseline."""

    what: str
    widefed: float
    baseline: float
    unit: str = "s"
    at_least: float | None = None
    at_most: float | None = None

    @property
    def ratio(self) -> float:
        return self.widefed / self.baseline if self.at_most else self.baseline / self.widefed

    @property
    def is_met(self) -> bool:
        return self.ratio <= self.at_most if self.at_most else self.ratio >= (self.at_least or 0)

    def cells(self) -> list[str]:
        bounds = {"At least": self.at_least, "At most": self.at_most}
        target = "".join(f"{words} {bound:.3g}×" for words, bound in bounds.items() if bound)
        amounts = (f"{each:.3g} {self.unit}" for each in (self.widefed, self.baseline))
        return [self.what, *amounts, f"{self.ratio:.2f}×", target + ("" if self.is_met else ", **missed**")]


def launching(arguments: list[str], after_round: AfterRound) -> dict[str, Any]:
    """A round is one launch of Python, to its exit."""
    while True:
        with tempfile.TemporaryDirectory() as folder:
            began = time.perf_counter()
            command = ["env", f"OMP_NUM_THREADS={CORES}", sys.executable, *arguments]
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
            seconds = time.perf_counter() - began
        if not after_round(seconds):
            return {}


def launch() -> Iterator[Figure]:
    commands = ["-m", "widefed", "run", "--rounds", "1"], ["-c", "import torch"]
    ours, theirs = interleave(*(partial(launching, each) for each in commands))
    yield Figure("`widefed run --rounds 1`, against `import torch`", ours.seconds, theirs.seconds, at_most=3)


def memory() -> Iterator[Figure]:
    job = Job(partial(models.mlp, 4620), DIGIT, 4, 40, sgd(20))
    ours, theirs = interleave(partial(in_widefed, job), partial(in_loop, job, processes=1), seconds=0)
    what = "Peak memory for 25 million weights, against the loop in one process"
    yield Figure(what, ours.peak_bytes / 1e9, theirs.peak_bytes / 1e9, "GB", at_most=1.3)


def lora() -> Iterator[Figure]:
    sides = partial(in_widefed, LORA), partial(in_loop, LORA), partial(in_loop, LORA, processes=1)
    ours, theirs, alone = interleave(*sides)
    yield Figure("A round of LoRA on MiniLM, against the loop", ours.seconds, theirs.seconds, at_least=1.2)
    what = "Its peak memory, against the loop in one process"
    yield Figure(what, ours.peak_bytes / 1e9, alone.peak_bytes / 1e9, "GB", at_most=1.25)


def head() -> Iterator[Figure]:
    sides = interleave(partial(in_widefed, HEAD), partial(in_loop, HEAD))
    what = "A round of a head on a frozen ResNet-18, against the loop"
    yield Figure(what, *(side.seconds for side in sides), at_least=5)
    # Work on the frozen part can move to before the first round, so this shows what is left of the gain.
    yield Figure("Its start-up plus 50 times a round", *(side.start_up + 50 * side.seconds for side in sides))


def augment() -> Iterator[Figure]:
    """A share of 10% of a round makes the round 1 / 0.9 times as long."""
    for name in ("lenet-cifar", "resnet8-bn"):
        plain = partial(in_widefed, TEN[name])
        sides = interleave(partial(plain, augment="crop+flip:pad=4"), plain)
        what = f"A round of `{name}` with crop and flip, against one without"
        yield Figure(what, *(side.seconds for side in sides), at_most=1 / 0.9)


def arithmetic_over_fedavg(job: Job) -> dict[str, float]:
    """Each algorithm's operations in a step, over FedAvg's. Of the model's, only products are counted.

    FedSAM takes two gradients. MOON adds two forward passes. FedProx adds μ(w − w₀) to the gradient.
    """
    model = job.model()
    with FlopCounterMode(display=False) as counter:
        outputs = model(torch.zeros(job.config.batch_size, *job.shape))
        forward = counter.get_total_flops()
        outputs.sum().backward()
    step, weights = counter.get_total_flops(), sum(each.numel() for each in model.parameters())
    return {FEDSAM: 2.0, "moon": 1 + 2 * forward / step, "fedprox": 1 + 3 * weights / step}


def algorithms() -> Iterator[Figure]:
    for name in ("mlp-sgd", "lenet-cifar"):
        factors, plain = arithmetic_over_fedavg(TEN[name]), partial(in_widefed, TEN[name])
        fedavg, *others = interleave(plain, *(partial(plain, algorithm=each) for each in factors))
        for (algorithm, factor), side in zip(factors.items(), others, strict=True):
            what = f"`{algorithm.rpartition(':')[2]}` on `{name}`, against {factor:.2f} of FedAvg's rounds"
            yield Figure(what, side.seconds, factor * fedavg.seconds, at_most=1.5)


def bf16() -> Iterator[Figure]:
    for name in ("resnet8-bn", "resnet18-gn"):
        full = partial(in_widefed, TEN[name])
        sides = interleave(partial(full, precision="bf16"), full)
        what = f"A round of `{name}` in bf16, against full precision"
        yield Figure(what, *(side.seconds for side in sides), at_least=1.5)


def evaluation() -> Iterator[Figure]:
    sizes = {
        "mlp-sgd": 10_000,
        "lenet-cifar": 10_000,
        "resnet8-bn": 2000,
        "char-lstm": 500,
        "transformer": 5000,
    }
    for name, rows in sizes.items():
        job = replace(TEN[name], clients=CORES, rows=TEN[name].config.batch_size, test_rows=rows)
        sides = partial(in_widefed, job, evaluation=True), partial(evaluating_in_loop, job)
        what = f"Scoring {rows:,} test rows with `{name}`, against the loop"
        yield Figure(what, *(side.seconds for side in interleave(*sides, seconds=1.5)))


MEASUREMENTS: dict[str, Callable[[], Iterator[Figure]]] = {
    each.__name__: each for each in (launch, memory, lora, head, augment, algorithms, bf16, evaluation)
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MEASUREMENTS))
    names = parser.parse_args().names or list(MEASUREMENTS)
    if unknown := set(names) - MEASUREMENTS.keys():
        parser.error(f"unknown measurements: {', '.join(sorted(unknown))}")
    print_header("What", "widefed", "Baseline", "Ratio", "Target")
    passed = True
    for name in names:
        try:
            for figure in MEASUREMENTS[name]():
                print_row(figure.cells())
                passed &= figure.is_met
        except EOFError:  # The side has printed its error.
            print_row([f"`{name}` failed", *[""] * 4])
            passed = False
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
