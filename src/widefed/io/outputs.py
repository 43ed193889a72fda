"""Running a trained model over new inputs, a batch at a time."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from widefed.data.compact import Inputs, blocks_of, first_row
from widefed.data.lengths import longest_first
from widefed.data.preprocessing import Preprocessing, TextInputs
from widefed.data.trees import Tree, tree_leaves, tree_map
from widefed.engine.learner import call_module, copy_module, logits_of
from widefed.engine.losses.binary import ends_in_sigmoid
from widefed.engine.padding import MASK, cut_to, longest, mask_of
from widefed.engine.padding_check import agree
from widefed.errors import InputError, one_line
from widefed.randomness import Purpose, fork_global_rngs, seed_global_rngs

TOKENS_IN_A_BATCH = 8192


@torch.no_grad()
def model_outputs(
    model: nn.Module, inputs: Inputs, fitted: Preprocessing, batch_size: int, dtype: torch.dtype | None
) -> Tensor:
    """A row for each example. For classes they are logits. With `dtype`, the inputs are converted to it."""
    device, target = next(model.parameters()).device, fitted.target
    model = copy_module(model, share_frozen=True, lazily=False)
    model.eval()  # An overridden `train` need not return the module.

    def taken(rows: Tensor) -> Tree:
        rows = rows.repeat(2) if len(rows) == 1 else rows  # Many models mishandle one row.
        return tree_map(lambda each: each.to(device, dtype), inputs.index_select(0, rows))

    outputs = None
    with fork_global_rngs(device):
        seed_global_rngs(device, 0, Purpose.EVALUATION)
        batches: Iterable[tuple[Tensor, int | None]]
        batches = ((rows, None) for rows in torch.arange(len(inputs)).split(batch_size))
        if mask_of(first_row(inputs)) is not None:
            order, lengths = longest_first(_masks(inputs))
            if _ignores_padding(model, taken(lengths.argmin()[None])):
                batches = _text_batches(order, lengths, batch_size, mixed=True)
            elif isinstance(fitted.inputs, TextInputs):  # Each text gets the padding that it had in training.
                order, lengths = longest_first(_masks(inputs), at_least=fitted.inputs.length)
                batches = _text_batches(order, lengths, batch_size, mixed=False)
        for rows, length in batches:
            batch = tree_map(Tensor.contiguous, cut_to(taken(rows), length)) if length else taken(rows)
            output = _forward(model, batch)
            if outputs is None:  # Small tensors kept between large batches would fragment the heap.
                outputs = torch.empty((len(inputs), *output.shape[1:]), dtype=torch.float64)
            outputs[rows] = output[: len(rows)].to(outputs)
        assert outputs is not None
        is_binary = target.labels and (target.multi_label or outputs[0].numel() == 1)
        is_probability = is_binary and ends_in_sigmoid(model, tree_map(lambda each: each[:2], batch))
        return outputs.logit(1e-12) if is_probability else outputs


def _forward(model: nn.Module, batch: Tree) -> Tensor:
    try:
        output = logits_of(call_module(model, batch))
    except Exception as error:
        raise InputError(f"The model failed on these examples ({one_line(error)}).") from error
    if not isinstance(output, Tensor) or output.shape[:1] != tree_leaves(batch)[0].shape[:1]:
        raise InputError(
            "To predict, the model must return one tensor, or logits, with a row for each example."
        )
    return output


def _text_batches(order: Tensor, lengths: Tensor, size: int, mixed: bool) -> Iterator[tuple[Tensor, int]]:
    """Each batch's rows and its longest text's length. Unless `mixed`, a batch's texts have one length."""
    remaining = order
    while len(remaining):
        length = int(lengths[remaining[0]])
        rows = remaining[: max(1, min(size, TOKENS_IN_A_BATCH // length))]
        rows = rows if mixed else rows[lengths[rows] == length]
        yield rows, length
        remaining = remaining[len(rows) :]


def _masks(inputs: Inputs) -> Iterator[Tensor]:
    blocks: Iterator[Any] = blocks_of(inputs)
    return (block[MASK] for block in blocks)


def _ignores_padding(model: nn.Module, batch: Tree) -> bool:
    padded = _forward(model, batch)
    try:
        cut = _forward(model, tree_map(Tensor.contiguous, cut_to(batch, longest(batch))))
    except InputError:
        return False
    return agree(padded, cut)
