"""Which axis of a model's outputs holds the classes."""

from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from widefed.data.trees import Tree, tree_leaves, tree_map
from widefed.engine.learner import call_module, copy_module, logits_of

# The axis along which each of these functions lays out its features.
FEATURE_AXES = {
    **dict.fromkeys(("linear", "embedding", "matmul", "__matmul__"), -1),
    **{f"{kind}{axes}d": 1 for kind in ("conv", "conv_transpose") for axes in (1, 2, 3)},
}


def class_axes(outputs: Tensor, targets: Tensor) -> list[int]:
    """The axes that could hold the classes, given the shapes: axis 1, as in PyTorch's losses, or the last."""
    if targets.is_floating_point() or outputs.ndim < 2:
        return []
    return [
        axis
        for axis in sorted({1, outputs.ndim - 1})
        if outputs.shape[axis] > 1
        and targets.shape in (outputs.select(axis, 0).shape, outputs.narrow(axis, 0, 1).shape)
    ]


def class_axis_of(model: nn.Module, inputs: Tree) -> int:
    """1 or -1, for outputs whose axes have equal lengths. If the model gives no clue, it is PyTorch's 1."""
    frozen = copy_module(model, share_frozen=True).requires_grad_(False)
    frozen.eval()
    return _by_last_layer(frozen, inputs) or _by_shorter_inputs(frozen, inputs) or 1


def _scores(model: nn.Module, inputs: Tree) -> Tensor:
    scores: Tensor = logits_of(call_module(model, tree_map(Tensor.clone, inputs)))
    return scores


def _shortened(tensor: Tensor, axis: int) -> Tensor:
    return tensor.narrow(axis, 0, tensor.shape[axis] - 1) if axis < tensor.ndim else tensor


def _by_shorter_inputs(model: nn.Module, inputs: Tree) -> int | None:
    """The class axis keeps its length when the input sequence gets shorter."""
    full_shape = _scores(model, inputs).shape
    kept = {1, -1}
    for axis in range(1, max(each.ndim for each in tree_leaves(inputs))):
        with suppress(Exception):  # The model needs this axis as it is.
            shape = _scores(model, tree_map(partial(_shortened, axis=axis), inputs)).shape
            kept = {each for each in kept if shape[each] == full_shape[each]}
    return kept.pop() if len(kept) == 1 else None


class _LastLayer(TorchFunctionMode):
    """Makes the result of each dense or convolutional layer a leaf for autograd, and keeps the last."""

    features: Tensor | None = None
    axis = -1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name not in FEATURE_AXES or not result.is_floating_point():
            return result
        self.features, self.axis = result.detach().requires_grad_(), FEATURE_AXES[name]
        return self.features.clone()


@torch.enable_grad()
def _by_last_layer(model: nn.Module, inputs: Tree) -> int | None:
    """The classes are the last layer's features, wherever the model has moved them since."""
    with _LastLayer() as layer:
        outputs = _scores(model, inputs)
    features = layer.features
    if features is None or not outputs.requires_grad or features.shape[layer.axis] != outputs.shape[1]:
        return None
    # One score, which is of class 0 if the classes are on axis 1, and of class 1 if they are last.
    score = outputs[0, 0].flatten()[1]
    (gradient,) = torch.autograd.grad(score, features, materialize_grads=True)
    by_feature = gradient.abs().movedim(layer.axis, 0).flatten(1).amax(1)
    return {0: 1, 1: -1}.get(int(by_feature.argmax())) if by_feature.any() else None
