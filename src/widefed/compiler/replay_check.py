"""The equivalence check for a CUDA graph, a tape or a fused loop: it must do what the steps themselves do."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from widefed.compiler.failures import StepFailed
from widefed.randomness import private_globals

# What steps change, for the clients that take them. The weights come first, and then other kinds of tensor.
State = Sequence[Sequence[Tensor]]

# Relative to the change that the steps make. It matters only for operations that do not repeat their bits,
# such as those with atomic additions. Over a GPU's ten steps, they can turn a ReLU the other way.
TOLERANCE = {"cpu": 1e-3, "cuda": 5e-2}


def require_same_effect(direct: Callable[[], None], replayed: Callable[[], None], state: State) -> None:
    """Take the steps both ways, with the same random draws, and leave `state` as it was.

    The first client and the last are compared, so that only one copy of the state is needed.
    """
    tensors = [tensor for kind in state for tensor in kind]
    saved, device = [tensor.clone() for tensor in tensors], tensors[0].device

    def ends() -> list[Tensor]:
        """A row for each of the two clients. Counters and masks are joined to real numbers, and become so."""
        count = len(tensors[0])
        nothing, two = tensors[0].new_empty((count, 0)), slice(None, None, max(1, count - 1))
        return [
            torch.cat([each[two, ..., None].flatten(1) for each in (nothing, *kind)], 1) for kind in state
        ]

    def after(steps: Callable[[], None]) -> list[Tensor]:
        with private_globals(device):
            steps()
        outcome = ends()
        for tensor, values in zip(tensors, saved, strict=True):
            tensor.copy_(values)
        return outcome

    def nudged() -> None:
        for weights in state[0]:
            weights *= 1 + 4 * torch.finfo(weights.dtype).eps
        direct()

    expected = after(direct)
    errors = _distances(after(replayed), expected)
    if not errors.any():
        return
    # Rounding can grow without bound, as it does in a diverging client, so its growth is measured.
    allowed = TOLERANCE[device.type] * _distances(ends(), expected) + 10 * _distances(after(nudged), expected)
    if (errors > allowed).any():
        raise StepFailed("a captured step did not match the same step taken directly")


def _distances(ours: list[Tensor], theirs: list[Tensor]) -> Tensor:
    """For each kind of tensor and each client. A value that is finite on one side alone is infinitely far."""

    def distance(first: Tensor, second: Tensor) -> Tensor:
        gaps = (first - second).masked_fill_(~(first.isfinite() | second.isfinite()), 0)
        distances: Tensor = gaps.norm(dim=1).nan_to_num(torch.inf, torch.inf)
        return distances

    return torch.stack([distance(*pair) for pair in zip(ours, theirs, strict=True)])
