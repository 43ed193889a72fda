"""A model without its frozen part, as a module from the features to the outputs."""

from collections.abc import Mapping
from typing import Any, Self

from torch import Tensor, nn

from widefed.compiler.torch_internals import registered_tensors
from widefed.engine.frozen.program import NotSeparable, Program
from widefed.engine.learner import Learner, copy_module


class Remainder(nn.Module):
    """Its arguments have an entry for training, under True, and one for evaluation."""

    def __init__(self, programs: Mapping[bool, Program], modes: Mapping[bool, Mapping[str, bool]]) -> None:
        super().__init__()
        # The model's own members keep their names, so these two must not collide with any.
        self._widefed_programs, self._widefed_modes = programs, modes

    def train(self, mode: bool = True) -> Self:
        """Each layer takes the mode that it has in the whole model."""
        for name, layer in self.named_modules():
            layer.training = self._widefed_modes[mode][name] if name else mode
        return self

    def forward(self, *features: Tensor) -> Any:
        return self._widefed_programs[self.training].run(self, features)


def remainder_of(learner: Learner, programs: Mapping[bool, Program]) -> Learner:
    """A learner that takes the same `ModelState`, and whose inputs are the features."""
    modes = {
        mode: {name: layer.training for name, layer in switch().named_modules(remove_duplicate=False)}
        for mode, switch in ((True, learner.train), (False, learner.eval))
    }
    kept = {*learner.buffer_names, *programs[True].names(), *programs[False].names()}
    module = Remainder(programs, modes)
    _move_members(copy_module(learner.template, share_frozen=True), module, "", kept)
    remainder = learner.with_template(module.train(), learner.loss)
    remainder.ignores_padding = False
    if _state_names(remainder) != _state_names(learner):
        raise NotSeparable("the trained part has other weights or buffers than the model")
    return remainder


def _move_members(source: nn.Module, target: nn.Module, prefix: str, kept: set[str]) -> bool:
    """Move what trains and what is `kept` to the same names in `target`. Returns whether there was any."""
    has_members = False
    for ours, theirs in zip(registered_tensors(target), registered_tensors(source), strict=True):
        for name, tensor in theirs.items():
            if tensor is not None and (tensor.requires_grad or prefix + name in kept):
                ours[name], has_members = tensor, True
    for name, child in source.named_children():
        holder = child if prefix + name in kept else nn.Module()
        if holder is child or _move_members(child, holder, f"{prefix}{name}.", kept):
            target.add_module(name, holder)
            has_members = True
    return has_members


def _state_names(learner: Learner) -> list[str]:
    trained = (name for name, each in learner.module.named_parameters() if each.requires_grad)
    return [*trained, *learner.buffer_names]
