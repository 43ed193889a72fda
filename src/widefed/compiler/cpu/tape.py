"""The CPU's counterpart of a CUDA graph: a step's kernel calls, replayed without the Python around them.

Tensors from outside the step are held by reference, so views of them are taken once and for all.
Any chain of views of a temporary becomes one `as_strided`. A replay gives the same bits as the step.
"""

import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from widefed.compiler.graphs import Unsupported
from widefed.compiler.torch_internals import Intercept, mutates, storage_of, tensors_in

aten = torch.ops.aten

# The commonest small operations are replayed through their tensor methods, which cost less to call.
METHODS = {
    op: getattr(Tensor, op.overloadpacket.__name__)
    for op in (
        *(aten.add.Tensor, aten.add_.Tensor, aten.mul.Tensor, aten.div_.Tensor, aten.addcmul_.default),
        *(aten.bmm.default, aten.baddbmm.default, aten.baddbmm_.default, aten.sum.dim_IntList),
        *(aten.index_select.default, aten.gather.default),
        *(aten.scatter_.value_reduce, aten.relu.default, aten.exp_.default, aten.copy_.default),
    )
}

# A kernel's result up to this size is allocated once, and then counts as a tensor from outside.
LARGEST_KEPT_BYTES = 2 << 20

Geometry = tuple[tuple[int, ...], tuple[int, ...], int]


@dataclass(frozen=True)
class _Slot:
    """Where a replay keeps one temporary."""

    index: int


@dataclass(slots=True)
class _Call:
    function: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    result: int
    reads: list[tuple[int, int]]  # (position among the arguments, slot)
    frees: list[int] = field(default_factory=list)


_recording: ContextVar["Tape | None"] = ContextVar("recording", default=None)


def launch(kernel: Callable[..., None], *tensors: Tensor) -> None:
    """Call a kernel that PyTorch's dispatcher does not see, so that a tape being made still has it."""
    kernel(*tensors)
    if (tape := _recording.get()) is not None:
        tape.append(kernel, tensors)


class Tape:
    def __init__(self, step: Callable[[], None], room: int) -> None:
        """Run `step` once, for real, and remember its calls. Kept results take their bytes from `room`."""
        self.room = room
        self._calls: list[_Call] = []
        self._launches: list[tuple[Any, Sequence[Tensor]]] = []
        self._owners: dict[object, tuple[_Slot, torch.dtype]] = {}
        self._views: dict[tuple[_Slot, Geometry], _Slot] = {}
        token = _recording.set(self)
        try:
            with Intercept(self._record):
                step()
        finally:
            _recording.reset(token)
        self._owners.clear()
        self._views.clear()
        last_use = {call.result: call for call in self._calls}
        last_use |= {slot: call for call in self._calls for _, slot in call.reads}
        for slot, call in last_use.items():
            call.frees.append(slot)

    def __len__(self) -> int:
        return len(self._calls)

    def __call__(self) -> None:
        values: list[Any] = [None] * len(self._calls)
        for call in self._calls:
            args = call.args.copy()
            for position, slot in call.reads:
                args[position] = values[slot]
            values[call.result] = call.function(*args, **call.kwargs)
            for slot in call.frees:
                values[slot] = None

    def append(self, function: Callable[..., None], tensors: Sequence[Tensor]) -> None:
        self._emit(function, [self._refer(tensor) for tensor in tensors], {})
        if not self._calls[-1].reads:
            self._launches.append((function, tensors))

    def marathon(self, clients: int) -> Callable[[Tensor, Tensor], None] | None:
        """What takes many steps in one call, if nothing here needs PyTorch and few threads would idle."""
        whole = len(self._launches) == len(self._calls) and 2 * clients > torch.get_num_threads()
        if not whole or any(len(tensors[0]) != clients for _, tensors in self._launches):
            return None
        from widefed.compiler.cpu.fused_loop import FusedLoop  # Only where the kernels exist.

        return FusedLoop(self._launches)

    def _record(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        given = {storage_of(tensor) for tensor in tensors_in((args, kwargs))}
        only_views = all(storage_of(tensor) in given for tensor in tensors_in(result))
        if only_views and (not mutates(op) or torch.Tag.inplace_view in op.tags):
            return result
        if op is aten.new_empty.default and result.nbytes <= min(LARGEST_KEPT_BYTES, self.room):
            self.room -= result.nbytes
            return result
        function = METHODS.get(op, op) if args and isinstance(args[0], Tensor) else op
        slot = self._emit(
            function, [self._refer(arg) for arg in args], {k: self._refer(v) for k, v in kwargs.items()}
        )
        if isinstance(result, Tensor) and not only_views:
            self._own(result, slot)
        elif not only_views:
            for position, item in enumerate(result):
                if isinstance(item, Tensor) and storage_of(item) not in given:
                    self._own(item, self._emit(operator.getitem, [slot, position], {}))
        return result

    def _emit(self, function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> _Slot:
        varying = [name for name, value in kwargs.items() if isinstance(value, _Slot)]
        if varying:
            args = [*args, *(kwargs.pop(name) for name in varying)]
            function = _with_last_as_keywords(function, varying)
        reads = [(position, arg.index) for position, arg in enumerate(args) if isinstance(arg, _Slot)]
        self._calls.append(_Call(function, args, kwargs, len(self._calls), reads))
        return _Slot(len(self._calls) - 1)

    def _own(self, tensor: Tensor, slot: _Slot) -> None:
        self._owners[storage_of(tensor)] = slot, tensor.dtype
        self._views[slot, _geometry(tensor)] = slot

    def _refer(self, value: Any) -> Any:
        """What stands for an argument on the tape: itself, or the slot that will hold it."""
        if isinstance(value, list | tuple) and tensors_in(value):
            return self._emit(lambda *items: list(items), [self._refer(item) for item in value], {})
        if not isinstance(value, Tensor) or storage_of(value) not in self._owners:
            return value
        owner, dtype = self._owners[storage_of(value)]
        if dtype != value.dtype:
            raise Unsupported("the model reads a tensor's bytes as another type")
        key = owner, _geometry(value)
        if key not in self._views:
            self._views[key] = self._emit(Tensor.as_strided, [owner, *key[1]], {})
        return self._views[key]


def _geometry(tensor: Tensor) -> Geometry:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


def _with_last_as_keywords(function: Callable[..., Any], names: list[str]) -> Callable[..., Any]:
    count = len(names)
    return lambda *args, **kwargs: function(
        *args[:-count], **dict(zip(names, args[-count:], strict=True)), **kwargs
    )
