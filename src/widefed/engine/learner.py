"""A private working copy of the user's module, with its loss."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from widefed.compiler.torch_internals import gradient_hooks
from widefed.engine.labels import Labels
from widefed.engine.modes import parts_kept_in_eval

Loss = Callable[[Any, Tensor], Tensor]


@dataclass(frozen=True)
class ModelState:
    """What a round changes: the trainable parameters as one vector, and the buffers by name."""

    weights: Tensor
    buffers: dict[str, Tensor]


class Learner:
    """Training runs `module`. `template` stays as it was given, to make further copies from."""

    def __init__(self, template: nn.Module, loss: Loss) -> None:
        self.template = template
        self.loss = loss
        self.labels = Labels()  # Replaced once the loss has been tried on the data.
        self.harmless: set[str] = set()  # The Python variables whose changes are known to have no effect.
        self.changed_by_algorithm: list[str] = []  # Those that the algorithm set in its dry run.
        self.before_use: Callable[[], None] | None = None  # Called before the module's mode is set.
        self.module = copy_module(template)
        self._modes = {each: each.training for each in self.module.modules()}
        self.parameters = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        self.set_unused(())
        self.layers = tuple(parameter.numel() for parameter in self.parameters)
        self.buffer_names = [name for name, _ in self.module.named_buffers()]
        # Buffers outside the state_dict are caches, which a real client would not send.
        self.sent_buffers = self.module.state_dict().keys() & self.buffer_names
        for layer in self.module.modules():
            if isinstance(layer, _BatchNorm):
                _tolerate_single_values(layer)

    @property
    def device(self) -> torch.device:
        return self.parameters[0].device

    @property
    def dtype(self) -> torch.dtype:
        return self.parameters[0].dtype

    def converted(self, dtype: torch.dtype) -> Self:
        """An independent learner that starts from the template."""
        loss = copy.deepcopy(self.loss).to(dtype) if isinstance(self.loss, nn.Module) else self.loss
        return self.with_template(copy_module(self.template).to(dtype), loss)

    def with_template(self, template: nn.Module, loss: Loss) -> Self:
        """A learner for copies of this one's module and loss, with what is known about them."""
        learner = type(self)(template, loss)
        learner.labels, learner.harmless = self.labels, self.harmless
        learner.set_unused(self._unused)
        return learner

    def set_unused(self, positions: Sequence[int]) -> None:
        """The `parameters` at these positions get no gradient, so their layers' modes are kept too."""
        for each, training in self._modes.items():
            each.training = training
        self._unused = positions
        self._kept_in_eval = list(
            parts_kept_in_eval(self.module, {id(self.parameters[k]) for k in positions})
        )
        self._given_modes = [(each, each.training) for part in self._kept_in_eval for each in part.modules()]

    def train(self) -> nn.Module:
        """The module, in the modes in which it trains."""
        if self.before_use:
            self.before_use()
        self.module.train()
        for part in self._kept_in_eval:
            part.eval()
        for each, training in self._given_modes:
            each.training = each.training or training
        return self.module

    def eval(self) -> nn.Module:
        """The module, in evaluation mode."""
        if self.before_use:
            self.before_use()
        self.module.eval()
        return self.module

    def buffers(self) -> dict[str, Tensor]:
        """Looked up afresh, because a forward pass may replace a buffer rather than write into it."""
        current = dict(self.module.named_buffers(remove_duplicate=False)) if self.buffer_names else {}
        return {name: current[name] for name in self.buffer_names}

    def unflatten(self, weights: Tensor) -> list[Tensor]:
        """Views of flat `weights` in the parameters' shapes. Leading axes are kept."""
        pieces = weights.split(list(self.layers), dim=-1)
        return [
            piece.view((*weights.shape[:-1], *parameter.shape))
            for piece, parameter in zip(pieces, self.parameters, strict=True)
        ]

    def flatten(self, gradients: Sequence[Tensor | None]) -> Tensor:
        """One vector, with zeros for a parameter that has no gradient."""
        pairs = zip(gradients, self.parameters, strict=True)
        return torch.cat(
            [(torch.zeros_like(like) if each is None else each.to_dense()).flatten() for each, like in pairs]
        )

    @property
    def parameter_count(self) -> int:
        """It includes the frozen parameters."""
        return sum(parameter.numel() for parameter in self.template.parameters())

    def state(self) -> ModelState:
        weights = torch.cat([parameter.detach().flatten() for parameter in self.parameters])
        return ModelState(weights, {name: buffer.detach().clone() for name, buffer in self.buffers().items()})

    @torch.no_grad()
    def load(self, state: ModelState) -> None:
        """`state` may be a stack of one."""
        for parameter, values in zip(self.parameters, self.unflatten(state.weights.flatten()), strict=True):
            parameter.copy_(values)
        for name, buffer in self.buffers().items():
            buffer.copy_(state.buffers[name].reshape(buffer.shape))

    def batch_loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return self.mean_loss(self.module(inputs), targets)

    def mean_loss(self, outputs: Any, targets: Tensor) -> Tensor:
        loss = self.labels.training_loss(self.loss, outputs, targets)
        return loss.reshape(()) if loss.ndim else loss

    def gradients(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, tuple[Tensor | None, ...]]:
        """The loss on a batch, and its gradient for each parameter that took part."""
        with torch.enable_grad():
            loss = self.batch_loss(inputs, targets)
            gradients = torch.autograd.grad(loss, self.parameters, allow_unused=True)
        return loss.detach(), gradients

    def export(self, state: ModelState) -> nn.Module:
        """A copy of the user's module that holds `state`, and none of this class's hooks."""
        self.load(state)
        exported = copy_module(self.template)
        values = named_tensors(self.module)
        with torch.no_grad():
            for name, tensor in named_tensors(exported).items():
                tensor.copy_(values[name])
        return exported


def copy_module(module: nn.Module) -> nn.Module:
    """A deep copy that keeps gradient hooks, and accepts the derived weights that pruning leaves behind."""
    attributes = (value for layer in module.modules() for value in vars(layer).values())
    derived = {id(t): t.detach().clone() for t in attributes if isinstance(t, Tensor) and not t.is_leaf}
    for buffer in filter(nn.parameter.is_lazy, module.buffers()):  # PyTorch cannot copy these.
        derived[id(buffer)] = nn.UninitializedBuffer().to(buffer.device, buffer.dtype)
    with torch.no_grad():  # A scripted module is copied by `clone`, which must not be recorded.
        copied = copy.deepcopy(module, derived)
    for original, parameter in zip(module.parameters(), copied.parameters(), strict=True):
        if original.requires_grad and not parameter.requires_grad:
            parameter.requires_grad_()
        for hook in gradient_hooks(original):
            parameter.register_hook(hook)
    return copied


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Every parameter and buffer, a tied one once."""
    return dict(module.named_parameters()) | dict(module.named_buffers())


def _tolerate_single_values(layer: _BatchNorm) -> None:
    """Where a batch holds one value per channel, and PyTorch would raise, use the running statistics."""
    suspended = False

    def before(_layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        nonlocal suspended
        suspended = layer.training and bool(inputs) and inputs[0].numel() == layer.num_features
        if suspended:
            layer.training = False

    def after(*_call: object) -> None:
        if suspended:
            layer.training = True

    layer.register_forward_pre_hook(before)
    layer.register_forward_hook(after, always_call=True)
