"""Following a forward pass, to find where tensors that depend on the inputs alone meet the trained part.

It follows PyTorch's Python functions, not its basic operations, and a trained submodule counts as one call.
The calls then mean the same for any batch size, precision and executor.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from enum import Flag, auto
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from widefed.compiler.torch_internals import version_of
from widefed.data.trees import Tree, tree_flatten, tree_leaves, tree_map
from widefed.engine.frozen.program import Call, Computed, Named, NotSeparable, Program
from widefed.engine.learner import Learner, named_tensors
from widefed.engine.padding import mask_of

# The functions that tell Python about a tensor without reading its values.
QUERIES = re.compile(
    r"__get__|__len__|size|n?dim(ension)?|numel|nelement|stride|element_size|get_device|type"
    r"|is_(floating_point|complex|contiguous)"
)
PRODUCTS = re.compile(r"linear|conv.*d|matmul|mm|addmm|einsum|lstm|gru|rnn_.*|multi_head_attention_forward")
PLAIN = int | float | str | slice | torch.dtype | torch.device | torch.layout | torch.memory_format | None


class Source(Flag):
    """What a tensor depends on, beyond constants."""

    MASK = auto()  # A text's padding.
    INPUTS = auto()
    OTHER_ROWS = auto()
    TRAINED = auto()  # A weight or a buffer that changes, or a random draw.


CONSTANT = Source(0)


@dataclass(eq=False)
class _Value:
    sources: Source
    version: int

    @property
    def is_frozen(self) -> bool:
        return bool(self.sources) and Source.TRAINED not in self.sources


@dataclass
class _Step:
    """A call whose tensors are `_Value`s."""

    target: Named | Callable[..., Any]
    structure: Any
    tensors: dict[int, tuple[Tensor, int]]  # With their versions, by position. Held until the call returns.
    arguments: list[Any]
    sources: Source
    written: list[int] = field(default_factory=list)
    results: list[_Value] = field(default_factory=list)


@dataclass(frozen=True)
class Recording:
    features: list[Tensor]
    program: Program
    frozen_products: int  # Multiplications by weights, on the way to the features.
    trained_products: int


class Recorder(TorchFunctionMode):
    """It puts hooks on the learner's module, so give it a learner of its own."""

    def __init__(self, learner: Learner, trained: Collection[str]) -> None:
        """`trained` names the parameters and buffers that change."""
        super().__init__()
        self.learner, self._trained = learner, trained
        self._is_recording = False
        for name, layer in learner.train().named_modules():
            if name:
                enter = partial(self._enter, name, _is_trained_layer(name, layer, trained))
                layer.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
                layer.register_forward_hook(self._leave)

    def record(self, inputs: Tree) -> Recording:
        """Run the module in its current mode. It may write to `inputs`."""
        self._names = {id(tensor): name for name, tensor in named_tensors(self.learner.module).items()}
        self._values = WeakIdKeyDictionary()
        self._features: dict[_Value, Tensor] = {}
        self._steps: list[_Step] = []
        self._products = [0, 0]
        self._open: list[_Step | None] = []  # For each submodule that is running, the call that it is.
        self._is_inside_call, self._needs_gradients = False, torch.is_grad_enabled()
        mask = mask_of(inputs)
        for each in tree_leaves(inputs):
            self._values[each] = _Value(Source.MASK if each is mask else Source.INPUTS, version_of(each))
        self._rows = len(tree_leaves(inputs)[0])
        self._is_recording = True
        try:
            with self:
                outputs = self.learner.outputs_of(self.learner.module, inputs)
        finally:
            self._is_recording = False
        self._finish(self._start(_returned, (outputs,), {}, Source.TRAINED), None)
        features, self._features = self._features, {}
        return Recording(list(features.values()), _program(self._steps, list(features)), *self._products)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if self._is_inside_call:
            result = func(*args, **kwargs)
            self._products[1] += self._products_of(name, args, result)
            return result
        if QUERIES.fullmatch(name) and not isinstance(result := func(*args, **kwargs), Tensor):
            return result
        step, draws = self._start(func, args, kwargs), self._generator_state()
        result = func(*args, **kwargs)
        if not draws.equal(self._generator_state()):
            step.sources |= Source.TRAINED
            self._keep_features(step)
        if step.sources and Source.TRAINED not in step.sources and self._pools_rows(name, args, result):
            step.sources |= Source.OTHER_ROWS
        self._products[Source.TRAINED in step.sources] += self._products_of(name, args, result)
        self._finish(step, result)
        # A library may ask whether any text is padded, to choose between two ways to the same result.
        asks_of_mask = isinstance(result, bool) and not step.sources & (Source.INPUTS | Source.TRAINED)
        if step.sources and not step.results and not asks_of_mask:
            raise NotSeparable(f"the model takes values out of PyTorch ({name})")
        if Source.TRAINED in step.sources and self._needs_gradients and not torch.is_grad_enabled():
            raise NotSeparable("the trained part switches gradients off, or has a backward pass of its own")
        return result

    def _enter(self, name: str, is_trained: bool, _layer: nn.Module, args: Any, kwargs: Any) -> None:
        if not self._is_recording:
            return
        step = None
        if not self._is_inside_call:
            values = (self._values.get(x) for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor))
            if is_trained or any(each and Source.TRAINED in each.sources for each in values):
                self._is_inside_call = True
                if self._needs_gradients and not torch.is_grad_enabled():
                    raise NotSeparable("a layer that changes runs without gradients")
                step = self._start(Named(name), args, kwargs, Source.TRAINED)
        self._open.append(step)

    def _leave(self, _layer: nn.Module, _args: Any, result: Any) -> None:
        if self._is_recording and (step := self._open.pop()):
            self._finish(step, result)
            self._is_inside_call = False

    def _start(self, target: Any, args: Any, kwargs: Any, sources: Source = CONSTANT) -> _Step:
        given = tree_map(lambda leaf: tuple(leaf) if isinstance(leaf, torch.Size) else leaf, (args, kwargs))
        leaves, structure = tree_flatten(given)
        step = _Step(target, structure, {}, leaves, sources)
        for position, leaf in enumerate(leaves):
            if not isinstance(leaf, Tensor):
                continue
            if name := self._names.get(id(leaf)):
                leaves[position] = Named(name)
                step.sources |= Source.TRAINED if name in self._trained else CONSTANT
                continue
            step.tensors[position] = leaf, version_of(leaf)
            if value := self._values.get(leaf):
                if value.version != version_of(leaf):
                    raise NotSeparable("the model writes to a tensor through a view")
                leaves[position] = value
                step.sources |= value.sources
            elif leaf.requires_grad:
                raise NotSeparable("the model computes a tensor by a route that cannot be followed")
        if Source.TRAINED in step.sources:
            self._keep_features(step)
        return step

    def _keep_features(self, step: _Step) -> None:
        for position, (tensor, _) in step.tensors.items():
            value = step.arguments[position]
            if isinstance(value, _Value) and value.is_frozen and value not in self._features:
                if Source.OTHER_ROWS in value.sources or tensor.shape[:1] != (self._rows,):
                    raise NotSeparable("a feature does not belong to one row")
                self._features[value] = tensor.detach().clone(memory_format=torch.contiguous_format)

    def _finish(self, step: _Step, result: Any) -> None:
        tensors, step.tensors = step.tensors, {}
        step.written = [
            place for place, (tensor, version) in tensors.items() if version_of(tensor) != version
        ]
        if not all(isinstance(step.arguments[position], _Value) for position in step.written):
            raise NotSeparable("the model changes a tensor that is neither a buffer nor trained")
        returned = (each for each in tree_leaves(result) if isinstance(each, Tensor))
        for tensor in (*(tensors[position][0] for position in step.written), *returned):
            step.results.append(_Value(step.sources, version_of(tensor)))
            self._values[tensor] = step.results[-1]
        if not step.sources or Source.TRAINED in step.sources:
            self._steps.append(step)

    def _pools_rows(self, name: str, args: Any, result: Any) -> bool:
        """Whether the batch's axis vanished, as in x.max(). It is telling at a batch size that is prime."""
        results = [each for each in tree_leaves(result) if isinstance(each, Tensor)]
        value = self._values.get(args[0]) if args and isinstance(args[0], Tensor) else None
        if not (results and value and value.sources) or name.startswith("new_"):
            return False
        return args[0].numel() % self._rows == 0 and results[0].numel() % self._rows != 0

    def _products_of(self, name: str, args: Any, result: Any) -> int:
        if not PRODUCTS.fullmatch(name):
            return 0
        output = tree_leaves(result)[0]
        weights = sum(each.numel() for each in tree_leaves(args) if id(each) in self._names)
        channels = output.shape[1:2] if name.startswith("conv") else output.shape[1:][-1:]
        return int(weights * output.numel() // max(1, channels.numel()))

    def _generator_state(self) -> Tensor:
        device, state = self.learner.device, torch.get_rng_state()
        return torch.cat([state, torch.cuda.get_rng_state(device)]) if device.type == "cuda" else state


def _is_trained_layer(name: str, layer: nn.Module, trained: Collection[str]) -> bool:
    """Whether it is one of PyTorch's layers, and in training has changing state or drops values."""
    if not type(layer).__module__.startswith("torch.nn."):
        return False
    own = (*layer.named_parameters(name, recurse=False), *layer.named_buffers(name, recurse=False))
    drops = "Dropout" in type(layer).__name__ and layer.training and bool(layer.p)
    return drops or any(each in trained for each, _ in own)


def _returned(outputs: Any) -> Any:
    return outputs


def _program(steps: list[_Step], features: list[_Value]) -> Program:
    """The trained steps, and the steps on constants that they need."""
    needed: set[_Value] = set()
    kept: list[_Step] = []
    for step in reversed(steps):
        if step.sources or needed.intersection(step.results):
            kept.insert(0, step)
            needed.update(each for each in step.arguments if isinstance(each, _Value))
    values = (*features, *(each for step in kept for each in step.results))
    numbers = {value: Computed(number) for number, value in enumerate(values)}

    def argument(leaf: Any) -> Any:
        if not (leaf is ... or isinstance(leaf, PLAIN | Tensor | Named | _Value)):
            raise NotSeparable(f"the trained part passes on a {type(leaf).__name__}")
        return numbers[leaf] if isinstance(leaf, _Value) else leaf

    return Program([Call(s.target, s.structure, list(map(argument, s.arguments)), s.written) for s in kept])
