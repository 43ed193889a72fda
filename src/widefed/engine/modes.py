"""Which parts of a model stay in evaluation mode while it trains."""

from collections.abc import Collection, Iterator

from torch import nn
from torch.nn.modules.batchnorm import _NormBase


def parts_kept_in_eval(module: nn.Module, unused: Collection[int]) -> Iterator[nn.Module]:
    """The frozen parts that are in evaluation mode, and single layers that the user put in that mode.

    Pretrained models arrive in evaluation mode throughout. There the mode says nothing about a part with
    trainable parameters, nor about the dropout beside it, so those train. `unused` has the ids of parameters
    that get no gradient, as under `no_grad`, and they count as frozen.
    """
    children = list(module.children())
    arrived_in_eval = not module.training or any(
        not child.training and _is_trained(child, unused) and not isinstance(child, _NormBase)
        for child in children
    )
    follows_frozen = False
    for child in children:
        if list(child.parameters()):
            follows_frozen = not _is_trained(child, unused)
            is_kept = follows_frozen or (isinstance(child, _NormBase) and not arrived_in_eval)
        else:
            # Running statistics without parameters belong to the layer before them.
            is_kept = not arrived_in_eval or (follows_frozen and bool(list(child.buffers())))
        if is_kept and not child.training:
            yield child
        else:
            yield from parts_kept_in_eval(child, unused)


def frozen_norms(module: nn.Module) -> Iterator[nn.Module]:
    """Of a module in its training modes, the normalisation layers of which nothing changes."""
    for layer in module.modules():
        is_frozen = isinstance(layer, _NormBase) and layer.affine and not _is_trained(layer, ())
        if is_frozen and not layer.training and type(layer).__module__.startswith("torch."):
            yield layer


def _is_trained(module: nn.Module, unused: Collection[int]) -> bool:
    return any(parameter.requires_grad and id(parameter) not in unused for parameter in module.parameters())
