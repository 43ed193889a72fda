"""Compiling kernels with LLVM, which needs no C compiler. Each text is compiled once in a process."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

from llvmlite import binding

from widefed.compiler.cpu.render import Kernel
from widefed.compiler.cpu.targets import Target

_addresses: dict[tuple[Target, str], int] = {}
_lock = threading.Lock()


def target_machine(target: Target) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding.Target.from_triple(target.triple).create_target_machine(
        target.processor, target.features, opt=2, jit=True
    )


@functools.cache
def _context() -> Any:
    """One with opaque pointers. The global context is numba's too, and under LLVM 15 it has typed ones."""
    if binding.llvm_version_info >= (16,):
        return binding.create_context()
    # llvmlite 0.44's public switch is an environment variable, which would also change numba's pointers.
    return binding.ContextRef(binding.ffi.lib.LLVMPY_ContextCreate(True))


def module_of(kernels: Sequence[Kernel], names: Sequence[str]) -> Any:
    declarations = sorted(frozenset().union(*(kernel.declarations for kernel in kernels)))
    functions = (
        f"define void @{name}(i64 %first, i64 %stop, ptr %words) nounwind {{\n{kernel.text}\n}}"
        for name, kernel in zip(names, kernels, strict=True)
    )
    module = binding.parse_assembly("\n".join([*declarations, *functions]), _context())
    module.verify()
    return module


@functools.cache
def _engine(target: Target) -> Any:
    return binding.create_mcjit_compiler(module_of([], []), target_machine(target))


def addresses_of(kernels: Sequence[Kernel], target: Target) -> list[int]:
    with _lock:
        new = {kernel.text: kernel for kernel in kernels if (target, kernel.text) not in _addresses}
        if new:
            names = [f"kernel{len(_addresses) + at}" for at in range(len(new))]
            engine, module = _engine(target), module_of(list(new.values()), names)
            engine.add_module(module)
            engine.finalize_object()
            _addresses.update(
                {
                    (target, text): engine.get_function_address(name)
                    for text, name in zip(new, names, strict=True)
                }
            )
            engine.remove_module(module)  # The machine code stays.
    return [_addresses[target, kernel.text] for kernel in kernels]
