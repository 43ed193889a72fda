"""Generating a vector kernel for exact shapes, and compiling it with LLVM. No C compiler is needed.

A kernel is a loop over independent work items, which are divided among PyTorch's own threads.
"""

import ctypes
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from llvmlite import binding, ir
from torch import Tensor

Value = Any  # An LLVM value.

INDEX, LANE, FLAG, POINTER = ir.IntType(64), ir.IntType(32), ir.IntType(1), ir.PointerType()
BYTE = ir.IntType(8)
# A kernel takes its first work item, the one after its last, and an array of the tensors' addresses.
SIGNATURE = ir.FunctionType(ir.VoidType(), [INDEX, INDEX, POINTER])
ELEMENTS = {torch.float32: ir.FloatType(), torch.float64: ir.DoubleType()}
# The bytes in a vector register, the number of registers, and the oldest processor that has them.
VECTOR_BYTES, REGISTERS, _PROCESSOR = {"AVX512": (64, 32, "x86-64-v4"), "AVX2": (32, 16, "x86-64-v3")}[
    torch.backends.cpu.get_cpu_capability()
]

binding.initialize_native_target()
binding.initialize_native_asmprinter()
# Part of PyTorch's stable C interface. Our own threads would compete with PyTorch's, which spin while idle.
_parallel_for = ctypes.CDLL(torch._C.__file__).torch_parallel_for
_parallel_for.argtypes = [*[ctypes.c_int64] * 3, ctypes.c_void_p, ctypes.c_void_p]


class Kernel:
    """Call it with tensors of the shapes and strides that it was generated for, and any number of clients."""

    def __init__(self, module: ir.Module, tensors: int, items_per_client: int, index_error: str) -> None:
        machine = binding.Target.from_default_triple().create_target_machine(_PROCESSOR, jit=True)
        self._code = binding.create_mcjit_compiler(binding.parse_assembly(str(module)), machine)
        self._code.finalize_object()
        self.entry = self._code.get_function_address("kernel")
        self.items_per_client, self._index_error = items_per_client, index_error
        # The kernel reports an index out of range in one more entry.
        self._addresses = ctypes.c_void_p * (tensors + 1)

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


