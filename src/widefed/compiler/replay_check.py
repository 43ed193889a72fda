"""The equivalence check for captured steps: a replay must have the effect of the steps themselves."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from widefed.compiler.failures import StepFailed
from widefed.randomness import fork_global_rngs

# The stacks that steps change, in groups of one kind. The first group is the weights.
State = Sequence[Sequence[Tensor]]

# Relative to the change that the steps make. It matters only for operations that do not repeat their bits,
# such as those with atomic additions. Over a GPU's ten steps, they can flip a ReLU.
TOLERANCE = {"cpu": 1e-3, "cuda": 5e-2}


def require_same_effect(direct: Callable[[], None], replayed: Callable[[], None], state: State) -> None:
    """Take the steps both ways, with the same random draws, and leave `state` as it was.

    The first client and the last are compared, so that only one copy of the state is needed.
    """
    tensors = [tensor for kind in state for tensor in kind]
    saved = [tensor.clone() for tensor in tensors]
    device, clients = tensors[0].device, len(tensors[0])

    def sample() -> list[Tensor]:
        """For each group, a row for each of the two clients."""
        empty = tensors[0].new_empty((clients, 0))  # It promotes counters and masks to real numbers.
        both = slice(None, None, max(1, clients - 1))
        return [torch.cat([each[both, ..., None].flatten(1) for each in (empty, *kind)], 1) for kind in state]

    def after(steps: Callable[[], None]) -> list[Tensor]:
        with fork_global_rngs(device):
            steps()
        outcome = sample()
        for tensor, values in zip(tensors, saved, strict=True):
            tensor.copy_(values)
        return outcome

    def perturbed() -> None:
        for weights in state[0]:
            weights *= 1 + 4 * torch.finfo(weights.dtype).eps
        direct()

    expected = after(direct)
    errors = _distances(after(replayed), expected)
    if not errors.any():
        return
    # Rounding can grow without bound, as it does in a diverging client, so its growth is measured.
    allowed = TOLERANCE[device.type] * _distances(sample(), expected) + 10 * _distances(
        after(perturbed), expected
    )
    if (errors > allowed).any():
        raise StepFailed("a captured step did not match the same step taken directly")


def _distances(ours: list[Tensor], theirs: list[Tensor]) -> Tensor:
    """One for each group and client. It is infinite if a value is finite on only one side."""
    distances = []
    for first, second in zip(ours, theirs, strict=True):
        gaps = (first - second).masked_fill_(~(first.isfinite() | second.isfinite()), 0)
        distances.append(gaps.norm(dim=1).nan_to_num(torch.inf, torch.inf))
    return torch.stack(distances)
