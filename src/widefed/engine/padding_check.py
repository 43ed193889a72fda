"""Finding out whether cutting off a batch's padding changes what a model computes."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from widefed.compiler.draws import constant_draws
from widefed.compiler.precision import full_precision
from widefed.data.federation import Examples
from widefed.data.trees import Tree, tree_map
from widefed.engine.learner import Learner, ModelState, perturbed
from widefed.engine.padding import cut_to, longest, mask_of
from widefed.randomness import fork_global_rngs

ROWS_SEARCHED, ROWS_COMPARED = 256, 3
TOLERANCE = 1e-4


def agree(padded: Tensor, cut: Tensor) -> bool:
    """Whether a batch's outputs with its padding and without it are the same."""
    return padded.shape == cut.shape and bool((padded - cut).norm() <= TOLERANCE * padded.norm())


@torch.no_grad()
def ignores_padding(learner: Learner, data: Examples) -> bool:
    """Whether the outputs for the shortest texts stay the same without their padding, in both modes."""
    if mask_of(data.first_rows(1)[0]) is None:
        return False
    rows = np.linspace(0, len(data.inputs) - 1, ROWS_SEARCHED).astype(np.int64)
    mask = mask_of(data.take(rows)[0])
    assert mask is not None
    lengths = mask.count_nonzero(1).cpu().numpy()
    shortest = np.argsort(np.where(lengths, lengths, mask.shape[1]), kind="stable")[:ROWS_COMPARED]
    padded = data.take(rows[shortest])[0]
    if longest(padded) == mask.shape[1]:
        return False
    state = learner.state()

    def outputs(inputs: Tree) -> list[Tensor]:
        learner.load(ModelState(perturbed(state.weights), state.buffers))
        modes = learner.train, learner.eval
        return [learner.outputs_of(mode(), tree_map(torch.clone, inputs)) for mode in modes]

    try:
        with (
            fork_global_rngs(learner.device),
            constant_draws(),
            sdpa_kernel(SDPBackend.MATH),
            full_precision(learner.device),
        ):
            pairs = zip(outputs(padded), outputs(cut_to(padded, longest(padded))), strict=True)
        return all(agree(*pair) for pair in pairs)
    except Exception:  # The model needs every column, or its outputs are not one tensor.
        return False
    finally:
        learner.load(state)
