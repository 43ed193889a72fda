"""Where stacking is hardest, `auto` against `reference`; and users' own modules against the built-in ones.

    python benchmarks/executors.py [--device cuda]

It exits 1 if `auto` is over 10% slower than `reference`, or if a user's module is over 20% slower than the
built-in model with the same layers.
"""

import argparse
import sys

from interleaving import print_header, print_row
from sides import compare_on_mnist
from torch import nn
from torch.nn import functional as F

SKEWED = "dirichlet:alpha=0.05"
HARD_CASES = [
    {"model": "resnet1"},
    {"model": "resnet2", "clients": 1000},
    {"model": "mlp2", "optimizer": "adam"},
    {"model": "cnn2", "optimizer": "adam", "clients": 1000},
    {"model": "mlp2", "optimizer": "sgd:momentum=0.9", "weight_decay": 1e-4},
    {"model": "mlp2", "batch_size": "full"},
    {"model": "cnn1", "batch_size": "full"},
    {"model": "cnn2", "batch_size": "full", "per_round": 2},
    {"model": "mlp2", "partition": SKEWED},
    {"model": "cnn1", "partition": SKEWED},
    {"model": "mlp2", "partition": SKEWED, "batch_size": "full"},
    {"model": "cnn1", "partition": SKEWED, "batch_size": "full"},
    {"model": "mlp2", "partition": SKEWED, "batch_size": 64, "optimizer": "adam"},
    {"model": "mlp2", "per_round": 1},
]


class OwnMLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2, self.fc3 = nn.Linear(784, 200), nn.Linear(200, 200), nn.Linear(200, 10)

    def forward(self, x):
        return self.fc3(F.relu(self.fc2(F.relu(self.fc1(x.view(-1, 784))))))


class OwnCNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 5, 5, padding=2), nn.Conv2d(5, 10, 5, padding=2)
        self.fc1, self.fc2 = nn.Linear(490, 50), nn.Linear(50, 10)

    def forward(self, x):
        for convolution in (self.conv1, self.conv2):
            x = F.max_pool2d(F.relu(convolution(x), inplace=True), 2)
        return self.fc2(F.relu(self.fc1(x.view(-1, 490))))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = vars(parser.parse_args())
    passed = True
    print_header("Settings", "`auto` (s)", "`reference` (s)", "Speed-up")
    for case in HARD_CASES:
        auto, reference = compare_on_mnist(case | device, {"executor": "reference"})
        passed &= auto <= 1.1 * reference
        described = ", ".join(f"{key}={value}" for key, value in case.items()).removeprefix("model=")
        print_row([described, f"{auto:.3g}", f"{reference:.3g}", f"{reference / auto:.2f}×"])
    for name, module in (("mlp2", OwnMLP()), ("cnn1", OwnCNN())):
        built_in, own = compare_on_mnist({"model": name, "local_epochs": 5} | device, {"model": module})
        passed &= own <= 1.2 * built_in
        print(
            f"A user's module with the layers of {name} takes {own / built_in:.2f} times as long a round.",
            flush=True,
        )
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
