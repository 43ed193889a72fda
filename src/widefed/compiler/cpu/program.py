"""Writing a vector kernel for exact shapes, and compiling it with LLVM. No C compiler is needed.

A kernel is a loop over independent items of work, which PyTorch's own threads share out.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from llvmlite import binding, ir
from torch import Tensor

Value = Any  # One of LLVM's.

INDEX, LANE, FLAG, POINTER = ir.IntType(64), ir.IntType(32), ir.IntType(1), ir.PointerType()
BYTE = ir.IntType(8)
# The first item, the one after the last, and the tensors' addresses.
SIGNATURE = ir.FunctionType(ir.VoidType(), [INDEX, INDEX, POINTER])
ELEMENTS = {torch.float32: ir.FloatType(), torch.float64: ir.DoubleType(), torch.int64: INDEX}
# The bytes in a vector register, the number of registers, and the oldest processor that has them.
VECTOR_BYTES, REGISTERS, _PROCESSOR = {"AVX512": (64, 32, "x86-64-v4"), "AVX2": (32, 16, "x86-64-v3")}[
    torch.backends.cpu.get_cpu_capability()
]

binding.initialize_native_target()
binding.initialize_native_asmprinter()
# Part of PyTorch's stable C interface. Threads of our own would fight PyTorch's, which spin while idle.
_parallel_for = ctypes.CDLL(torch._C.__file__).torch_parallel_for
_parallel_for.argtypes = [*[ctypes.c_int64] * 3, ctypes.c_void_p, ctypes.c_void_p]


class Kernel:
    """Call it with tensors of the shapes and strides that it was written for, and any number of clients."""

    def __init__(self, module: ir.Module, tensors: int, items_per_client: int, index_error: str) -> None:
        machine = binding.Target.from_default_triple().create_target_machine(_PROCESSOR, jit=True)
        self._code = binding.create_mcjit_compiler(binding.parse_assembly(str(module)), machine)
        self._code.finalize_object()
        self.entry, self.items_per_client = self._code.get_function_address("kernel"), items_per_client
        # The kernel reports an index out of range in one more entry.
        self._addresses, self._index_error = ctypes.c_void_p * (tensors + 1), index_error

    def addresses_of(self, tensors: Sequence[Tensor]) -> "ctypes.Array[ctypes.c_void_p]":
        return self._addresses(*map(Tensor.data_ptr, tensors))

    def __call__(self, *tensors: Tensor) -> None:
        addresses = self.addresses_of(tensors)
        _parallel_for(0, tensors[0].shape[0] * self.items_per_client, 1, self.entry, addresses)
        self.raise_if_reported(addresses)

    def raise_if_reported(self, addresses: "ctypes.Array[ctypes.c_void_p]") -> None:
        if addresses[-1]:
            addresses[-1] = None
            raise IndexError(self._index_error)


class Program:
    """A kernel being written. Its methods add instructions, and Python's own loops unroll."""

    def __init__(self, dtype: torch.dtype, tensors: int) -> None:
        self.lanes, self.element = VECTOR_BYTES // dtype.itemsize, ELEMENTS[dtype]
        self.zero = self.constant(0.0)
        self._module, self._index_error = ir.Module(), ""
        self._function = ir.Function(self._module, SIGNATURE, "kernel")
        self.code = ir.IRBuilder(self._function.append_basic_block())
        self.tensors = [
            self.code.load(self.at(self._function.args[2], position, POINTER), typ=POINTER)
            for position in range(tensors)
        ]

    def compile(self, sizes: Sequence[int], write_item: Callable[[list[Value]], None]) -> Kernel:
        """`write_item` gets an item's client, then its index along each of `sizes`."""

        def item(number: Value, _carried: list[Value]) -> list[Value]:
            indices = []
            for size in reversed(sizes):
                indices.append(self.code.urem(number, INDEX(size)))
                number = self.code.udiv(number, INDEX(size))
            write_item([number, *reversed(indices)])
            return []

        first, stop, _ = self._function.args
        self.loop(first, stop, item, [])
        self.code.ret_void()
        return Kernel(self._module, len(self.tensors), torch.Size(sizes).numel(), self._index_error)

    def checked_index(self, index: Value, size: int, error: str) -> Value:
        """`index` if it is in range(size). Otherwise 0, and the call ends by raising IndexError(error)."""
        outside, self._index_error = self.code.icmp_unsigned(">=", index, INDEX(size)), error
        with self.code.if_then(outside, likely=False):
            self.code.store(INDEX(1), self.at(self._function.args[2], len(self.tensors), POINTER))
        return self.code.select(outside, INDEX(0), index)

    def repeat(
        self,
        count: int,
        body: Callable[[Value, list[Value]], list[Value]],
        carried: Sequence[Value] = (),
        unroll: bool = False,
    ) -> list[Value]:
        """for index in range(count): carried = body(index, carried)."""
        if count <= 1 or unroll:
            return functools.reduce(
                lambda values, index: body(INDEX(index), values), range(count), list(carried)
            )
        return self.loop(INDEX(0), INDEX(count), body, list(carried))

    def loop(
        self,
        first: Value,
        stop: Value,
        body: Callable[[Value, list[Value]], list[Value]],
        carried: list[Value],
    ) -> list[Value]:
        """The body runs at least once."""
        code, before, top = self.code, self.code.block, self.code.append_basic_block()
        code.branch(top)
        code.position_at_end(top)
        index, *inside = changing = [code.phi(value.type) for value in (first, *carried)]
        results, following = body(index, inside), code.add(index, INDEX(1))
        for phi, start, end in zip(changing, (first, *carried), (following, *results), strict=True):
            phi.add_incoming(start, before)
            phi.add_incoming(end, code.block)
        after = code.append_basic_block()
        code.cbranch(code.icmp_signed("<", following, stop), top, after)
        code.position_at_end(after)
        return results

    def at(self, pointer: Value, offset: int, element: Any = None) -> Value:
        """The address `offset` elements on."""
        return (
            self.code.gep(pointer, [INDEX(offset)], source_etype=element or self.element)
            if offset
            else pointer
        )

    def moved(
        self, pointer: Value, indices: Sequence[Value], strides: Sequence[int], element: Any = None
    ) -> Value:
        """The address Σ index · stride elements on."""
        for index, stride in zip(indices, strides, strict=True):
            if stride:
                offset = self.code.mul(index, INDEX(stride))
                pointer = self.code.gep(pointer, [offset], source_etype=element or self.element)
        return pointer

    def constant(self, value: float, element: Any = None) -> Value:
        return ir.VectorType(element or self.element, self.lanes)([value] * self.lanes)

    def load(self, pointer: Value, count: int, element: Any = None, skip: int = 0) -> Value:
        """The lanes from `skip` to below `count`. The others are zero, and their memory is not touched."""
        kind = ir.VectorType(element or self.element, self.lanes)
        if count >= self.lanes and skip <= 0:
            return self.code.load(pointer, typ=kind, align=1)
        arguments = [pointer, LANE(1), self._mask(skip, count), kind(None)]
        return self._intrinsic(f"masked.load.v{self.lanes}{kind.element.intrinsic_name}.p0", kind, arguments)

    def prefetch(self, pointer: Value) -> None:
        """Ask for data that will be read soon. The address need not be valid."""
        reading, nearest_cache, data = LANE(0), LANE(3), LANE(1)
        self._intrinsic("prefetch.p0", ir.VoidType(), [pointer, reading, nearest_cache, data])

    def store(self, vector: Value, pointer: Value, count: int) -> None:
        """The first `count` lanes."""
        if count >= self.lanes:
            self.code.store(vector, pointer, align=1)
        elif count > 0:
            name = f"masked.store.v{self.lanes}{vector.type.element.intrinsic_name}.p0"
            self._intrinsic(name, ir.VoidType(), [vector, pointer, LANE(1), self._mask(0, count)])

    def copy(self, target: Value, source: Value, size: int | Value) -> None:
        """`size` bytes."""
        arguments = [target, source, INDEX(size) if isinstance(size, int) else size, FLAG(0)]
        self._intrinsic("memcpy.p0.p0.i64", ir.VoidType(), arguments)

    def broadcast(self, pointer: Value) -> Value:
        """One number from memory, in every lane."""
        return self.spread(self.code.load(pointer, typ=self.element))

    def spread(self, number: Value) -> Value:
        vector = self.code.insert_element(
            ir.VectorType(number.type, self.lanes)(ir.Undefined), number, LANE(0)
        )
        return self.pick(vector, vector, [0] * self.lanes)

    def pick(self, first: Value, second: Value, lanes: Sequence[int]) -> Value:
        """These lanes of the two vectors laid end to end."""
        return self.code.shuffle_vector(first, second, ir.VectorType(LANE, len(lanes))(list(lanes)))

    def multiply_add(self, first: Value, second: Value, addend: Value) -> Value:
        name = f"fma.v{self.lanes}{self.element.intrinsic_name}"
        return self._intrinsic(name, addend.type, [first, second, addend])

    def apply(self, function: str, number: Value) -> Value:
        """One of the C library's functions, such as exp."""
        return self._intrinsic(f"{function}.{self.element.intrinsic_name}", self.element, [number])

    def _mask(self, first: int, stop: int) -> Value:
        return ir.VectorType(FLAG, self.lanes)([int(first <= lane < stop) for lane in range(self.lanes)])

    def _intrinsic(self, name: str, result: Any, arguments: list[Value]) -> Value:
        function = self._module.globals.get(f"llvm.{name}") or ir.Function(
            self._module, ir.FunctionType(result, [argument.type for argument in arguments]), f"llvm.{name}"
        )
        return self.code.call(function, arguments)
