"""Running a trained model over new inputs, a batch at a time."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from widefed.data.compact import Inputs, blocks_of, first_row
from widefed.data.preprocessing import Target
from widefed.data.trees import Tree, tree_leaves, tree_map
from widefed.engine.learner import call_module, copy_module, logits_of
from widefed.engine.losses.binary import ends_in_sigmoid
from widefed.errors import InputError, one_line
from widefed.randomness import Purpose, fork_global_rngs, seed_global_rngs

MASK = "attention_mask"
TOKENS_IN_A_BATCH = 8192


@torch.no_grad()
def model_outputs(
    model: nn.Module, inputs: Inputs, target: Target, batch_size: int, dtype: torch.dtype | None
) -> Tensor:
    """A row for each example. For classes they are logits. With `dtype`, the inputs are converted to it."""
    device = next(model.parameters()).device
    model = copy_module(model, share_frozen=True)
    model.eval()  # An overridden `train` need not return the module.

    def taken(rows: Tensor) -> Tree:
        rows = rows.repeat(2) if len(rows) == 1 else rows  # Many models mishandle one row.
        return tree_map(lambda each: each.to(device, dtype), inputs.index_select(0, rows))

    outputs = None
    with fork_global_rngs(device):
        seed_global_rngs(device, 0, Purpose.EVALUATION)
        lengths = _text_lengths(inputs)
        if lengths is not None and not _ignores_padding(
            model, taken(lengths.argmin()[None]), int(lengths.min())
        ):
            lengths = torch.full_like(lengths, first_row(inputs)[MASK].shape[1])
        for rows, length in _batches(len(inputs), lengths, batch_size):
            batch = _cut(taken(rows), length) if length else taken(rows)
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


def _batches(count: int, lengths: Tensor | None, size: int) -> Iterator[tuple[Tensor, int | None]]:
    """The rows of each batch. Texts come longest first, with the length that their batch is cut to."""
    if lengths is None:
        yield from ((rows, None) for rows in torch.arange(count).split(size))
        return
    remaining = lengths.argsort(descending=True, stable=True)
    while len(remaining):
        longest = int(lengths[remaining[0]])
        fitting = max(1, min(size, TOKENS_IN_A_BATCH // longest))
        yield remaining[:fitting], longest
        remaining = remaining[fitting:]


def _text_lengths(inputs: Inputs) -> Tensor | None:
    """If the inputs are padded texts, the position after each one's last token."""
    first: Any = first_row(inputs)
    if not isinstance(first, dict) or MASK not in first or first[MASK].ndim != 2:
        return None
    ends = torch.arange(1, first[MASK].shape[1] + 1)
    blocks: Iterator[Any] = blocks_of(inputs)
    return torch.cat([(block[MASK].bool() * ends).amax(1) for block in blocks]).clamp(min=1)


def _cut(batch: Any, length: int) -> Tree:
    padded = batch[MASK].shape
    return tree_map(lambda each: each[:, :length].contiguous() if each.shape[:2] == padded else each, batch)


def _ignores_padding(model: nn.Module, batch: Tree, length: int) -> bool:
    padded = _forward(model, batch)
    try:
        cut = _forward(model, _cut(batch, length))
    except InputError:
        return False
    return cut.shape == padded.shape and torch.allclose(cut, padded, rtol=1e-4, atol=1e-5)
