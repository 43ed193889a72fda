"""The CPU's counterpart of a CUDA graph: a step's kernel calls, replayed without the Python around them.

Tensors from outside the step are held by reference, so views of them are taken only once.
Any chain of views of a temporary becomes one `as_strided`. A replay gives the same bits as the step.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from widefed.compiler.graphs import Unsupported
from widefed.compiler.torch_internals import Intercept, aten, mutates, storage_of, tensors_in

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

View = tuple[tuple[int, ...], tuple[int, ...], int]  # The arguments of `as_strided`.


class _Slot(int):
    """Stands for a temporary: the result of the call with this number."""


@dataclass(slots=True)
class _Call:
    function: Callable[..., Any]
    args: list[Any]
    reads: list[tuple[int, int]]  # (position among the arguments, slot)
    frees: list[int] = field(default_factory=list)


class RecordedStep:
    def __init__(self, step: Callable[[], None]) -> None:
        """Run `step` once, and record its calls."""
        self._calls: list[_Call] = []
        self._owners: dict[object, tuple[_Slot, torch.dtype]] = {}
        self._views: dict[tuple[_Slot, View], _Slot] = {}
        with Intercept(self._record):
            step()
        self._owners.clear()
        self._views.clear()
        last_use = dict(enumerate(self._calls))
        last_use |= {slot: call for call in self._calls for _, slot in call.reads}
        for slot, call in last_use.items():
            call.frees.append(slot)

    def __call__(self) -> None:
        values: list[Any] = []
        for call in self._calls:
            args = call.args.copy()
            for position, slot in call.reads:
                args[position] = values[slot]
            values.append(call.function(*args))
            for slot in call.frees:
                values[slot] = None

    def _record(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        given = {storage_of(tensor) for tensor in tensors_in((args, kwargs))}
        only_views = all(storage_of(tensor) in given for tensor in tensors_in(result))
        if only_views and (not mutates(op) or torch.Tag.inplace_view in op.tags):
            return result
        function = METHODS.get(op, op) if args and isinstance(args[0], Tensor) else op
        if tensors_in(kwargs):
            slot = self._emit(_call_with_keywords, function, list(kwargs), list(kwargs.values()), *args)
        else:
            slot = self._emit(partial(function, **kwargs) if kwargs else function, *args)
        if isinstance(result, Tensor) and not only_views:
            self._bind(result, slot)
        elif not only_views:
            for position, item in enumerate(result):
                if isinstance(item, Tensor) and storage_of(item) not in given:
                    self._bind(item, self._emit(operator.getitem, slot, position))
        return result

    def _emit(self, function: Callable[..., Any], *values: Any) -> _Slot:
        args = [self._resolve(value) for value in values]
        reads = [(position, int(arg)) for position, arg in enumerate(args) if isinstance(arg, _Slot)]
        self._calls.append(_Call(function, args, reads))
        return _Slot(len(self._calls) - 1)

    def _bind(self, tensor: Tensor, slot: _Slot) -> None:
        self._owners[storage_of(tensor)] = slot, tensor.dtype
        self._views[slot, _view_of(tensor)] = slot

    def _resolve(self, value: Any) -> Any:
        """The slot that will hold an argument if it is a temporary, and otherwise the argument itself."""
        if isinstance(value, list | tuple) and tensors_in(value):
            return self._emit(lambda *items: list(items), *value)
        if not isinstance(value, Tensor) or storage_of(value) not in self._owners:
            return value
        owner, dtype = self._owners[storage_of(value)]
        if dtype != value.dtype:
            raise Unsupported("the model reads a tensor's bytes as another type")
        view = _view_of(value)
        if (owner, view) not in self._views:
            self._views[owner, view] = self._emit(Tensor.as_strided, owner, *view)
        return self._views[owner, view]


def _view_of(tensor: Tensor) -> View:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


def _call_with_keywords(function: Callable[..., Any], names: list[str], values: list[Any], *args: Any) -> Any:
    return function(*args, **dict(zip(names, values, strict=True)))