class KernelBuilder:
    """Its methods emit instructions. Call `work_item`, emit the code for one item, and call `compile`."""

    def __init__(self, dtype: torch.dtype, tensors: int) -> None:
        self.lanes = VECTOR_BYTES // dtype.itemsize
        self.element = ELEMENTS[dtype]
        self.zero = ir.VectorType(self.element, self.lanes)(None)
        self._index_error = ""
        function = ir.Function(ir.Module(), SIGNATURE, "kernel")
        self.code = ir.IRBuilder(function.append_basic_block())
        first, stop, self._addresses = function.args
        self.tensors = [self.load_scalar(self._addresses, position, POINTER) for position in range(tensors)]
        self._item_loop = self.loop(stop, first=first)

    def work_item(self, *sizes: int) -> list[Value]:
        """Open the loop over work items. Returns an item's client, then its index along each of `sizes`."""
        self._items_per_client = math.prod(sizes)
        number, indices = next(self._item_loop), []
        for size in reversed(sizes):
            indices.append(self.code.urem(number, INDEX(size)))
            number = self.code.udiv(number, INDEX(size))
        return [number, *reversed(indices)]

    def compile(self) -> Kernel:
        next(self._item_loop, None)  # This closes the loop.
        self.code.ret_void()
        return Kernel(self.code.module, len(self.tensors), self._items_per_client, self._index_error)

    def loop(
        self, stop: int | Value, carried: list[Value] | None = None, first: Value = 0
    ) -> Iterator[Value]:
        """Emit a loop around the body of a `for` statement, whereas a loop over `range` unrolls.

        The body updates the list `carried` in place. If `stop` is an LLVM value, the body runs at least once.
        """
        if isinstance(stop, int) and stop <= 1:
            yield from map(INDEX, range(stop))
            return
        first, stop = (INDEX(end) if isinstance(end, int) else end for end in (first, stop))
        code, carried = self.code, carried or []
        before, top = code.block, code.append_basic_block()
        code.branch(top)
        code.position_at_end(top)
        initial = [first, *carried]
        index, *carried[:] = phis = [code.phi(value.type) for value in initial]
        yield index
        following = code.add(index, INDEX(1))
        for phi, start, end in zip(phis, initial, (following, *carried), strict=True):
            phi.add_incoming(start, before)
            phi.add_incoming(end, code.block)
        after = code.append_basic_block()
        code.cbranch(code.icmp_signed("<", following, stop), top, after)
        code.position_at_end(after)

    def checked_index(self, index: Value, size: int, error: str) -> Value:
        """`index` if it is in range(size). Otherwise 0, and the call ends by raising IndexError(error)."""
        self._index_error = error
        outside = self.code.icmp_unsigned(">=", index, INDEX(size))
        with self.code.if_then(outside, likely=False):
            self.code.store(INDEX(1), self.offset(self._addresses, len(self.tensors), POINTER))
        return self.code.select(outside, INDEX(0), index)

    def offset(self, pointer: Value, count: int, element: Any = None) -> Value:
        """pointer + count, in elements."""
        if not count:
            return pointer
        return self.code.gep(pointer, [INDEX(count)], source_etype=element or self.element)

    def address(self, pointer: Value, indices: list[Value], strides: list[int], element: Any = None) -> Value:
        """pointer + Σ index · stride, in elements."""
        for index, stride in zip(indices, strides, strict=True):
            if stride:
                offset = self.code.mul(index, INDEX(stride))
                pointer = self.code.gep(pointer, [offset], source_etype=element or self.element)
        return pointer

    def load_scalar(self, pointer: Value, position: int = 0, element: Any = None) -> Value:
        return self.code.load(self.offset(pointer, position, element), typ=element or self.element)

    def load(self, pointer: Value, count: int, element: Any = None, skip: int = 0) -> Value:
        """Load the lanes in range(skip, count). The others are zero, and their memory is not touched."""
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
        """Store the first `count` lanes."""
        if count >= self.lanes:
            self.code.store(vector, pointer, align=1)
        elif count > 0:
            name = f"masked.store.v{self.lanes}{vector.type.element.intrinsic_name}.p0"
            self._intrinsic(name, ir.VoidType(), [vector, pointer, LANE(1), self._mask(0, count)])

    def memcpy(self, target: Value, source: Value, nbytes: Value) -> None:
        self._intrinsic("memcpy.p0.p0.i64", ir.VoidType(), [target, source, nbytes, FLAG(0)])

    def splat(self, scalar: Value) -> Value:
        """A vector with this value in every lane."""
        undefined = ir.VectorType(scalar.type, self.lanes)(ir.Undefined)
        vector = self.code.insert_element(undefined, scalar, LANE(0))
        return self.shuffle(vector, vector, [0] * self.lanes)

    def shuffle(self, first: Value, second: Value, lanes: Sequence[int]) -> Value:
        """These lanes of the two vectors' concatenation."""
        return self.code.shuffle_vector(first, second, ir.VectorType(LANE, len(lanes))(list(lanes)))

    def multiply_add(self, first: Value, second: Value, addend: Value) -> Value:
        name = f"fma.v{self.lanes}{self.element.intrinsic_name}"
        return self._intrinsic(name, addend.type, [first, second, addend])

    def call_math(self, function: str, scalar: Value) -> Value:
        """Call one of the C library's functions, such as exp."""
        return self._intrinsic(f"{function}.{self.element.intrinsic_name}", self.element, [scalar])

    def _mask(self, first: int, stop: int) -> Value:
        return ir.VectorType(FLAG, self.lanes)([int(first <= lane < stop) for lane in range(self.lanes)])

    def _intrinsic(self, name: str, result: Any, arguments: list[Value]) -> Value:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.code.call(self.code.module.declare_intrinsic(f"llvm.{name}", fnty=signature), arguments)
